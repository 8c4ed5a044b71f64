//! Which Kubernetes pod a container is in.
//!
//! With every runtime, the kubelet links each container's log as `POD_NAMESPACE_CONTAINER-ID.log`. Those names are all
//! that is read, so the daemon needs no rights in the cluster.

use std::{
    fs,
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use hashbrown::HashMap;

/// A name of over 255 bytes loses the end of its id. This much of it is what Docker shows.
const ID_DIGITS: usize = 12;
/// Once so many are known, those whose links have gone are forgotten.
const MAX_CONTAINERS: usize = 16_384;
/// Sandboxes and other containers have no link, and would have the folder read for each of their processes.
const PAUSE: Duration = Duration::from_millis(100);

/// A container, as Kubernetes names it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Names {
    pub namespace: String,
    pub pod: String,
    pub container: String,
}

/// The start of the container's id, and its names.
fn parse(link: &str) -> Option<(&str, Names)> {
    let (pod, rest) = link.strip_suffix(".log")?.split_once('_')?;
    let (namespace, rest) = rest.split_once('_')?;
    let (container, id) = rest.rsplit_once('-')?;
    Some((
        id.get(..ID_DIGITS)?,
        Names { namespace: namespace.into(), pod: pod.into(), container: container.into() },
    ))
}

#[derive(Default)]
struct Known {
    by_id: HashMap<String, Names>,
    read_at: Option<Instant>,
}

/// The containers of this node, including those that have gone since they were seen.
#[derive(Clone)]
pub struct Pods {
    folder: PathBuf,
    known: Arc<Mutex<Known>>,
}

impl Default for Pods {
    fn default() -> Self {
        Self { folder: "/var/log/containers".into(), known: Arc::default() }
    }
}

impl Pods {
    pub fn find(&self, container_id: &str) -> Option<Names> {
        let id = container_id.get(..ID_DIGITS)?;
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if !known.by_id.contains_key(id) && known.read_at.is_none_or(|it| it.elapsed() > PAUSE) {
            if known.by_id.len() >= MAX_CONTAINERS {
                known.by_id.clear();
            }
            for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
                known
                    .by_id
                    .extend(entry.file_name().to_str().and_then(parse).map(|(id, it)| (id.into(), it)));
            }
            known.read_at = Some(Instant::now());
        }
        known.by_id.get(id).cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_come_from_the_kubelets_links_and_outlast_them() {
        let folder = tempfile::tempdir().unwrap();
        let [whole, cut, unknown] = ["1a", "2b", "3c"].map(|it| it.repeat(32));
        for link in
            [&format!("web-7d9-x2_my-shop_api-v2-{whole}.log"), &format!("p_n_c-{}.log", &cut[..20]), "x.log"]
        {
            fs::write(folder.path().join(link), "").unwrap();
        }
        let pods = Pods { folder: folder.path().into(), known: Arc::default() };
        assert_eq!(pods.find(&unknown), None);
        drop(folder);
        let names =
            Names { namespace: "my-shop".into(), pod: "web-7d9-x2".into(), container: "api-v2".into() };
        assert_eq!(pods.find(&whole), Some(names));
        assert_eq!(pods.find(&cut).unwrap().pod, "p");
    }
}

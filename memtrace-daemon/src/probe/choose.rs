//! Following the processes of the whole machine or of cgroups, by their names and users.

use std::path::Path;

use memtrace_report::base_name;

use super::{FollowError, Follower, tree::Root};
use crate::{
    process::{ImageId, place, running},
    worker::Stopped,
};

const CGROUP_ROOT: &str = "/sys/fs/cgroup";

/// A process is chosen if it is in each list that is not empty.
#[derive(Clone, Default)]
pub struct Selector {
    /// As [`cgroup_path`] gives them. They include the cgroups below them.
    pub cgroups: Vec<String>,
    /// A `*` stands for anything.
    pub names: Vec<String>,
    pub users: Vec<u32>,
}

/// A cgroup's path as `/proc` shows it, from that or from its folder.
pub fn cgroup_path(given: &str) -> Result<String, String> {
    let inside = Path::new(given).strip_prefix(CGROUP_ROOT).or(Path::new(given).strip_prefix("/"));
    let inside = inside.unwrap_or(Path::new(given));
    // The second is where a machine with the old hierarchies has the memory controller's.
    let found =
        [CGROUP_ROOT.into(), Path::new(CGROUP_ROOT).join("memory")].into_iter().rev().find_map(|root| {
            let is_old = root != Path::new(CGROUP_ROOT);
            let folder =
                root.join(if is_old { inside.strip_prefix("memory").unwrap_or(inside) } else { inside });
            let folder = folder.canonicalize().ok().filter(|it| it.join("cgroup.procs").exists())?;
            Some(Path::new("/").join(folder.strip_prefix(root).ok()?).to_str()?.into())
        });
    found.ok_or(format!(
        "there is no such cgroup under {CGROUP_ROOT}. `cat /proc/PID/cgroup` shows a process's"
    ))
}

fn fits(pattern: &str, name: &str) -> bool {
    match pattern.split_once('*') {
        None => pattern == name,
        Some((start, rest)) => name.strip_prefix(start).is_some_and(|tail| {
            tail.char_indices().map(|(at, _)| &tail[at..]).chain([""]).any(|tail| fits(rest, tail))
        }),
    }
}

impl Selector {
    pub fn is_everything(&self) -> bool {
        self.cgroups.is_empty() && self.names.is_empty() && self.users.is_empty()
    }

    fn chooses(&self, pid: u32) -> bool {
        let in_cgroup = |path: String| self.cgroups.iter().any(|it| Path::new(&path).starts_with(it));
        let is_named = |name: &str| name.len() < 256 && self.names.iter().any(|pattern| fits(pattern, name));
        // The kernel's name is a script's own, and is cut at 15 bytes.
        let has_name = || {
            running::name(pid).is_some_and(|name| is_named(&name))
                || running::command(pid)
                    .is_some_and(|words| words.first().is_some_and(|it| is_named(base_name(it))))
        };
        (self.cgroups.is_empty() || place::cgroup(pid).is_some_and(in_cgroup))
            && (self.names.is_empty() || has_name())
            && (self.users.is_empty() || running::uid(pid).is_some_and(|uid| self.users.contains(&uid)))
    }
}

impl Follower {
    /// Follows whatever `selector` chooses, now and later, and says how many processes it has now.
    pub fn follow_chosen(&mut self, selector: Selector) -> anyhow::Result<u32> {
        let index = self.plant(Root::Chosen(selector), self.settings.heap, None);
        self.probe_expected(index, &[])?;
        self.choose_all()?;
        Ok(self.members(self.trees[index].id)?.len() as u32)
    }

    pub(super) fn choose_all(&mut self) -> Result<(), Stopped> {
        if self.trees.iter().all(|tree| tree.root_pid().is_some()) {
            return Ok(());
        }
        let mut pids = running::processes();
        pids.retain(|&pid| self.chooser(pid).is_some());
        // Parents first.
        pids.sort_by_cached_key(|&pid| (std::cmp::Reverse(running::age(pid)), pid));
        pids.into_iter().try_for_each(|pid| self.consider(pid))
    }

    /// The tree that would take a process that is not followed.
    fn chooser(&self, pid: u32) -> Option<usize> {
        let is_free = pid != std::process::id() && self.maps.process(pid).is_none();
        let chooses = |root: &Root| matches!(root, Root::Chosen(it) if is_free && it.chooses(pid));
        self.trees.iter().position(|tree| chooses(&tree.root)).filter(|_| running::has_memory(pid))
    }

    pub(super) fn consider(&mut self, pid: u32) -> Result<(), Stopped> {
        let Some(index) = self.chooser(pid) else { return Ok(()) };
        let parent =
            running::parent(pid).and_then(|parent| self.maps.process(parent)).map(|it| ImageId(it.image));
        match self.adopt(index, pid, parent, false) {
            Err(FollowError::Stopped(stopped)) => return Err(stopped),
            Err(error) => match self.maps.process(pid) {
                Some(member) => self.note(
                    pid,
                    ImageId(member.image),
                    crate::process::gap::Gap::ProbesRefused(error.to_string()),
                ),
                None => tracing::warn!("{error}"),
            },
            Ok(_) => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_anything_and_the_rest_for_itself() {
        for (pattern, name, expected) in [
            ("python*", "python3.11", true),
            ("*ü*r", "grüner", true),
            ("py", "python", false),
            ("a*a", "a", false),
        ] {
            assert_eq!(fits(pattern, name), expected, "{pattern} {name}");
        }
    }
}

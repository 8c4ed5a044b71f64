//! Where a process runs: its cgroup, and the container and the systemd unit that the cgroup's path names.

use memtrace_core::text;
use procfs::ProcessCGroups;

use super::process;

/// A process's path in the unified hierarchy or, on a machine that has none, in the memory controller's.
pub fn of(pid: u32) -> Option<String> {
    let ProcessCGroups(all) = process::parse(pid, "cgroup")?;
    let unified = all.iter().find(|it| it.hierarchy == 0);
    let of_memory = all.iter().find(|it| it.controllers.iter().any(|name| name == "memory"));
    unified.filter(|it| it.pathname != "/").or(of_memory).or(unified).map(|it| text::name(&it.pathname))
}

/// Docker, containerd, CRI-O and Podman all put the 64 digits in a name, bare or as in `docker-ID.scope`.
pub fn container_id(cgroup: &str) -> Option<&str> {
    let is_id = |word: &&str| word.len() == 64 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    cgroup.rsplit(['/', '-', '.', ':']).find(is_id)
}

/// The innermost service or scope.
pub fn unit(cgroup: &str) -> Option<&str> {
    cgroup.rsplit('/').find(|name| name.ends_with(".service") || name.ends_with(".scope"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_containers_and_units_in_real_paths() {
        let id = "0123456789abcdef".repeat(4);
        let scope = format!("cri-containerd-{id}.scope");
        for (path, container, service) in [
            (format!("/kubepods.slice/kubepods-pod12_ab.slice/{scope}"), Some(&*id), Some(&*scope)),
            (format!("/docker/{id}/init"), Some(&id), None),
            ("/system.slice/nginx.service/workers".into(), None, Some("nginx.service")),
            ("/user.slice/user@1000.service/app.slice/job.service".into(), None, Some("job.service")),
            ("/".into(), None, None),
        ] {
            assert_eq!((container_id(&path), unit(&path)), (container, service), "{path}");
        }
    }
}

//! Where a process runs: its cgroup, and the container and the systemd unit that the cgroup's path names.

use std::fs;

use super::text;

/// Its path in the unified hierarchy or, on a machine that has none, in the memory controller's.
pub fn cgroup(pid: u32) -> Option<String> {
    let lines = text::from_bytes(&fs::read(format!("/proc/{pid}/cgroup")).ok()?);
    let of = |controller: &str| {
        lines.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|it| it == controller).then_some(path)
        })
    };
    of("").filter(|path| *path != "/").or(of("memory")).or(of("")).map(text::name)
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

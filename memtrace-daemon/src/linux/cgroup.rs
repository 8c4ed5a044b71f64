//! Where a process runs: its cgroup, and the container, the systemd unit and the Slurm job that the cgroup's path names.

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

/// Slurm has `slurmstepd.scope/job_N/step_S`, or from 26.05 a SLUID in place of `job_N`. With the old hierarchies it has
/// `slurm/uid_U/job_N`. A node's name can be added to either.
pub fn job(cgroup: &str) -> Option<&str> {
    let is_slurm =
        |name: &str| name.ends_with("slurmstepd.scope") || name == "slurm" || name.starts_with("slurm_");
    let name = cgroup.split('/').skip_while(|it| !is_slurm(it)).skip(1).find(|it| !it.starts_with("uid_"))?;
    let is_sluid = name.len() == 14
        && name.starts_with('s')
        && name[1..].bytes().all(|it| it.is_ascii_digit() || it.is_ascii_uppercase());
    name.strip_prefix("job_").filter(|it| it.parse::<u32>().is_ok()).or(is_sluid.then_some(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_slurms_jobs() {
        for (path, expected) in [
            ("/system.slice/slurmstepd.scope/job_41/step_batch/user/task_0", Some("41")),
            ("/system.slice/n1_slurmstepd.scope/sEKNKTV3WPV500/step_0/user/task_1", Some("sEKNKTV3WPV500")),
            ("/slurm/uid_1000/job_41/step_0", Some("41")),
            ("/system.slice/slurmstepd.scope/system", None),
            ("/system.slice/builds.service/job_41", None),
        ] {
            assert_eq!(job(path), expected, "{path}");
        }
    }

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

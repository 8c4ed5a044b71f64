//! Choosing processes by their cgroups, names and users, for `--all` and `--follow-cgroup`.

use std::path::{Component, Path, PathBuf};

use memtrace_report::base_name;
use wildmatch::WildMatchPattern;

use crate::linux::{cgroup, process};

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

/// The path in `/proc` of the cgroup at `inside`, if it exists.
fn find_cgroup(inside: &Path) -> Option<String> {
    // The second is where a machine with the old hierarchies has the memory controller's.
    [CGROUP_ROOT.into(), Path::new(CGROUP_ROOT).join("memory")].into_iter().rev().find_map(|root| {
        let is_old = root != Path::new(CGROUP_ROOT);
        let folder = root.join(if is_old { inside.strip_prefix("memory").unwrap_or(inside) } else { inside });
        let folder = folder.canonicalize().ok().filter(|it| it.join("cgroup.procs").exists())?;
        Some(Path::new("/").join(folder.strip_prefix(root).ok()?).to_str()?.into())
    })
}

/// A cgroup's path as `/proc` shows it, from that or from its folder. It need not exist yet.
pub fn cgroup_path(given: &str) -> Result<String, String> {
    // A whole line of /proc/PID/cgroup will do.
    let given = Path::new(given.trim().trim_start_matches("0::"));
    let inside = given.strip_prefix(CGROUP_ROOT).or(given.strip_prefix("/")).unwrap_or(given);
    if let Some(found) = find_cgroup(inside) {
        return Ok(found);
    }
    if !inside.components().all(|it| matches!(it, Component::Normal(_)))
        || Path::new(CGROUP_ROOT).join(inside).exists()
    {
        return Err(format!(
            "that is no cgroup under {CGROUP_ROOT}. `cat /proc/PID/cgroup` shows a process's"
        ));
    }
    let is_old = Path::new(CGROUP_ROOT).join("memory/memory.limit_in_bytes").exists();
    let inside = inside.strip_prefix("memory").ok().filter(|_| is_old).unwrap_or(inside);
    Ok(Path::new("/").join(inside).components().collect::<PathBuf>().display().to_string())
}

/// No name has a NUL, so only `*` is special.
fn fits(pattern: &str, name: &str) -> bool {
    WildMatchPattern::<'*', '\0'>::new(pattern).matches(name)
}

impl Selector {
    pub fn is_everything(&self) -> bool {
        self.cgroups.is_empty() && self.names.is_empty() && self.users.is_empty()
    }

    /// Those that don't exist now.
    pub fn awaited_cgroups(&self) -> impl Iterator<Item = &String> {
        self.cgroups.iter().filter(|it| find_cgroup(Path::new(it.trim_start_matches('/'))).is_none())
    }

    pub(super) fn chooses(&self, pid: u32) -> bool {
        let in_cgroup = |path: String| self.cgroups.iter().any(|it| Path::new(&path).starts_with(it));
        let is_named = |name: &str| name.len() < 256 && self.names.iter().any(|pattern| fits(pattern, name));
        // The kernel's name is a script's own, and is cut at 15 bytes.
        let has_name = || {
            process::name(pid).is_some_and(|name| is_named(&name))
                || process::command(pid)
                    .is_some_and(|words| words.first().is_some_and(|it| is_named(base_name(it))))
        };
        (self.cgroups.is_empty() || cgroup::of(pid).is_some_and(in_cgroup))
            && (self.names.is_empty() || has_name())
            && (self.users.is_empty() || process::uid(pid).is_some_and(|uid| self.users.contains(&uid)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_that_is_yet_to_come_has_the_path_that_it_will_have() {
        for given in
            ["to-come/job_7", "/to-come//job_7/", "/sys/fs/cgroup/to-come/job_7", "0::/to-come/job_7\n"]
        {
            assert_eq!(cgroup_path(given).as_deref(), Ok("/to-come/job_7"));
        }
        assert!(cgroup_path("/to-come/../job_7").unwrap_err().contains("no cgroup"));
    }

    #[test]
    fn a_star_stands_for_anything_and_the_rest_for_itself() {
        for (pattern, name, expected) in [
            ("python*", "python3.11", true),
            ("*ü*r", "grüner", true),
            ("py", "python", false),
            ("a*a", "a", false),
            ("a?", "ab", false),
        ] {
            assert_eq!(fits(pattern, name), expected, "{pattern} {name}");
        }
    }
}

//! Choosing processes by their cgroups, names and users, for `--all` and `--follow-cgroup`.

use std::path::Path;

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

/// No name has a NUL, so only `*` is special.
fn fits(pattern: &str, name: &str) -> bool {
    WildMatchPattern::<'*', '\0'>::new(pattern).matches(name)
}

impl Selector {
    pub fn is_everything(&self) -> bool {
        self.cgroups.is_empty() && self.names.is_empty() && self.users.is_empty()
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

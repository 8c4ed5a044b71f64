//! The file system of a process that has another root or other mounts than the daemon, in which its debug files are.
//!
//! The process controls every link in it. So paths are resolved as if its root were ours, and can't lead out of that.

use std::{
    cell::RefCell,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use memtrace_core::file::FileInfo;
use memtrace_symbols::{Binary, BuildId, Search};
use rustix::{
    fd::AsFd,
    fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags, open, openat2, statx},
};

use crate::linux::{
    file::{Descriptor, open_regular, path_of},
    shrink_guard::guarded,
};

/// The most debug files that are held open for one binary.
const MAX_KEPT: usize = 4;

/// Tells a folder from all others, and from itself in another mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    pub mount: u64,
    inode: u64,
}

impl Identity {
    /// This asks no file system's server.
    fn at(start: impl AsFd, path: &str) -> Option<Self> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let found = statx(start, path, flags, StatxFlags::MNT_ID | StatxFlags::INO).ok()?;
        Some(Self { mount: found.stx_mnt_id, inode: found.stx_ino })
    }
}

/// A process's root folder, which is not the daemon's.
pub struct Root {
    pub identity: Identity,
    pid: u32,
    /// Where it is in its mount namespace, as the paths of mapped files have it. That is `/` unless it came from chroot.
    prefix: PathBuf,
    folder: Descriptor,
}

fn open_root(pid: u32) -> Option<File> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    open(format!("/proc/{pid}/root"), flags, Mode::empty()).ok().map(File::from)
}

impl Root {
    /// That of the first of `pids` that is still there. `None` if it is the daemon's own.
    pub fn of(pids: &[u32]) -> Option<Self> {
        let (pid, folder) = pids.iter().find_map(|&pid| Some((pid, open_root(pid)?)))?;
        let identity = Identity::at(&folder, "").filter(|&it| Some(it) != Identity::at(CWD, "/"))?;
        let prefix = fs::read_link(path_of(&folder)).unwrap_or_else(|_| "/".into());
        let metadata = folder.metadata().ok()?;
        Some(Self { identity, pid, prefix, folder: Descriptor::new(folder, &metadata) })
    }
}

fn open_under(root: &File, path: &Path) -> Option<File> {
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let place = || openat2(root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve);
    // A rename or a mount anywhere on the machine makes the kernel give up on a path that has `..` in it.
    let place =
        std::iter::repeat_with(place).take(16).find(|it| !matches!(it, Err(rustix::io::Errno::AGAIN)))?;
    open_regular(&path_of(&File::from(place.ok()?)))
}

/// What is left of a root for one binary in it.
pub struct Container {
    identity: Identity,
    pid: u32,
    prefix: PathBuf,
    /// Only if the binary's own descriptor holds that mount anyway. Any other must be free to go with its container.
    root: Option<Arc<Root>>,
    /// The files that may belong to the binary, from when it was mapped. A container's mounts go with its last process.
    kept: OnceLock<Vec<(PathBuf, Descriptor)>>,
}

impl Container {
    pub fn new(root: &Arc<Root>, binary: &File) -> Self {
        let shares_mount = Identity::at(binary, "").is_some_and(|it| it.mount == root.identity.mount);
        Self {
            identity: root.identity,
            pid: root.pid,
            prefix: root.prefix.clone(),
            root: shares_mount.then(|| root.clone()),
            kept: OnceLock::new(),
        }
    }

    /// The path of a mapped file, as the process would write it.
    pub fn inside(&self, path: &Path) -> PathBuf {
        path.strip_prefix(&self.prefix).map_or(path.into(), |rest| Path::new("/").join(rest))
    }

    /// Opens and holds the files that may belong to the binary at `path`.
    pub fn keep_debug_files(&self, root: &Root, path: &Path, contents: &File, info: &FileInfo) {
        let kept = RefCell::new(Vec::<(PathBuf, Descriptor)>::new());
        let in_target = |path: &Path| {
            let file = open_under(&root.folder, path)?;
            let mut kept = kept.borrow_mut();
            if kept.len() < MAX_KEPT && kept.iter().all(|(known, _)| known != path) {
                kept.push((path.into(), Descriptor::new(file.try_clone().ok()?, &file.metadata().ok()?)));
            }
            Some(file)
        };
        let search =
            Search { in_target: &in_target, on_host: &|_| None, debug_folders: &[], debuginfod: None };
        let build_id = info.build_id.as_deref().and_then(BuildId::new);
        guarded(|| search.visit(&Binary { path: &self.inside(path), build_id, contents: Some(contents) }));
        self.kept.get_or_init(|| kept.into_inner());
    }

    /// Opens a path as the process would, or as it would have.
    pub fn open(&self, path: &Path) -> Option<File> {
        let present = match &self.root {
            Some(root) => open_under(&root.folder, path),
            // The host's own root is another than the daemon's, if that is in a sandbox or a container.
            None => [self.pid, 1]
                .into_iter()
                .filter_map(open_root)
                .find(|root| Identity::at(root, "") == Some(self.identity))
                .and_then(|root| open_under(&root, path)),
        };
        present.or_else(|| self.kept.get()?.iter().find(|(known, _)| known == path)?.1.try_clone().ok())
    }
}

#[cfg(test)]
mod tests {
    use std::{io::read_to_string, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn links_stay_inside_the_root() {
        let outside = tempfile::tempdir().unwrap();
        let root = outside.path().join("root");
        fs::create_dir(&root).unwrap();
        fs::write(outside.path().join("file"), "outside").unwrap();
        fs::write(root.join("file"), "inside").unwrap();
        symlink("/file", root.join("absolute")).unwrap();
        symlink("../file", root.join("up")).unwrap();
        symlink(outside.path().join("file"), root.join("out")).unwrap();
        let root = File::open(root).unwrap();
        let read = |path: &str| open_under(&root, path.as_ref()).map(|file| read_to_string(file).unwrap());
        assert!(["/absolute", "/up", "../file"].iter().all(|path| read(path).as_deref() == Some("inside")));
        assert_eq!(read("/out"), None);
    }

    #[test]
    fn the_daemons_own_root_is_no_container() {
        assert!(Root::of(&[0, std::process::id()]).is_none());
    }
}

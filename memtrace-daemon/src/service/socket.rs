//! The Unix socket. Its path is claimed before anything is traced, and appears only once the daemon is ready.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io,
    os::{
        fd::AsRawFd,
        unix::{
            fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown},
            net::{SocketAddr, UnixListener, UnixStream},
        },
    },
    path::{Path, PathBuf},
};

use nix::unistd::Gid;

use super::settings::SocketAccess;

#[derive(Debug, thiserror::Error)]
pub enum SocketError {
    #[error("the socket {} is in use by another daemon. Stop that one, or choose another path with --socket", .0.display())]
    InUse(PathBuf),
    #[error("{} exists and is not a socket. Choose another path with --socket", .0.display())]
    NotASocket(PathBuf),
    #[error("the path {} is too long for a socket (107 bytes). Choose a shorter one with --socket", .0.display())]
    TooLong(PathBuf),
    #[error("can't make the socket {}: {}. Choose another path with --socket", .0.display(), .1)]
    Io(PathBuf, io::Error),
}

/// The claim on a socket's path. Dropping it removes the socket.
pub struct Socket {
    path: PathBuf,
    lock_path: PathBuf,
    _lock: File,
}

/// Creates and locks the file at `path`. `None` if another process holds the lock.
fn lock(path: &Path) -> io::Result<Option<File>> {
    loop {
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .custom_flags(flags)
            .open(path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        // The last owner may have removed the file since we opened it, and a lock on that excludes nobody.
        if file.metadata()?.nlink() > 0 {
            return Ok(Some(file));
        }
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl Socket {
    /// Reserves `path` with a lock file beside it, and removes any stale socket there.
    pub fn claim(path: &Path) -> Result<Self, SocketError> {
        let io = |error| SocketError::Io(path.into(), error);
        SocketAddr::from_pathname(path).map_err(|_| SocketError::TooLong(path.into()))?;
        if fs::symlink_metadata(path).is_ok_and(|found| !found.file_type().is_socket()) {
            return Err(SocketError::NotASocket(path.into()));
        }
        DirBuilder::new().recursive(true).mode(0o755).create(folder_of(path)).map_err(io)?;
        let lock_path = path.with_added_extension("lock");
        let lock = lock(&lock_path).map_err(io)?.ok_or_else(|| SocketError::InUse(path.into()))?;
        if UnixStream::connect(path).is_ok() {
            let _ = fs::remove_file(&lock_path);
            return Err(SocketError::InUse(path.into()));
        }
        // A daemon that was killed has left its socket.
        let _ = fs::remove_file(path);
        Ok(Self { path: path.into(), lock_path, _lock: lock })
    }

    /// Creates the socket. It is bound and given its mode in a private folder, and then moved into place. So no client
    /// ever finds it with the wrong mode, or finds it there and not yet listening.
    pub fn listen(&self, group: Option<Gid>, access: SocketAccess) -> Result<UnixListener, SocketError> {
        let mode = match (access, group) {
            (SocketAccess::Everybody, _) => 0o666,
            (SocketAccess::RootAndGroup, Some(_)) => 0o660,
            (SocketAccess::RootAndGroup, None) => 0o600,
        };
        let listen = || {
            let private = tempfile::Builder::new()
                .permissions(Permissions::from_mode(0o700))
                .tempdir_in(folder_of(&self.path))?;
            let folder = File::options()
                .read(true)
                .custom_flags(libc::O_NOFOLLOW | libc::O_DIRECTORY)
                .open(private.path())?;
            // The private folder's own path could be too long for a socket.
            let draft = format!("/proc/self/fd/{}/socket", folder.as_raw_fd());
            let listener = UnixListener::bind(&draft)?;
            chown(&draft, None, group.map(Gid::as_raw))?;
            fs::set_permissions(&draft, Permissions::from_mode(mode))?;
            fs::rename(&draft, &self.path)?;
            Ok(listener)
        };
        listen().map_err(|error| SocketError::Io(self.path.clone(), error))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        let _ = fs::remove_file(&self.lock_path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn appears_when_ready_and_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("s");
        drop(UnixListener::bind(&path).unwrap());
        let socket = Socket::claim(&path).unwrap();
        assert!(!path.exists());
        assert!(matches!(Socket::claim(&path), Err(SocketError::InUse(_))));

        let _listener = socket.listen(None, SocketAccess::RootAndGroup).unwrap();
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
        UnixStream::connect(&path).unwrap();
        drop(socket);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }

    #[test]
    fn leaves_other_peoples_files_and_sockets_alone() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("file");
        let socket = folder.path().join("socket");
        fs::write(&file, "data").unwrap();
        let _theirs = UnixListener::bind(&socket).unwrap();
        assert!(matches!(Socket::claim(&file), Err(SocketError::NotASocket(_))));
        assert!(matches!(Socket::claim(&socket), Err(SocketError::InUse(_))));
        assert!(matches!(Socket::claim(&folder.path().join("x".repeat(120))), Err(SocketError::TooLong(_))));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }
}

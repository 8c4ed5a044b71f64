//! Writing a file so that it is either whole or as it was before.

use std::{
    fs::{self, File, FileType},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

/// A file can't be written.
#[derive(Debug, thiserror::Error)]
#[error("can't write {}: {}", .path.display(), explain(.cause))]
pub struct OutputError {
    path: PathBuf,
    cause: io::Error,
}

fn explain(cause: &io::Error) -> String {
    match cause.kind() {
        io::ErrorKind::NotFound => {
            "its folder doesn't exist, or takes no new files. Choose another path".into()
        }
        io::ErrorKind::IsADirectory => "it is a folder. Give the name of a file".into(),
        io::ErrorKind::InvalidFilename => "the name is too long. Choose another".into(),
        kind @ (io::ErrorKind::PermissionDenied
        | io::ErrorKind::ReadOnlyFilesystem
        | io::ErrorKind::NotADirectory) => format!("{kind}. Choose another path"),
        io::ErrorKind::StorageFull => "the disk is full. Free some space or choose another path".into(),
        _ => cause.to_string(),
    }
}

enum Target {
    /// Replaced by a rename.
    File(PathBuf),
    /// A device, a pipe or somebody's open descriptor, which a rename would destroy.
    Stream,
}

/// A path that could be written a moment ago.
pub struct Output {
    path: PathBuf,
    target: Target,
}

impl Output {
    /// Checks that `path` can be written, and changes nothing.
    pub fn check(path: &Path) -> Result<Self, OutputError> {
        let checked = find_target(path).and_then(|target| {
            match &target {
                Target::File(file) => drop(temporary_beside(file)?),
                Target::Stream => may_write(path)?,
            }
            Ok(Self { path: path.into(), target })
        });
        checked.map_err(|cause| OutputError { path: path.into(), cause })
    }

    /// The path as the user gave it.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Replaces the file with what `contents` writes. Under sudo, it will belong to the user who called sudo.
    pub fn write(&self, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), OutputError> {
        let fill = |file: &File| {
            let mut buffered = BufWriter::new(file);
            contents(&mut buffered).and_then(|()| buffered.flush())
        };
        let written = match &self.target {
            Target::Stream => File::options().append(true).open(&self.path).and_then(|file| fill(&file)),
            Target::File(path) => temporary_beside(path).and_then(|temporary| {
                let file = temporary.as_file();
                #[cfg(unix)]
                set_owner_and_mode(file, path);
                fill(file)?;
                file.sync_all()?;
                temporary.persist(path).map(drop).map_err(|failure| failure.error)
            }),
        };
        written.map_err(|cause| OutputError { path: self.path.clone(), cause })
    }
}

fn find_target(path: &Path) -> io::Result<Target> {
    if path.as_os_str().as_encoded_bytes().ends_with(b"/") || path.file_name().is_none() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    let Existing { kind, real_path } = match look_up(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Target::File(path.into())),
        found => found?,
    };
    if kind.is_dir() {
        Err(io::ErrorKind::IsADirectory.into())
    } else if kind.is_file()
        && !["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|it| path.starts_with(it))
    {
        may_write(path)?;
        Ok(Target::File(real_path?))
    } else {
        Ok(Target::Stream)
    }
}

/// What a path leads to, through any symbolic links.
struct Existing {
    kind: FileType,
    real_path: io::Result<PathBuf>,
}

/// The kernel follows the links, so that its protection against links that others have put in /tmp applies.
#[cfg(target_os = "linux")]
fn look_up(path: &Path) -> io::Result<Existing> {
    use std::os::{fd::AsRawFd, unix::fs::OpenOptionsExt};

    let file = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    let real_path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()));
    Ok(Existing { kind: file.metadata()?.file_type(), real_path })
}

#[cfg(not(target_os = "linux"))]
fn look_up(path: &Path) -> io::Result<Existing> {
    Ok(Existing { kind: fs::metadata(path)?.file_type(), real_path: fs::canonicalize(path) })
}

fn temporary_beside(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    builder.prefix(".memtrace-").tempfile_in(folder)
}

#[cfg(unix)]
fn may_write(path: &Path) -> io::Result<()> {
    Ok(nix::unistd::access(path, nix::unistd::AccessFlags::W_OK)?)
}

#[cfg(not(unix))]
fn may_write(path: &Path) -> io::Result<()> {
    File::options().append(true).open(path).map(drop)
}

/// For a `file` that is to replace `path`. Some file systems have no owners or modes, and the contents matter more.
#[cfg(unix)]
fn set_owner_and_mode(file: &File, path: &Path) {
    use std::os::unix::fs::{PermissionsExt, fchown};

    if let Some((user, group)) = super::sudo::caller() {
        let _ = fchown(file, Some(user.as_raw()), Some(group.as_raw()));
    }
    if let Ok(old) = fs::metadata(path) {
        let _ = file.set_permissions(fs::Permissions::from_mode(old.permissions().mode() & 0o777));
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::{
        fs::Permissions,
        os::{fd::AsRawFd, unix::fs::PermissionsExt},
    };

    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        fs::write(&path, "old").unwrap();
        let failed = Output::check(&path).unwrap().write(|out| {
            out.write_all(&[0; 100_000])?;
            Err(io::ErrorKind::StorageFull.into())
        });
        assert!(failed.unwrap_err().to_string().contains("the disk is full"));
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn writes_through_a_link_and_keeps_the_mode() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("file");
        let link = folder.path().join("link");
        fs::write(&file, "old").unwrap();
        fs::set_permissions(&file, Permissions::from_mode(0o600)).unwrap();
        std::os::unix::fs::symlink(&file, &link).unwrap();
        Output::check(&link).unwrap().write(|out| out.write_all(b"new")).unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read_to_string(&file).unwrap(), "new");
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    }

    #[test]
    fn an_open_descriptor_is_added_to() {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, "old ").unwrap();
        let path = PathBuf::from(format!("/dev/fd/{}", file.as_raw_fd()));
        Output::check(&path).unwrap().write(|out| out.write_all(b"new")).unwrap();
        assert_eq!(fs::read_to_string(&file).unwrap(), "old new");
    }

    #[test]
    fn a_device_is_not_replaced() {
        assert!(matches!(find_target(Path::new("/dev/null")), Ok(Target::Stream)));
    }

    #[test]
    fn refuses_what_it_could_not_write() {
        let folder = tempfile::tempdir().unwrap();
        let refusal = |name: &str| Output::check(&folder.path().join(name)).err().unwrap().to_string();
        assert!(refusal("missing/out").contains("folder doesn't exist"));
        assert!(refusal(".").contains("it is a folder"));
        assert!(refusal("new/").contains("it is a folder"));
        assert!(refusal(&"x".repeat(300)).contains("too long"));
    }
}

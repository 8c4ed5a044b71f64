//! Showing the host's files to a guest. Debian's cloud kernels have virtiofs, but no 9p.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::bail;

use crate::shell::{Run, as_root};

/// The script that starts virtiofsd, in a mount namespace of its own.
/// The host enforces what is read-only, whatever the guest does.
const SERVE: &str = r#"
set -e
virtiofsd=$1 socket=$2 group=$3 view=$4 writable=$5
shift 5
for mount; do mount --bind -o ro "$mount" "$view$mount"; done
mount --bind "$writable" "$view$writable"
exec "$virtiofsd" --socket-path="$socket" --socket-group="$group" -o source="$view",cache=always,log_level=err
"#;

/// A virtiofsd, which ends with its one connection.
pub struct Share {
    server: Child,
    pub socket: PathBuf,
}

impl Share {
    /// Shows the file systems that hold the system and the `folders`. Only `writable` can be changed.
    pub fn start(
        emulator: &Path,
        scratch: &Path,
        folders: &[PathBuf],
        writable: &Path,
    ) -> anyhow::Result<Self> {
        let socket = scratch.join("socket");
        let view = scratch.join("view");
        let log = scratch.join("virtiofsd.log");
        fs::create_dir(&view)?;
        let mounts = Command::new("stat").args(["--format=%m", "/", "/usr"]).args(folders).read()?;
        let group = Command::new("id").arg("-gn").read()?;
        let server = as_root("unshare")?
            .args(["--mount", "sh", "-c", SERVE, "sh"])
            .args([
                &emulator.join("usr/lib/qemu/virtiofsd"),
                &socket,
                Path::new(group.trim()),
                &view,
                writable,
            ])
            .args(mounts.lines().collect::<BTreeSet<_>>())
            .stdin(Stdio::null())
            .stderr(fs::File::create(&log)?)
            .spawn()?;
        let mut share = Self { server, socket };
        while !share.socket.exists() {
            if share.server.try_wait()?.is_some() {
                bail!("can't share the host's files with the guest:\n{}", fs::read_to_string(log)?);
            }
            thread::sleep(Duration::from_millis(20));
        }
        Ok(share)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        // If QEMU never connected, virtiofsd is still waiting. It may belong to root, so we can't kill it, but it
        // exits when a connection closes.
        drop(UnixStream::connect(&self.socket));
        let _ = self.server.wait();
    }
}

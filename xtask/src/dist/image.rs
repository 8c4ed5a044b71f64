//! The container image: the files of the tarball, and the few libraries that the programs need.

use std::{fs, path::Path, process::Command};

use anyhow::Context;

use super::{PROGRAMS, VERSION, with_parents};
use crate::shell::{Run, say};

/// The programs don't need these, but NVML does. Their functions are all in the C library.
const STUBS: [&str; 3] = ["libdl.so.2", "libpthread.so.0", "librt.so.1"];

/// Those of the libraries.
const LICENCES: [&str; 3] = [
    "/usr/share/doc/libc6/copyright",
    "/usr/share/doc/libgcc-s1/copyright",
    "/usr/share/common-licenses/LGPL-2.1",
];

/// Writes an OCI archive, with umoci.
pub fn make(prefix: &Path, out: &Path) -> anyhow::Result<()> {
    let scratch = tempfile::tempdir()?;
    let root = scratch.path().join("root");
    fs::create_dir(&root)?;
    Command::new("cp").arg("-R").arg(prefix).arg(root.join("usr")).run()?;
    let linked = Command::new("ldd")
        .current_dir(prefix.join("bin"))
        .args(PROGRAMS.map(|it| format!("./{it}")))
        .read()?;
    let libraries = Vec::from_iter(linked.split_whitespace().filter(|word| word.starts_with('/')));
    let folder = libraries.iter().find_map(|it| it.strip_suffix("libc.so.6")).context("ldd names no libc")?;
    let stubs = STUBS.map(|name| format!("{folder}{name}"));
    for path in libraries.iter().copied().chain(stubs.iter().map(String::as_str)).chain(LICENCES) {
        fs::copy(path, with_parents(&root, &path[1..])?).with_context(|| format!("can't copy {path}"))?;
    }
    Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(&root).run()?;

    let image = format!("--image=layout:{VERSION}");
    let steps: [&[&str]; 5] = [
        &["init", "--layout=layout"],
        &["new", &image],
        &["insert", "--rootless", &image, "root", "/"],
        &["config", &image, "--config.entrypoint=/usr/bin/memtraced", "--config.env=PATH=/usr/bin"],
        &["gc", "--layout=layout"],
    ];
    for step in steps {
        Command::new("umoci").current_dir(&scratch).args(step).read()?;
    }
    let archive = out.join(format!("memtrace-{VERSION}-amd64.oci.tar"));
    Command::new("tar")
        .arg("-cf")
        .arg(&archive)
        .arg("-C")
        .arg(scratch.path().join("layout"))
        .arg(".")
        .run()?;
    say(&format!("wrote {}", archive.display()));
    Ok(())
}

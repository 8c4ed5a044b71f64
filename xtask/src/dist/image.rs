//! The container image: for each processor, the files of its tarball and the few libraries that the programs need.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Context;
use serde_json::{Value, json};

use super::{AS_ROOTS, VERSION, with_parents};
use crate::{
    arch::Arch,
    setup::Sources,
    shell::{Run, say},
    tools,
};

/// The programs need the first three. The others' functions are all in the C library, but NVML asks for them.
const LIBRARIES: [&str; 6] =
    ["libc.so.6", "libgcc_s.so.1", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"];

/// Those of the libraries.
const LICENCES: [&str; 3] = [
    "usr/share/doc/libc6/copyright",
    "usr/share/doc/gcc-12-base/copyright",
    "usr/share/common-licenses/LGPL-2.1",
];

/// The packages that have all those.
const PACKAGES: &[&str] = &["base-files", "gcc-12-base", "libc6", "libgcc-s1"];

const INDEX_TYPE: &str = "application/vnd.oci.image.index.v1+json";

fn fill_root(arch: Arch, prefix: &Path, root: &Path) -> anyhow::Result<()> {
    let system = tools::once(&format!("libc-{}", arch.name()), PACKAGES, |folder| {
        Sources::suite("bookworm", arch)?.unpack(PACKAGES, folder)
    })?;
    fs::create_dir(root)?;
    Command::new("cp").arg("-R").arg(prefix).arg(root.join("usr")).run()?;
    let copy = |from: &str, to: &str| {
        fs::copy(system.join(from), with_parents(root, to)?).with_context(|| format!("can't copy {from}"))
    };
    let in_libraries = |name| format!("lib/{}-linux-gnu/{name}", arch.name());
    for path in LIBRARIES.map(in_libraries).iter().map(String::as_str).chain(LICENCES) {
        copy(path, path)?;
    }
    let (folder, linker) = match arch {
        Arch::Aarch64 => ("lib", "ld-linux-aarch64.so.1"),
        Arch::X86_64 => ("lib64", "ld-linux-x86-64.so.2"),
    };
    copy(&in_libraries(linker), &format!("{folder}/{linker}")).map(drop)
}

/// Puts the layout's images, each of which is named after its processor, under one name. umoci can't do that.
fn join_images(layout: &Path) -> anyhow::Result<()> {
    const NAME: &str = "org.opencontainers.image.ref.name";
    let top = layout.join("index.json");
    let mut index: Value = serde_json::from_slice(&fs::read(&top)?)?;
    for image in index["manifests"].as_array_mut().context("umoci has listed no images")? {
        image["platform"] = json!({"os": "linux", "architecture": image["annotations"][NAME]});
        image["annotations"] = json!({});
    }
    index["mediaType"] = INDEX_TYPE.into();
    let blob = index.to_string();
    fs::write(&top, &blob)?;
    let printed = Command::new("sha256sum").arg(&top).read()?;
    let hash = printed.split(' ').next().unwrap_or_default();
    fs::rename(&top, layout.join("blobs/sha256").join(hash))?;
    index["manifests"] = json!([{
        "mediaType": INDEX_TYPE,
        "digest": format!("sha256:{hash}"),
        "size": blob.len(),
        "annotations": {NAME: VERSION},
    }]);
    Ok(fs::write(top, index.to_string())?)
}

/// Writes an OCI archive, with umoci.
pub fn make(prefixes: &[(Arch, PathBuf)], out: &Path) -> anyhow::Result<()> {
    let scratch = tempfile::tempdir()?;
    let umoci = |arguments: &[&str]| Command::new("umoci").current_dir(&scratch).args(arguments).read();
    umoci(&["init", "--layout=layout"])?;
    for (arch, prefix) in prefixes {
        let name = arch.debian_name();
        let image = format!("--image=layout:{name}");
        fill_root(*arch, prefix, &scratch.path().join(name))?;
        umoci(&["new", &image])?;
        // `umoci insert` would leave out the end of the layer's archive.
        let mut tar = Command::new("tar");
        tar.current_dir(&scratch).args(AS_ROOTS).args(["-cf", "layer.tar", "-C", name, "."]).run()?;
        umoci(&["raw", "add-layer", &image, "layer.tar"])?;
        let program = ["--config.entrypoint=/usr/bin/memtraced", "--config.env=PATH=/usr/bin"];
        umoci(&["config", &image, "--architecture", name, program[0], program[1]])?;
    }
    umoci(&["gc", "--layout=layout"])?;
    let layout = scratch.path().join("layout");
    join_images(&layout)?;
    let archive = out.join(format!("memtrace-{VERSION}.oci.tar"));
    Command::new("tar").arg("-cf").arg(&archive).arg("-C").arg(layout).arg(".").run()?;
    say(&format!("wrote {}", archive.display()));
    Ok(())
}

//! The parts of a guest, from Debian's packages. They are unpacked among the tools and not installed: a kernel
//! would change how the machine boots, and QEMU can conflict with another version of its utilities.

use std::{fs, path::PathBuf, process::Command};

use anyhow::Context;

use crate::{
    ebpf::find_program,
    setup::{Sources, apt_install, apt_update},
    shell::Run,
    tools,
};

const QEMU: &[&str] =
    &["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios", "busybox-static"];

/// The folder with QEMU, its firmware, virtiofsd and busybox.
pub fn emulator() -> anyhow::Result<PathBuf> {
    find_program("apt-get")
        .context("the guests are made from Debian 12's packages, and there is no apt-get")?;
    let prefix = tools::once("qemu", QEMU, |prefix| {
        apt_update()?;
        Sources::System.unpack(QEMU, prefix)
    })?;
    let needs = Command::new("apt-cache").args(["depends", "--important", QEMU[0]]).read()?;
    let needs = needs.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
    // The last is for virtiofsd.
    apt_install(&needs.filter(|name| name.starts_with("lib")).chain(["libcap-ng0"]).collect::<Vec<_>>())?;
    Ok(prefix)
}

/// Of the packages that `apt-cache search` has listed, the one with the highest numbers in its name.
fn newest(listing: &str) -> Option<&str> {
    let numbers = |name: &&str| -> Vec<u32> {
        name.split(|it: char| !it.is_ascii_digit()).filter_map(|it| it.parse().ok()).collect()
    };
    listing.lines().filter_map(|line| line.split(' ').next()).max_by_key(numbers)
}

pub struct Kernel {
    pub release: String,
    pub image: PathBuf,
    pub modules: PathBuf,
}

/// The cloud kernel of `series` that was the newest when it was first asked for.
pub fn kernel(series: &str) -> anyhow::Result<Kernel> {
    // Debian 13's backports have Linux 7, with the image and the modules in packages of their own.
    let is_backport = series.starts_with("7.");
    let kind = if is_backport { "binary" } else { "image" };
    let pattern = format!(r"^linux-{kind}-{}\.[0-9].*-cloud-amd64$", series.replace('.', r"\."));
    let prefix = tools::once(&format!("linux-{series}"), &[&pattern], |prefix| {
        let sources = if is_backport {
            Sources::suite("trixie-backports")?
        } else {
            apt_update().map(|()| Sources::System)?
        };
        let listing = sources.apt("apt-cache").args(["search", "--names-only", &pattern]).read()?;
        let image = newest(&listing).with_context(|| format!("apt has no package like {pattern}"))?;
        let modules = is_backport.then(|| image.replace("binary", "modules"));
        sources.unpack(&Vec::from_iter([image].into_iter().chain(modules.as_deref())), prefix)
    })?;
    let folder = prefix.join(if is_backport { "usr/lib/modules" } else { "lib/modules" });
    let entry = fs::read_dir(folder)?.next().context("the kernel has no modules")??;
    let release = entry.file_name().display().to_string();
    let image = if is_backport {
        entry.path().join("vmlinuz")
    } else {
        prefix.join(format!("boot/vmlinuz-{release}"))
    };
    Ok(Kernel { release, image, modules: entry.path().join("kernel") })
}

//! The parts of a guest, from Debian's packages. They are unpacked among the tools and not installed: a kernel
//! would change how the machine boots, and QEMU can conflict with another version of its utilities.

use std::{fs, path::PathBuf, process::Command};

use anyhow::Context;

use crate::{
    ebpf::find_program,
    setup::{apt_install, apt_unpack, apt_update},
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
        apt_unpack(QEMU, prefix)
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
    pub image: PathBuf,
    pub modules: PathBuf,
}

/// The cloud kernel of `series` that was the newest when it was first asked for.
pub fn kernel(series: &str) -> anyhow::Result<Kernel> {
    let pattern = format!(r"^linux-image-{}\.[0-9].*-cloud-amd64$", series.replace('.', r"\."));
    let prefix = tools::once(&format!("linux-{series}"), &[&pattern], |prefix| {
        apt_update()?;
        let listing = Command::new("apt-cache").args(["search", "--names-only", &pattern]).read()?;
        let package = newest(&listing)
            .with_context(|| format!("apt has no package like {pattern}. Debian 12 has both kernels"))?;
        apt_unpack(&[package], prefix)
    })?;
    let modules = fs::read_dir(prefix.join("lib/modules"))?.next().context("the kernel has no modules")??;
    let image = prefix.join(format!("boot/vmlinuz-{}", modules.file_name().display()));
    Ok(Kernel { image, modules: modules.path().join("kernel") })
}

//! The parts of a guest, from Debian's packages. They are unpacked among the tools and not installed: a kernel
//! would change how the machine boots, and QEMU can conflict with another version of its utilities.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Context;

use crate::{
    ebpf::find_program,
    setup::{Sources, apt_install},
    shell::Run,
    tools,
};

const QEMU: &[&str] =
    &["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios", "busybox-static"];

/// Returns the folder with QEMU, its firmware, virtiofsd and busybox.
pub fn emulator() -> anyhow::Result<PathBuf> {
    find_program("apt-get")
        .context("the guests are made from Debian 12's packages, and there is no apt-get")?;
    let prefix = tools::once("qemu", QEMU, |prefix| Sources::system()?.unpack(QEMU, prefix))?;
    let needs = Command::new("apt-cache").args(["depends", "--important", QEMU[0]]).read()?;
    let needs = needs.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
    let mut libraries = Vec::from_iter(needs.filter(|name| name.starts_with("lib")));
    // virtiofsd needs this one.
    libraries.push("libcap-ng0");
    apt_install(&libraries)?;
    Ok(prefix)
}

pub struct Kernel {
    /// As `uname -r` prints it.
    pub release: String,
    pub image: PathBuf,
    pub modules: PathBuf,
}

/// The cloud kernel of `series` that was the newest when it was first asked for.
pub fn kernel(series: &str) -> anyhow::Result<Kernel> {
    if series.starts_with("7.") { backported_kernel(series) } else { debian_12_kernel(series) }
}

/// Debian 12 has one package for each kernel, with the image in /boot.
fn debian_12_kernel(series: &str) -> anyhow::Result<Kernel> {
    let pattern = package_pattern("image", series);
    let prefix = tools::once(&format!("linux-{series}"), &[&pattern], |prefix| {
        let sources = Sources::system()?;
        sources.unpack(&[&newest_package(&sources, &pattern)?], prefix)
    })?;
    let (release, folder) = find_release(&prefix.join("lib/modules"))?;
    Ok(Kernel {
        image: prefix.join(format!("boot/vmlinuz-{release}")),
        modules: folder.join("kernel"),
        release,
    })
}

/// Debian 13's backports have the image and the modules in separate packages, which unpack into one folder.
fn backported_kernel(series: &str) -> anyhow::Result<Kernel> {
    let pattern = package_pattern("binary", series);
    let prefix = tools::once(&format!("linux-{series}"), &[&pattern], |prefix| {
        let sources = Sources::suite("trixie-backports")?;
        let image = newest_package(&sources, &pattern)?;
        sources.unpack(&[&image, &image.replace("binary", "modules")], prefix)
    })?;
    let (release, folder) = find_release(&prefix.join("usr/lib/modules"))?;
    Ok(Kernel { image: folder.join("vmlinuz"), modules: folder.join("kernel"), release })
}

fn package_pattern(kind: &str, series: &str) -> String {
    format!(r"^linux-{kind}-{}\.[0-9].*-cloud-amd64$", series.replace('.', r"\."))
}

/// Of the packages that match `pattern`, the one with the highest numbers in its name.
fn newest_package(sources: &Sources, pattern: &str) -> anyhow::Result<String> {
    let numbers = |name: &&str| -> Vec<u32> {
        name.split(|it: char| !it.is_ascii_digit()).filter_map(|it| it.parse().ok()).collect()
    };
    let listing = sources.apt("apt-cache").args(["search", "--names-only", pattern]).read()?;
    let newest = listing.lines().filter_map(|line| line.split(' ').next()).max_by_key(numbers);
    newest.map(String::from).with_context(|| format!("apt has no package like {pattern}"))
}

/// The name and the path of the one folder in `modules`, which is named after the kernel's release.
fn find_release(modules: &Path) -> anyhow::Result<(String, PathBuf)> {
    let entry = fs::read_dir(modules)?.next().context("the kernel has no modules")??;
    Ok((entry.file_name().display().to_string(), entry.path()))
}

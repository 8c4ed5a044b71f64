//! The parts of a guest, from Debian's packages. They are unpacked among the tools and not installed: a kernel
//! would change how the machine boots, and QEMU can conflict with another version of its utilities.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Context;

use crate::{
    arch::Arch,
    ebpf::find_program,
    setup::{Sources, apt_install},
    shell::Run,
    tools,
};

const QEMU: &[&str] = &[
    "qemu-system-x86",
    "qemu-system-arm",
    "qemu-system-common",
    "qemu-system-data",
    "seabios",
    "busybox-static",
];

/// All that a guest with another processor has.
const SYSTEM: &[&str] = &[
    "base-passwd",
    "bash",
    "busybox-static",
    "coreutils",
    "dash",
    "e2fsprogs",
    "g++",
    "grep",
    "libc-bin",
    "libgoogle-perftools-dev",
    "libjemalloc-dev",
    "libmimalloc-dev",
    "mount",
    "perl-base",
    "procps",
    "python3",
    "sed",
    "sqlite3",
    "util-linux",
];

/// What the packages' own scripts would have done. The machine's Python is the same version, and much quicker.
const CONFIGURE: &str = r#"
set -e
for folder in bin sbin lib; do cp -alf $folder/. usr/$folder && rm -r $folder && ln -s usr/$folder $folder; done
ln -s gcc usr/bin/cc && ln -s g++ usr/bin/c++
cp usr/share/base-passwd/passwd.master etc/passwd && cp usr/share/base-passwd/group.master etc/group
/usr/bin/python3 -m compileall -q -s . -p / usr/lib/python3.*
"#;

/// Returns the folder with QEMU, its firmware, virtiofsd and busybox.
pub fn emulator() -> anyhow::Result<PathBuf> {
    find_program("apt-get")
        .context("the guests are made from Debian 12's packages, and there is no apt-get")?;
    let prefix = tools::once("qemu", QEMU, |prefix| Sources::system()?.unpack(QEMU, prefix))?;
    let needs = Command::new("apt-cache").args(["depends", "--important", QEMU[0], QEMU[1]]).read()?;
    let needs = needs.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
    let mut libraries = Vec::from_iter(needs.filter(|name| name.starts_with("lib")));
    // virtiofsd needs this one.
    libraries.push("libcap-ng0");
    apt_install(&libraries)?;
    Ok(prefix)
}

/// The folder with the programs of a guest that can't run the machine's own.
pub fn system(arch: Arch) -> anyhow::Result<Option<PathBuf>> {
    let install = |prefix: &Path| {
        Sources::suite("bookworm", arch)?.unpack_all(SYSTEM, prefix)?;
        Command::new("sh").current_dir(prefix).args(["-c", CONFIGURE]).run()
    };
    (arch != Arch::HOST).then(|| tools::once(&format!("debian-{}", arch.name()), SYSTEM, install)).transpose()
}

pub struct Kernel {
    /// As `uname -r` prints it.
    pub release: String,
    pub image: PathBuf,
    pub modules: PathBuf,
}

/// The kernel of `series` that was the newest when it was first asked for. It is the one for clouds, except that
/// aarch64's 6.12 is the one with pages of 16 KiB.
pub fn kernel(series: &str, arch: Arch) -> anyhow::Result<Kernel> {
    let cloud = format!("cloud-{}", arch.debian_name());
    // The backports have the image and the modules in separate packages, which unpack into one folder.
    let (suite, kind, flavour) = match (series, arch) {
        ("6.1", _) => ("bookworm", "image", &*cloud),
        ("6.12", Arch::X86_64) => ("trixie", "image", &*cloud),
        ("6.12", Arch::Aarch64) => ("trixie", "image", "arm64-16k"),
        _ => ("trixie-backports", "binary", &*cloud),
    };
    let pattern = format!(r"^linux-{kind}-{}\.[0-9].*-{flavour}$", series.replace('.', r"\."));
    let prefix = tools::once(&format!("linux-{series}-{}", arch.name()), &[&pattern], |prefix| {
        let sources = Sources::suite(suite, arch)?;
        let image = newest_package(&sources, &pattern)?;
        let modules = image.replace("binary", "modules");
        sources.unpack(&[&*image, &modules][..1 + usize::from(modules != image)], prefix)
    })?;
    let (release, folder) =
        find_release(&prefix.join(if suite == "bookworm" { "lib/modules" } else { "usr/lib/modules" }))?;
    let image =
        if kind == "image" { prefix.join(format!("boot/vmlinuz-{release}")) } else { folder.join("vmlinuz") };
    Ok(Kernel { image, modules: folder.join("kernel"), release })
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

//! Getting what the build needs. Each step says what it installs, and does nothing if that is there.

use std::{env, fs, path::Path, process::Command};

use anyhow::{Context, ensure};
use tempfile::TempDir;

use crate::{
    arch::Arch,
    ebpf::{self, find_program},
    shell::{Run, as_root, cargo, say},
};

const BPF_LINKER: &str = "0.13.0";

/// The major version of the LLVM in our Rust. bpf-linker has to read its bitcode.
const LLVM: u32 = 22;

fn apt_update() -> anyhow::Result<()> {
    // One source that can't be reached fails the update, although the others may have all that we need.
    let _ = as_root("apt-get")?.args(["update", "-qq"]).run();
    Ok(())
}

/// Installs those of Debian's `packages` that are missing.
pub fn apt_install(packages: &[&str]) -> anyhow::Result<()> {
    let is_installed = |package: &str| {
        let status =
            Command::new("dpkg-query").args(["--show", "--showformat=${db:Status-Status}", package]).read();
        status.is_ok_and(|status| status.starts_with("installed"))
    };
    let missing: Vec<_> = packages.iter().copied().filter(|package| !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    ensure!(
        find_program("apt-get").is_some(),
        "there is no apt-get. Install your system's equivalents of: {names}"
    );
    say(&format!("installing with apt-get: {names}"));
    apt_update()?;
    as_root("env")?
        .args([
            "DEBIAN_FRONTEND=noninteractive",
            "apt-get",
            "install",
            "-y",
            "-qq",
            "-oDPkg::Lock::Timeout=300",
            "--no-remove",
            "--no-install-recommends",
        ])
        .args(missing)
        .run()
}

/// Where apt looks for packages.
pub enum Sources {
    /// Those of the machine.
    System,
    /// One suite of the machine's Debian mirror. Its lists are kept in this folder, and the machine's are left alone.
    Suite(TempDir, Arch),
}

impl Sources {
    /// The machine's own sources, with their lists brought up to date.
    pub fn system() -> anyhow::Result<Self> {
        apt_update().map(|()| Self::System)
    }

    /// The packages for `arch` in the suite called `name`, such as `trixie-backports`.
    pub fn suite(name: &str, arch: Arch) -> anyhow::Result<Self> {
        Self::of_kind("deb", name, arch)
    }

    /// The source packages of that suite.
    pub fn source_suite(name: &str) -> anyhow::Result<Self> {
        Self::of_kind("deb-src", name, Arch::HOST)
    }

    fn of_kind(kind: &str, name: &str, arch: Arch) -> anyhow::Result<Self> {
        apt_install(&["debian-archive-keyring"])?;
        apt_update()?;
        let mirrors =
            Command::new("apt-get").args(["indextargets", "--format=$(REPO_URI)", "Label: Debian"]).read()?;
        let mirror = mirrors.lines().next().context("apt has no Debian mirror among its sources")?;
        let folder = tempfile::tempdir()?;
        for part in ["lists/partial", "parts", "cache"] {
            fs::create_dir_all(folder.path().join(part))?;
        }
        // As far as these sources know, nothing is installed.
        fs::write(folder.path().join("status"), "")?;
        let keys = "signed-by=/usr/share/keyrings/debian-archive-keyring.gpg";
        fs::write(folder.path().join("sources.list"), format!("{kind} [{keys}] {mirror} {name} main\n"))?;
        let sources = Self::Suite(folder, arch);
        sources.apt("apt-get").args(["update", "-qq"]).read()?;
        Ok(sources)
    }

    /// apt-get or apt-cache, set to use these sources.
    pub fn apt(&self, program: &str) -> Command {
        let mut apt = Command::new(program);
        if let Self::Suite(folder, arch) = self {
            let places = [
                ("Etc::sourcelist", "sources.list"),
                ("Etc::sourceparts", "parts"),
                ("State::lists", "lists"),
                ("State::status", "status"),
                ("Cache", "cache"),
            ];
            apt.args(
                places
                    .map(|(option, name)| format!("-oDir::{option}={}", folder.path().join(name).display())),
            );
            apt.args(
                ["Architecture", "Architectures"].map(|it| format!("-oAPT::{it}={}", arch.debian_name())),
            );
        }
        apt
    }

    /// Puts the files of `packages` under `prefix`, and runs none of their scripts.
    pub fn unpack(&self, packages: &[&str], prefix: &Path) -> anyhow::Result<()> {
        say(&format!("unpacking from Debian into {}: {}", prefix.display(), packages.join(" ")));
        let downloads = tempfile::tempdir()?;
        self.apt("apt-get").current_dir(&downloads).args(["download", "-qq"]).args(packages).read()?;
        for entry in fs::read_dir(&downloads)? {
            Command::new("dpkg-deb").arg("--extract").arg(entry?.path()).arg(prefix).run()?;
        }
        Ok(())
    }

    /// The same with all that they depend on, for a suite.
    pub fn unpack_all(&self, packages: &[&str], prefix: &Path) -> anyhow::Result<()> {
        let plan = self
            .apt("apt-get")
            .args(["install", "--simulate", "--no-install-recommends"])
            .args(packages)
            .read()?;
        let all = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        self.unpack(&Vec::from_iter(all), prefix)
    }

    /// Puts one file of a package's upstream source under `prefix`, by its path there.
    pub fn unpack_source(&self, package: &str, file: &str, prefix: &Path) -> anyhow::Result<()> {
        say(&format!("unpacking from Debian's source of {package} into {}: {file}", prefix.display()));
        let downloads = tempfile::tempdir()?;
        self.apt("apt-get")
            .current_dir(&downloads)
            .args(["source", "-qq", "--download-only", package])
            .read()?;
        let mut files = fs::read_dir(&downloads)?.flatten().map(|entry| entry.path());
        let upstream = files.find(|path| path.to_string_lossy().contains(".orig.tar."));
        fs::create_dir_all(prefix)?;
        Command::new("tar")
            .args(["--extract", "--strip-components=1", "--wildcards", "--file"])
            .arg(upstream.with_context(|| format!("the source of {package} has no upstream archive"))?)
            .arg("--directory")
            .arg(prefix)
            .arg(format!("*/{file}"))
            .run()
    }
}

/// Installs `packages` from conda-forge into `prefix`.
pub fn conda_install(prefix: &Path, packages: &[&str]) -> anyhow::Result<()> {
    say(&format!("installing from conda-forge into {}: {}", prefix.display(), packages.join(" ")));
    let mut create = Command::new("micromamba");
    create.args(["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"]).arg(prefix);
    create.args(packages).run()
}

/// Installs the two things that compiling the eBPF programs needs.
pub fn build_tools() -> anyhow::Result<()> {
    if ebpf::rust_src().is_none() {
        install_rust_src()?;
    }
    if !find_program("bpf-linker").is_some_and(|linker| Command::new(linker).arg("--version").succeeds()) {
        install_bpf_linker()?;
    }
    Ok(())
}

fn install_rust_src() -> anyhow::Result<()> {
    // rustup's server is out of reach on some networks that mirror conda-forge, and rustup then hangs.
    let package = format!("rust-src={}", ebpf::rust_version());
    if find_program("micromamba").is_some()
        && conda_install(&ebpf::private_rust_src(), &["--no-deps", &package]).is_ok()
    {
        return Ok(());
    }
    say("installing with rustup: rust-src");
    Command::new("timeout").args(["300", "rustup", "component", "add", "rust-src"]).run()
}

fn install_bpf_linker() -> anyhow::Result<()> {
    let prefix = match env::var("LLVM_PREFIX") {
        Ok(prefix) => prefix,
        Err(_) => {
            let packages =
                [&*format!("llvm-{LLVM}-dev"), &format!("libpolly-{LLVM}-dev"), "libzstd-dev", "g++"];
            apt_install(&packages).with_context(|| {
                format!("can't install LLVM {LLVM}. Install it yourself, and set LLVM_PREFIX to its folder")
            })?;
            format!("/usr/lib/llvm-{LLVM}")
        }
    };
    say(&format!("installing with cargo: bpf-linker {BPF_LINKER}"));
    cargo(&["install", "bpf-linker", "--force", "--locked", "--no-default-features", "--version", BPF_LINKER])
        .arg(format!("--features=llvm-{LLVM}"))
        .env("PATH", format!("{prefix}/bin:{}", env::var("PATH")?))
        .env("LLVM_PREFIX", prefix)
        .run()
}

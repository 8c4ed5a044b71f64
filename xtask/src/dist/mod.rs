//! Building the tarball, the .deb, the .rpm and the image, which hold the same programs, manuals and documents.

mod image;
mod notices;

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{
    arch::Arch,
    cross::cargo_for,
    ebpf::find_program,
    setup,
    shell::{Run, say, target_dir, workspace},
    tools,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const PROGRAMS: [&str; 2] = ["memtraced", "memtracectl"];

/// tar's options that keep the builder's user and umask out of an archive.
const AS_ROOTS: [&str; 5] =
    ["--owner=0", "--group=0", "--numeric-owner", "--mode=u=rwX,go=rX", "--sort=name"];

/// These keep their paths under the folder of documents, so that the links between them work.
const DOCUMENTS: [&str; 8] = [
    "README.md",
    "docs",
    "packaging/memtraced.toml",
    "packaging/memtraced.service",
    "packaging/alerts.yml",
    "packaging/helm",
    "LICENSE-MIT",
    "LICENSE-APACHE",
];

pub fn run(arguments: &[OsString]) -> anyhow::Result<()> {
    let has_debians_tools = find_program("dpkg").is_some();
    let chosen = Arch::chosen(arguments)?.or((!has_debians_tools).then_some(Arch::HOST));
    let arches = chosen.map_or(Arch::ALL.into(), |arch| vec![arch]);
    setup::build_tools()?;
    // This machine's memtracectl writes the manuals.
    for arch in Arch::ALL.into_iter().filter(|arch| *arch == Arch::HOST || arches.contains(arch)) {
        cargo_for(arch, "build")?.run()?;
    }
    pack(&arches)
}

fn empty_folder(path: PathBuf) -> anyhow::Result<PathBuf> {
    if path.exists() {
        fs::remove_dir_all(&path)?;
    }
    fs::create_dir_all(&path)?;
    Ok(path)
}

/// Packs the programs that have been built for these processors into target/dist.
pub fn pack(arches: &[Arch]) -> anyhow::Result<()> {
    let out = empty_folder(target_dir().join("dist"))?;
    let mut prefixes = Vec::new();
    for &arch in arches {
        // cargo-deb can only find generated files beside the programs. memtrace-daemon/Cargo.toml names this folder.
        let prefix = empty_folder(arch.release_folder().join("prefix"))?;
        fill_prefix(arch, &prefix)?;
        make_tarball(arch, &prefix, &out)?;
        prefixes.push((arch, prefix));
    }
    if find_program("dpkg").is_none() {
        say("the .deb, the .rpm and the image are made with Debian's tools, so none is built here");
        return Ok(());
    }
    setup::apt_install(&["rpm", "umoci"])?;
    for (arch, prefix) in &prefixes {
        make_deb(*arch, &out)?;
        make_rpm(*arch, prefix, &out)?;
    }
    image::make(&prefixes, &out)
}

/// Puts the two programs, stripped, into `folder`.
pub fn copy_programs(arch: Arch, folder: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(folder)?;
    PROGRAMS.iter().try_for_each(|name| {
        Command::new(arch.tool("strip"))
            .arg(arch.release_folder().join(name))
            .arg("-o")
            .arg(folder.join(name))
            .run()
    })
}

/// Joins `path` to `root`, and creates the folders on the way to it.
fn with_parents(root: &Path, path: &str) -> anyhow::Result<PathBuf> {
    let path = root.join(path);
    fs::create_dir_all(path.parent().unwrap_or(root))?;
    Ok(path)
}

fn copy_from_workspace(source: &str, destination: &Path) -> anyhow::Result<()> {
    Command::new("cp").arg("-R").arg(workspace().join(source)).arg(destination).run()
}

/// Writes the files that are installed under /usr or /usr/local.
fn fill_prefix(arch: Arch, prefix: &Path) -> anyhow::Result<()> {
    let ctl = || Command::new(Arch::HOST.release_folder().join("memtracectl"));
    copy_programs(arch, &prefix.join("bin"))?;
    for name in PROGRAMS {
        for (shell, path) in [
            ("bash", format!("share/bash-completion/completions/{name}")),
            ("zsh", format!("share/zsh/site-functions/_{name}")),
            ("fish", format!("share/fish/vendor_completions.d/{name}.fish")),
        ] {
            fs::write(with_parents(prefix, &path)?, ctl().args(["completions", shell, name]).read()?)?;
        }
    }
    let manuals = prefix.join("share/man/man1");
    ctl().arg("man").arg(&manuals).run()?;
    Command::new("gzip").arg("-9nr").arg(manuals).run()?;

    let unit = with_parents(prefix, "lib/systemd/system/memtraced.service")?;
    copy_from_workspace("packaging/memtraced.service", &unit)?;
    let documents = prefix.join("share/doc/memtrace");
    fs::write(with_parents(&documents, "THIRD-PARTY")?, notices::collect(arch)?)?;
    DOCUMENTS.iter().try_for_each(|source| copy_from_workspace(source, &with_parents(&documents, source)?))
}

fn make_tarball(arch: Arch, prefix: &Path, out: &Path) -> anyhow::Result<()> {
    let name = format!("memtrace-{VERSION}-{}-linux", arch.name());
    let tarball = out.join(format!("{name}.tar.gz"));
    Command::new("tar")
        .args(AS_ROOTS)
        .arg(format!(r"--transform=s,^\.,{name},"))
        .arg("-czf")
        .arg(&tarball)
        .arg("-C")
        .arg(prefix)
        .arg(".")
        .run()?;
    say(&format!("wrote {}", tarball.display()));
    Ok(())
}

/// The package is described under `[package.metadata.deb]` in memtrace-daemon/Cargo.toml.
fn make_deb(arch: Arch, out: &Path) -> anyhow::Result<()> {
    let deb = out.join(format!("memtrace_{VERSION}_{}.deb", arch.debian_name()));
    Command::new(tools::cargo_deb()?)
        .current_dir(workspace())
        .env("CARGO_TARGET_DIR", arch.target_dir())
        .args(["--package=memtrace-daemon", "--locked", "--no-build", "--no-strip"])
        .args((arch != Arch::HOST).then(|| format!("--target={}", arch.target())))
        // Its own compressor would take minutes, since it is compiled without optimization.
        .args(["--compress-type=gzip", "--compress-system", "--output"])
        .arg(&deb)
        .read()?;
    say(&format!("wrote {}", deb.display()));
    Ok(())
}

fn make_rpm(arch: Arch, prefix: &Path, out: &Path) -> anyhow::Result<()> {
    let scratch = tempfile::tempdir()?;
    let name = format!("memtrace-{VERSION}-1.{}.rpm", arch.name());
    let macros = [
        format!("release_version {VERSION}"),
        format!("staged {}", prefix.display()),
        format!("_topdir {}", scratch.path().display()),
        format!("_dbpath {}", scratch.path().display()),
        format!("_rpmdir {}", out.display()),
        format!("_build_name_fmt {name}"),
        "_buildhost localhost".into(),
        "_binary_payload w9.zstdio".into(),
    ];
    Command::new("rpmbuild")
        .args(macros.map(|it| format!("--define={it}")))
        .args(["-bb", "--target", arch.name()])
        .arg(workspace().join("packaging/memtrace.spec"))
        .read()?;
    say(&format!("wrote {}", out.join(name).display()));
    Ok(())
}

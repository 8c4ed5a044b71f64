//! Building the tarball, the .deb, the .rpm and the image, which hold the same programs, manuals and documents.

mod image;
mod notices;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{
    ebpf::find_program,
    setup,
    shell::{Run, build_release, say, target_dir, workspace},
    tools,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const PROGRAMS: [&str; 2] = ["memtraced", "memtracectl"];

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

pub fn run() -> anyhow::Result<()> {
    setup::build_tools()?;
    build_release()?;
    pack()
}

/// Packs the programs that have been built in target/release into target/dist.
pub fn pack() -> anyhow::Result<()> {
    let programs = target_dir().join("release");
    // cargo-deb can only find generated files under target/release. memtrace-daemon/Cargo.toml names this folder.
    let prefix = programs.join("prefix");
    let out = target_dir().join("dist");
    for folder in [&prefix, &out] {
        if folder.exists() {
            fs::remove_dir_all(folder)?;
        }
        fs::create_dir_all(folder)?;
    }
    fill_prefix(&programs, &prefix)?;
    make_tarball(&prefix, &out)?;
    if find_program("dpkg").is_none() {
        say("the .deb, the .rpm and the image are made with Debian's tools, so none is built here");
        return Ok(());
    }
    // Without its dpkg-shlibdeps, cargo-deb only warns, and leaves out the version of glibc that is needed.
    setup::apt_install(&["dpkg-dev", "rpm", "umoci"])?;
    make_deb(&out)?;
    make_rpm(&prefix, &out)?;
    image::make(&prefix, &out)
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
fn fill_prefix(programs: &Path, prefix: &Path) -> anyhow::Result<()> {
    let ctl = || Command::new(programs.join("memtracectl"));
    for name in PROGRAMS {
        let stripped = with_parents(prefix, &format!("bin/{name}"))?;
        Command::new("strip").arg(programs.join(name)).arg("-o").arg(stripped).run()?;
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
    fs::write(with_parents(&documents, "THIRD-PARTY")?, notices::collect()?)?;
    DOCUMENTS.iter().try_for_each(|source| copy_from_workspace(source, &with_parents(&documents, source)?))
}

fn make_tarball(prefix: &Path, out: &Path) -> anyhow::Result<()> {
    let name = format!("memtrace-{VERSION}-x86_64-linux");
    let tarball = out.join(format!("{name}.tar.gz"));
    Command::new("tar")
        // The builder's user and umask must not reach the archive.
        .args(["--owner=0", "--group=0", "--numeric-owner", "--mode=u=rwX,go=rX", "--sort=name"])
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
fn make_deb(out: &Path) -> anyhow::Result<()> {
    let deb = out.join(format!("memtrace_{VERSION}_amd64.deb"));
    Command::new(tools::cargo_deb()?)
        .current_dir(workspace())
        .args(["--package=memtrace-daemon", "--locked", "--no-build", "--no-strip"])
        // Its own compressor would take minutes, since it is compiled without optimization.
        .args(["--compress-type=gzip", "--compress-system", "--output"])
        .arg(&deb)
        .read()?;
    say(&format!("wrote {}", deb.display()));
    Ok(())
}

fn make_rpm(prefix: &Path, out: &Path) -> anyhow::Result<()> {
    let scratch = tempfile::tempdir()?;
    let name = format!("memtrace-{VERSION}-1.x86_64.rpm");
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
        .arg("-bb")
        .arg(workspace().join("packaging/memtrace.spec"))
        .read()?;
    say(&format!("wrote {}", out.join(name).display()));
    Ok(())
}

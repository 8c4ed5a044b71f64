//! The .deb and the tarball.

mod notices;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Context;

use crate::{
    ebpf::find_program,
    setup,
    shell::{Run, build_release, say, target_dir, workspace},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const PROGRAMS: [&str; 2] = ["memtraced", "memtracectl"];
const DOC: &str = "share/doc/memtrace";

pub fn run() -> anyhow::Result<()> {
    setup::build_tools()?;
    pack(&build_release()?)
}

/// Packs the two programs in the folder `programs` into target/dist.
pub fn pack(programs: &Path) -> anyhow::Result<()> {
    let out = target_dir().join("dist");
    let scratch = tempfile::tempdir()?;
    if out.exists() {
        fs::remove_dir_all(&out)?;
    }
    fs::create_dir_all(&out)?;
    let name = format!("memtrace-{VERSION}-x86_64-linux");
    let prefix = scratch.path().join(&name);
    lay_out(programs, &prefix)?;

    let tarball = out.join(format!("{name}.tar.gz"));
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", "--numeric-owner", "--sort=name", "-czf"]).arg(&tarball);
    tar.arg("-C").arg(scratch.path()).arg(&name).run()?;
    say(&format!("wrote {}", tarball.display()));

    if find_program("dpkg-deb").is_none() {
        say("there is no dpkg-deb to make the .deb with");
        return Ok(());
    }
    let deb = out.join(format!("memtrace_{VERSION}_amd64.deb"));
    make_deb(&prefix, &scratch.path().join("deb"), &deb)?;
    say(&format!("wrote {}", deb.display()));
    Ok(())
}

/// The path, once its folder exists.
fn place(root: &Path, path: &str) -> anyhow::Result<PathBuf> {
    let path = root.join(path);
    fs::create_dir_all(path.parent().unwrap_or(root))?;
    Ok(path)
}

fn copy(source: &str, to: &Path) -> anyhow::Result<()> {
    Command::new("cp").arg("-R").arg(workspace().join(source)).arg(to).run()
}

/// The builder's umask must not reach the packages.
fn open_up(root: &Path) -> anyhow::Result<()> {
    Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(root).run()
}

/// What goes under /usr or /usr/local.
fn lay_out(programs: &Path, prefix: &Path) -> anyhow::Result<()> {
    let ctl = || Command::new(programs.join("memtracectl"));
    for name in PROGRAMS {
        let stripped = place(prefix, &format!("bin/{name}"))?;
        Command::new("strip").arg(programs.join(name)).arg("-o").arg(stripped).run()?;
        for (shell, path) in [
            ("bash", format!("share/bash-completion/completions/{name}")),
            ("zsh", format!("share/zsh/site-functions/_{name}")),
            ("fish", format!("share/fish/vendor_completions.d/{name}.fish")),
        ] {
            fs::write(place(prefix, &path)?, ctl().args(["completions", shell, name]).read()?)?;
        }
    }
    let pages = prefix.join("share/man/man1");
    ctl().arg("man").arg(&pages).run()?;
    Command::new("gzip").arg("-9nr").arg(pages).run()?;

    copy("packaging/memtraced.service", &place(prefix, "lib/systemd/system/memtraced.service")?)?;
    fs::write(place(prefix, &format!("{DOC}/THIRD-PARTY"))?, notices::collect()?)?;
    let licences = ["LICENSE-MIT", "LICENSE-APACHE"];
    let linked = ["packaging/memtraced.toml", "packaging/memtraced.service", "packaging/alerts.yml"];
    for source in ["README.md", "docs"].iter().chain(&linked).chain(&licences) {
        copy(source, &place(&prefix.join(DOC), source)?)?;
    }
    open_up(prefix)
}

/// The oldest glibc that has every symbol that the programs use.
fn glibc(bin: &Path) -> anyhow::Result<String> {
    let listing = Command::new("readelf").arg("-VW").args(PROGRAMS.map(|name| bin.join(name))).read()?;
    let minor = |word: &str| word.strip_prefix("GLIBC_2.")?.split('.').next()?.parse::<u32>().ok();
    let newest = listing.split_whitespace().filter_map(minor).max();
    Ok(format!("2.{}", newest.context("the programs don't use glibc")?))
}

fn make_deb(prefix: &Path, root: &Path, deb: &Path) -> anyhow::Result<()> {
    let usr = place(root, "usr")?;
    fs::rename(prefix, &usr)?;
    // Where Debian 12 looks for these.
    fs::rename(usr.join("lib"), root.join("lib"))?;
    fs::rename(usr.join("share/zsh/site-functions"), usr.join("share/zsh/vendor-completions"))?;
    copy("packaging/memtraced.toml", &place(root, "etc/memtrace/memtraced.toml")?)?;
    let copyright = "memtrace is under LICENSE-MIT or LICENSE-APACHE, at your option.\n\
                     THIRD-PARTY has the licences of the libraries in it.\n";
    fs::write(usr.join(DOC).join("copyright"), copyright)?;

    let usage = Command::new("du").args(["-sk", "--apparent-size"]).arg(root).read()?;
    copy("packaging/debian", &root.join("DEBIAN"))?;
    let control = fs::read_to_string(root.join("DEBIAN/control"))?
        .replace("{version}", VERSION)
        .replace("{size}", usage.split_whitespace().next().unwrap_or("0"))
        .replace("{glibc}", &glibc(&usr.join("bin"))?);
    fs::write(root.join("DEBIAN/control"), control)?;
    open_up(root)?;
    Command::new("dpkg-deb")
        .args(["--root-owner-group", "-Zgzip", "-z6", "--build"])
        .args([root, deb])
        .read()?;
    Ok(())
}

//! Checking that memtracectl compiles for macOS and Windows. Their C compilers and linkers are not here, so nothing is linked.

use std::process::Command;

use anyhow::Context;

use crate::{
    arch::Arch,
    ebpf,
    shell::{cargo, metadata},
};

const TARGETS: [&str; 2] = ["aarch64-apple-darwin", "x86_64-pc-windows-msvc"];

pub fn check() -> anyhow::Result<Command> {
    let mut check =
        cargo(&["check", "--locked", "--package=memtrace-ctl", "--example=memtracectl", "-Zbuild-std=std"]);
    check.env("RUSTC_BOOTSTRAP", "1").env("CARGO_TARGET_DIR", Arch::OTHER.target_dir());
    check.env("__CARGO_TESTS_ONLY_SRC_ROOT", ebpf::rust_src().context("rust-src is missing")?);
    check.args(["--profile=release", "-Zwarnings", "--config=build.warnings='deny'"]);
    let packages = metadata(&[])?.packages;
    for target in TARGETS {
        check.arg(format!("--target={target}"));
        // Settings for a native library take the place of the build script that would compile its C.
        let with_c = packages.iter().filter(|it| ["ring", "zstd-sys"].contains(&it.name.as_str()));
        for library in with_c.filter_map(|it| it.links.as_ref()) {
            check.arg(format!("--config=target.{target}.{library}.rustc-link-lib=[]"));
        }
    }
    Ok(check)
}

//! `cargo xtask gpu-kit`: one folder to carry to a machine that has a GPU, and no network or compiler.

use std::{ffi::OsString, fs};

use anyhow::ensure;

use crate::{
    arch::Arch,
    cross::cargo_for,
    dist, setup,
    shell::{Run, say, target_dir, workspace},
};

/// It has to pass through channels that are meant for source code.
const MAX_BYTES: u64 = 40_000_000;

pub fn run(arguments: &[OsString]) -> anyhow::Result<()> {
    let arch = Arch::chosen(arguments)?.unwrap_or(Arch::HOST);
    setup::build_tools()?;
    cargo_for(arch, "build")?.run()?;
    pack(arch)
}

/// Puts the programs that have been built for `arch`, and the scripts of xtask/gpu-kit, into target/gpu-kit.
pub fn pack(arch: Arch) -> anyhow::Result<()> {
    let kit = target_dir().join("gpu-kit");
    if kit.exists() {
        fs::remove_dir_all(&kit)?;
    }
    fs::create_dir_all(&kit)?;
    dist::copy_programs(arch, &kit)?;
    for entry in fs::read_dir(workspace().join("xtask/gpu-kit"))? {
        let entry = entry?;
        if entry.file_type()?.is_file() {
            fs::copy(entry.path(), kit.join(entry.file_name()))?;
        }
    }
    let size = fs::read_dir(&kit)?.map(|entry| Ok(entry?.metadata()?.len())).sum::<anyhow::Result<u64>>()?;
    ensure!(size < MAX_BYTES, "the kit takes {size} bytes, and may take {MAX_BYTES}");
    say(&format!(
        "wrote {}, {} MB. As root, with a Python that has PyTorch: python3 run.py",
        kit.display(),
        size / 1_000_000
    ));
    Ok(())
}

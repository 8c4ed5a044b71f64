//! `completions` and `man`, made from the definitions of the two command lines.

use std::{fs, path::Path};

use anyhow::Context;
use clap::{Command, CommandFactory};
use clap_complete::Shell;

use crate::{args::Args, destination::print};

fn programs(memtraced: Option<Command>) -> impl Iterator<Item = Command> {
    [Args::command()].into_iter().chain(memtraced)
}

pub fn completions(memtraced: Option<Command>, shell: Shell, only: Option<&str>) -> anyhow::Result<()> {
    // The script goes to a buffer first, since clap_complete panics if it can't write.
    let mut script = Vec::new();
    for mut program in programs(memtraced).filter(|it| only.is_none_or(|name| name == it.get_name())) {
        let name = program.get_name().to_owned();
        clap_complete::generate(shell, &mut program, name, &mut script);
    }
    print(|out| out.write_all(&script))
}

pub fn man_pages(memtraced: Option<Command>, folder: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(folder)
        .and_then(|()| programs(memtraced).try_for_each(|program| clap_mangen::generate_to(program, folder)))
        .with_context(|| format!("can't write man pages to {}", folder.display()))
}

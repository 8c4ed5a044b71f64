//! Following a program's links as the dynamic linker will.

use std::{
    collections::VecDeque,
    env,
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use hashbrown::HashSet;
use object::{
    elf::{DT_NEEDED, DT_RPATH, DT_RUNPATH},
    read::elf::{Dyn, ProgramHeader},
};

use super::Launch;
use crate::{arch, elf, linux::file::open_regular};

pub const SYSTEM_FOLDERS: [&str; 6] = [
    "/usr/local/lib",
    arch::LIBRARY_FOLDERS[0],
    arch::LIBRARY_FOLDERS[1],
    "/usr/lib64",
    "/lib64",
    "/usr/lib",
];

const MAX_LIBRARIES: usize = 512;

/// What a file tells the kernel and the dynamic linker to load.
#[derive(Default)]
struct Links {
    interpreter: Option<PathBuf>,
    /// The older kind of run path. It comes before `LD_LIBRARY_PATH`, and holds for the libraries' own needs too.
    rpath: Vec<PathBuf>,
    runpath: Vec<PathBuf>,
    libraries: Vec<PathBuf>,
}

/// `None` unless it is an ELF file for this machine.
fn links(path: &Path, origin: &Path) -> Option<Links> {
    let origin = origin.to_string_lossy();
    elf::with(&open_regular(path)?, |elf| {
        let sections = elf.elf_section_table();
        let endian = elf.endian();
        let mut links = Links::default();
        let interpreter =
            elf.elf_program_headers().iter().find_map(|it| it.interpreter(endian, elf.data()).ok()?);
        links.interpreter = interpreter.map(|path| OsStr::from_bytes(path).into());
        let Ok(Some((tags, strings))) = sections.dynamic(endian, elf.data()) else { return Some(links) };
        let strings = sections.strings(endian, elf.data(), strings).ok()?;
        for tag in tags.iter().take(1000) {
            let text = || String::from_utf8_lossy(tag.string(endian, strings).unwrap_or_default());
            let folders = || {
                Vec::from_iter(env::split_paths(
                    &text().replace("${ORIGIN}", "$ORIGIN").replace("$ORIGIN", &origin),
                ))
            };
            match tag.d_tag(endian) {
                DT_RPATH => links.rpath.extend(folders()),
                DT_RUNPATH => links.runpath.extend(folders()),
                DT_NEEDED => links.libraries.push(text().into_owned().into()),
                _ => {}
            }
        }
        if !links.runpath.is_empty() {
            links.rpath.clear();
        }
        Some(links)
    })
}

/// The libraries that are loaded with `program`. Its run path is added to `run_paths`.
pub fn libraries(launch: &Launch, program: &Path, run_paths: &mut Vec<PathBuf>) -> Vec<PathBuf> {
    let real = fs::canonicalize(program).unwrap_or_default();
    let Some(mut first) = real.parent().and_then(|origin| links(&real, origin)) else { return Vec::new() };
    run_paths.extend(first.rpath.iter().chain(&first.runpath).cloned());
    let Some(interpreter) = first.interpreter.take() else { return Vec::new() };
    first.libraries.splice(..0, launch.paths("LD_PRELOAD").into_iter().chain([interpreter]));

    let from_variable = launch.paths("LD_LIBRARY_PATH");
    let mut found = Vec::new();
    let mut names = HashSet::new();
    let mut waiting = VecDeque::from([first]);
    while let Some(Links { rpath, runpath, libraries, .. }) = waiting.pop_front() {
        let inherited = if runpath.is_empty() { &rpath[..] } else { &[] };
        let folders = [inherited, &from_variable, &runpath, &SYSTEM_FOLDERS.map(PathBuf::from)].concat();
        for name in libraries {
            if names.len() >= MAX_LIBRARIES || !names.insert(name.clone()) {
                continue;
            }
            let load = |path: PathBuf| Some((links(&path, path.parent()?)?, path));
            if let Some((mut links, path)) = launch.locate(&name, &folders).find_map(load) {
                links.rpath.extend(rpath.iter().cloned());
                waiting.push_back(links);
                found.push(path);
            }
        }
    }
    found
}

//! Guessing which allocators a program will load, so that they can be probed before it does.
//!
//! A library that this misses is still found once it is mapped, a moment late, and leaves a gap.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use object::{
    elf::{DT_RPATH, DT_RUNPATH},
    read::elf::Dyn,
};

use crate::{elf, process::open_regular};

/// The last has a runtime of its own linked in.
const LIBRARIES: [&str; 5] =
    ["libcudart.so.", "libcuda.so.1", "libc10.so", "libc10_cuda.so", "libtorch_nvshmem.so"];

/// The driver's usual homes.
const SYSTEM_FOLDERS: [&str; 2] = ["/usr/lib/x86_64-linux-gnu", "/usr/lib64"];

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn is_named(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

/// The folders that the program tells the dynamic linker to search.
fn run_paths(program: &Path) -> Option<Vec<PathBuf>> {
    let origin = fs::canonicalize(program).ok()?.parent()?.to_str()?.to_owned();
    elf::with(&open_regular(program)?, |elf| {
        let (sections, endian) = (elf.elf_section_table(), elf.endian());
        let (tags, strings) = sections.dynamic(endian, elf.data()).ok()??;
        let strings = sections.strings(endian, elf.data(), strings).ok()?;
        let tag = tags.iter().find(|tag| [DT_RUNPATH, DT_RPATH].contains(&tag.d_tag(endian)))?;
        let list = String::from_utf8_lossy(tag.string(endian, strings).ok()?).replace("$ORIGIN", &origin);
        Some(env::split_paths(&list).collect())
    })
}

/// Where pip and conda put PyTorch and CUDA in the program's environment, or else in the active one.
fn python_folders(program: &Path) -> Vec<PathBuf> {
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let prefixes = program.ancestors().nth(2).map(PathBuf::from).into_iter().chain(active);
    let mut folders = Vec::new();
    for packages in prefixes
        .flat_map(|prefix| entries(&prefix.join("lib")))
        .filter(|it| is_named(it, "python3"))
        .map(|it| it.join("site-packages"))
    {
        folders.push(packages.join("torch/lib"));
        folders.extend(entries(&packages.join("nvidia")).map(|package| package.join("lib")));
    }
    folders
}

/// The program, and the libraries of CUDA and PyTorch that are within its reach.
pub fn files(program: &Path) -> Vec<PathBuf> {
    let mut folders: Vec<_> = env::var_os("LD_LIBRARY_PATH").iter().flat_map(env::split_paths).collect();
    folders.extend(run_paths(program).unwrap_or_default().into_iter().chain(python_folders(program)));
    let first =
        |folders: &[PathBuf], name| folders.iter().flat_map(|it| entries(it)).find(|it| is_named(it, name));
    if LIBRARIES.iter().any(|name| first(&folders, name).is_some()) {
        folders.extend(SYSTEM_FOLDERS.map(PathBuf::from));
    }
    let libraries = LIBRARIES.iter().filter_map(|name| first(&folders, name));
    [program.into()].into_iter().chain(libraries).filter_map(|path| fs::canonicalize(path).ok()).collect()
}

//! The libraries that a command may load as it runs: those of its Python environment and its library paths.

use std::{
    ffi::OsStr,
    fs::{self, DirEntry},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::{Launch, linking::SYSTEM_FOLDERS, survey::Search};

/// These come first, since a job on a GPU is sure to load them.
const OF_CUDA: [&str; 4] = ["libcudart.so.", "libcuda.so.1", "libc10.so", "libc10_cuda.so"];

/// The packages that have those. They are searched first, since time can run out in a large environment.
const CUDA_PACKAGES: [&str; 2] = ["torch", "nvidia"];

/// How far below a folder of packages their libraries are looked for.
const MAX_DEPTH: usize = 5;

/// Large, and with no libraries.
const SKIPPED_FOLDERS: [&str; 4] = ["__pycache__", "include", "tests", "node_modules"];

fn entries(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn is_named(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

fn is_system_folder(folder: &Path) -> bool {
    fs::canonicalize(folder).is_ok_and(|real| SYSTEM_FOLDERS.iter().any(|it| real == Path::new(it)))
}

/// The folders of packages under a prefix, such as a virtual environment.
fn package_folders(prefix: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let versions =
        entries(&prefix.join("lib")).map(|entry| entry.path()).filter(|it| is_named(it, "python3"));
    versions.flat_map(|version| ["site-packages", "dist-packages"].map(|name| version.join(name)))
}

/// The prefixes whose packages a Python can import.
fn prefixes_of(launch: &Launch, python: &Path) -> Vec<PathBuf> {
    let Some(prefix) = python.ancestors().nth(2) else { return Vec::new() };
    if prefix.join("pyvenv.cfg").exists() {
        return vec![prefix.into()];
    }
    let of_user = launch.paths("HOME").into_iter().map(|home| home.join(".local"));
    [prefix.into(), prefix.join("local")].into_iter().chain(of_user).collect()
}

/// Adds the shared libraries in `folder`, and in those up to `depth` below it.
fn collect(folder: &Path, depth: usize, search: &Search, found: &mut Vec<PathBuf>) {
    let mut all = Vec::from_iter(entries(folder).take_while(|_| search.has_time()));
    all.sort_by_cached_key(|entry| CUDA_PACKAGES.iter().all(|name| entry.file_name() != *name));
    for entry in all.into_iter().take_while(|_| search.has_time()) {
        let name = entry.file_name();
        let name = name.to_string_lossy();
        let is_library = name.ends_with(".so") || name.contains(".so.");
        match entry.file_type() {
            Ok(kind) if !kind.is_dir() && is_library => found.push(entry.path()),
            Ok(kind)
                if kind.is_file()
                    || depth == 0
                    || name.starts_with('.')
                    || SKIPPED_FOLDERS.contains(&&*name) => {}
            // Some installers link to each package, but a link further down can lead anywhere.
            Ok(kind) if kind.is_dir() || depth == MAX_DEPTH => {
                collect(&entry.path(), depth - 1, search, found)
            }
            _ => {}
        }
    }
}

/// The paths in the dynamic linker's cache. NVIDIA's driver is often in a folder that only this names.
fn in_linkers_cache() -> Vec<PathBuf> {
    let cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
    let paths = cache.split(|&byte| byte == 0).filter(|text| text.starts_with(b"/"));
    paths.map(|text| OsStr::from_bytes(text).into()).collect()
}

/// Those that hold allocators. `programs` are the ones that the command names, and `run_paths` theirs.
pub fn libraries(
    launch: &Launch,
    programs: &[PathBuf],
    run_paths: &[PathBuf],
    search: &Search,
) -> Vec<PathBuf> {
    let pythons = programs.iter().filter(|program| is_named(program, "python"));
    let mut prefixes: Vec<_> = pythons.flat_map(|python| prefixes_of(launch, python)).collect();
    prefixes.extend(["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().flat_map(|name| launch.paths(name)));

    let packages = launch
        .paths("PYTHONPATH")
        .into_iter()
        .chain(prefixes.iter().flat_map(|it| package_folders(&launch.absolute(it))));
    // conda keeps its packages' libraries together.
    let of_conda = prefixes.iter().filter(|it| it.join("conda-meta").exists()).map(|it| it.join("lib"));
    let flat = launch.paths("LD_LIBRARY_PATH").into_iter().chain(run_paths.iter().cloned()).chain(of_conda);
    let mut visited = Vec::new();
    let mut found = Vec::new();
    for (folder, depth) in packages.map(|it| (it, MAX_DEPTH)).chain(flat.map(|it| (it, 0))) {
        if let Ok(folder) = fs::canonicalize(launch.absolute(&folder))
            && !visited.contains(&folder)
            && !is_system_folder(&folder)
        {
            collect(&folder, depth, search, &mut found);
            visited.push(folder);
        }
    }

    let is_of_cuda = |path: &PathBuf| OF_CUDA.iter().any(|name| is_named(path, name));
    if found.iter().any(is_of_cuda) {
        let of_system =
            SYSTEM_FOLDERS.iter().flat_map(|folder| entries(folder.as_ref())).map(|entry| entry.path());
        let of_system = of_system.chain(in_linkers_cache());
        let is_missing = |path: &PathBuf| found.iter().all(|other| other.file_name() != path.file_name());
        found.extend(Vec::from_iter(of_system.filter(|it| is_of_cuda(it) && is_missing(it))));
    }
    found.sort_by_key(|path| !is_of_cuda(path));
    found.retain(|path| {
        search.has_allocator(path) || (!search.has_time() && is_of_cuda(path) && path.is_file())
    });
    found
}

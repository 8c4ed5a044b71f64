//! Guessing which allocators a program will load, so that they can be probed before it does.
//!
//! A library that this misses is still found once it is mapped, a moment late, and leaves a gap.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
};

use object::{
    elf::{DT_NEEDED, DT_RPATH, DT_RUNPATH},
    read::elf::{Dyn, ProgramHeader},
};

use crate::{
    elf,
    process::{open_regular, running},
};

/// How many of a command's words may name the real program, as after `env` or `nice`.
const MAX_WORDS: usize = 8;

const HEAP_LIBRARIES: [&str; 3] = ["libjemalloc", "libtcmalloc", "libmimalloc"];

/// The last has a runtime of its own linked in.
const LIBRARIES: [&str; 5] =
    ["libcudart.so.", "libcuda.so.1", "libc10.so", "libc10_cuda.so", "libtorch_nvshmem.so"];

const SYSTEM_FOLDERS: [&str; 4] = ["/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/local/lib", "/usr/lib"];

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn is_named(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

/// What a program tells the kernel and the dynamic linker to load.
#[derive(Default)]
struct Links {
    interpreter: Option<PathBuf>,
    folders: Vec<PathBuf>,
    libraries: Vec<PathBuf>,
}

fn links(program: &Path) -> Option<Links> {
    let origin = program.parent()?.to_str()?;
    elf::with(&open_regular(program)?, |elf| {
        let (sections, endian, mut links) = (elf.elf_section_table(), elf.endian(), Links::default());
        let interpreter =
            elf.elf_program_headers().iter().find_map(|it| it.interpreter(endian, elf.data()).ok()?);
        links.interpreter = interpreter.map(|path| OsStr::from_bytes(path).into());
        let (tags, strings) = sections.dynamic(endian, elf.data()).ok()??;
        let strings = sections.strings(endian, elf.data(), strings).ok()?;
        for tag in tags.iter().take(1000) {
            let text = || String::from_utf8_lossy(tag.string(endian, strings).unwrap_or_default());
            if [DT_RUNPATH, DT_RPATH].contains(&tag.d_tag(endian)) {
                links.folders.extend(env::split_paths(
                    &text().replace("${ORIGIN}", "$ORIGIN").replace("$ORIGIN", origin),
                ));
            } else if tag.d_tag(endian) == DT_NEEDED {
                links.libraries.push(text().into_owned().into());
            }
        }
        Some(links)
    })
}

/// A process that is about to exec these words.
struct Launch<'a> {
    pid: u32,
    words: &'a [OsString],
}

impl Launch<'_> {
    /// The paths in a variable, as the command sets it or else as the process has it.
    fn paths(&self, name: &str) -> Vec<PathBuf> {
        let set = self
            .words
            .iter()
            .find_map(|word| word.as_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        let mut value = set.map(Vec::from).or_else(|| running::variable(self.pid, name)).unwrap_or_default();
        value.iter_mut().filter(|byte| **byte == b' ' && name == "LD_PRELOAD").for_each(|byte| *byte = b':');
        env::split_paths(&OsString::from_vec(value)).filter(|path| path != Path::new("")).collect()
    }

    fn absolute(&self, path: &Path) -> PathBuf {
        fs::read_link(format!("/proc/{}/cwd", self.pid)).unwrap_or_default().join(path)
    }

    /// The file that a name stands for: a path, or else in one of `folders`.
    fn locate(&self, name: &Path, folders: &[PathBuf]) -> Option<PathBuf> {
        let is_file = |path: &PathBuf| fs::metadata(path).is_ok_and(|it| it.is_file() && it.len() > 0);
        match name.as_os_str().as_bytes().contains(&b'/') {
            true => Some(self.absolute(name)).filter(is_file),
            false => folders.iter().map(|folder| self.absolute(folder).join(name)).find(is_file),
        }
    }

    fn libraries(&self, program: &Path) -> Vec<PathBuf> {
        let links = fs::canonicalize(program).ok().and_then(|real| links(&real)).unwrap_or_default();
        let active = [self.paths("VIRTUAL_ENV"), self.paths("CONDA_PREFIX")].concat();
        let own = [self.paths("LD_LIBRARY_PATH"), links.folders, python_folders(program, active)].concat();
        let all = [&own[..], &SYSTEM_FOLDERS.map(PathBuf::from)].concat();
        let first = |folders: &[PathBuf], name| {
            folders.iter().flat_map(|it| entries(&self.absolute(it))).find(|it| is_named(it, name))
        };
        let uses_cuda = LIBRARIES.iter().any(|name| first(&own, name).is_some());
        let of_cuda = LIBRARIES.iter().filter(|_| uses_cuda).filter_map(|name| first(&all, name));
        let linked =
            links.libraries.into_iter().filter(|it| HEAP_LIBRARIES.iter().any(|name| is_named(it, name)));
        let named = self.paths("LD_PRELOAD").into_iter().chain(linked).chain(links.interpreter);
        named.filter_map(|name| self.locate(&name, &all)).chain(of_cuda).collect()
    }
}

/// Where pip and conda put PyTorch and CUDA in the program's environment, or else in an `active` one.
fn python_folders(program: &Path, active: Vec<PathBuf>) -> Vec<PathBuf> {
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

/// The programs that `words` name, and the allocators' libraries that they will load, if the process `pid` runs them.
pub fn files(pid: u32, words: &[OsString]) -> Vec<PathBuf> {
    let launch = Launch { pid, words };
    let (path, mut files) = (launch.paths("PATH"), Vec::new());
    for program in words.iter().take(MAX_WORDS).filter_map(|word| launch.locate(word.as_ref(), &path)) {
        let is_program = |file| elf::with(&file, |elf| Some(elf::is_program(elf)));
        // The first may be a script in a virtual environment.
        if files.is_empty() || open_regular(&program).and_then(is_program) == Some(true) {
            for file in [program.clone()].into_iter().chain(launch.libraries(&program)) {
                files.extend(fs::canonicalize(file).ok().filter(|file| !files.contains(file)));
            }
        }
    }
    files
}

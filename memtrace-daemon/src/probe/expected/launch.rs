//! Finding files as a process that is about to exec will find them.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::FileExt,
    },
    path::{Path, PathBuf},
};

use crate::linux::{file::open_regular, process};

/// A process that is about to exec these words.
pub struct Launch<'a> {
    pub pid: u32,
    pub words: &'a [OsString],
}

impl Launch<'_> {
    /// The paths in a variable, as the command sets it or else as the process has it.
    pub fn paths(&self, name: &str) -> Vec<PathBuf> {
        let set = self
            .words
            .iter()
            .find_map(|word| word.as_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        let mut value = set.map(Vec::from).or_else(|| process::variable(self.pid, name)).unwrap_or_default();
        value.iter_mut().filter(|byte| **byte == b' ' && name == "LD_PRELOAD").for_each(|byte| *byte = b':');
        env::split_paths(&OsString::from_vec(value)).filter(|path| path != Path::new("")).collect()
    }

    pub fn absolute(&self, path: &Path) -> PathBuf {
        match path.is_absolute() {
            true => path.into(),
            false => fs::read_link(format!("/proc/{}/cwd", self.pid)).unwrap_or_default().join(path),
        }
    }

    /// The files that a name can stand for, best first: a path, or else in each of `folders`.
    pub fn locate(&self, name: &Path, folders: &[PathBuf]) -> impl Iterator<Item = PathBuf> + use<> {
        let places = match name.as_os_str().as_bytes().contains(&b'/') {
            true => vec![self.absolute(name)],
            false => folders.iter().map(|folder| self.absolute(folder).join(name)).collect(),
        };
        places.into_iter().filter(|path| fs::metadata(path).is_ok_and(|it| it.is_file() && it.len() > 0))
    }

    /// The program that the first line of a script names.
    pub fn interpreter_of(&self, script: &Path) -> Option<PathBuf> {
        let mut start = [0; 256];
        let len = open_regular(script)?.read_at(&mut start, 0).ok()?;
        let line = start[..len].strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
        let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        let program = words
            .find(|word| !word.ends_with(b"/env") && !word.starts_with(b"-") && !word.contains(&b'='))?;
        self.locate(OsStr::from_bytes(program).as_ref(), &self.paths("PATH")).next()
    }
}

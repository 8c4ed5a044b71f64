//! The folder of the files that have been fetched. Each is `BUILD_ID/debuginfo`, as in the cache of elfutils.

use std::{
    cmp::Reverse,
    fs::{self, DirBuilder, File},
    io,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use tempfile::NamedTempFile;

use crate::build_id::BuildId;

/// Begins the name of a download that is under way.
const PARTIAL: &str = ".memtrace-partial-";

/// One that has not grown for this long was left by a program that has ended.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

pub struct Cache {
    pub folder: PathBuf,
    /// Beyond this, the files that were used longest ago are deleted.
    pub max_size: u64,
}

impl Cache {
    pub fn path_of(&self, id: &BuildId) -> PathBuf {
        self.folder.join(format!("{id}/debuginfo"))
    }

    /// Opens a file, and marks it as used.
    pub fn open(&self, id: &BuildId) -> Option<File> {
        // Windows sets the time only of a file that is open for writing.
        let file = File::options().read(true).write(cfg!(windows)).open(self.path_of(id)).ok()?;
        let _ = file.set_modified(SystemTime::now());
        Some(file)
    }

    /// A file to download into. It is deleted unless it is given to [`Self::keep`].
    pub fn begin(&self) -> io::Result<NamedTempFile> {
        // Other things live in the folders above it, so only its own is private.
        self.folder.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut folder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut folder, 0o700);
        folder.recursive(true).create(&self.folder)?;
        tempfile::Builder::new().prefix(PARTIAL).tempfile_in(&self.folder)
    }

    pub fn keep(&self, id: &BuildId, file: NamedTempFile) -> io::Result<File> {
        self.make_room(file.as_file().metadata()?.len());
        fs::create_dir_all(self.folder.join(id.to_string()))?;
        Ok(file.persist(self.path_of(id))?)
    }

    fn make_room(&self, needed: u64) {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
            if let Some(path) = BuildId::parse(&name).map(|id| self.path_of(&id)) {
                files
                    .extend(fs::metadata(&path).ok().map(|it| (Reverse(it.modified().ok()), it.len(), path)));
            } else if name.starts_with(PARTIAL) && age() > Some(ABANDONED_AFTER) {
                let _ = fs::remove_file(entry.path());
            }
        }
        files.sort();
        let mut size = needed;
        for (_, len, path) in files {
            size = size.saturating_add(len);
            if size > self.max_size && fs::remove_file(&path).is_ok() {
                let _ = path.parent().map(fs::remove_dir);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn the_files_that_were_used_longest_ago_make_room_and_strangers_stay() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { folder: folder.path().into(), max_size: 25 };
        let ids = [1, 2, 3].map(|byte| BuildId::new(&[byte; 2]).unwrap());
        let add = |id| {
            let mut file = cache.begin().unwrap();
            file.write_all(&[0; 10]).unwrap();
            cache.keep(id, file).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        };
        fs::write(folder.path().join("notes"), [0; 100]).unwrap();
        ids[..2].iter().for_each(add);
        cache.open(&ids[0]);
        add(&ids[2]);
        assert_eq!(ids.map(|id| cache.path_of(&id).exists()), [true, false, true]);
        assert!(folder.path().join("notes").exists());
    }
}

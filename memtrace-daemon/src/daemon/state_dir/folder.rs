//! A folder whose files appear whole or not at all.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, BufWriter, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::{SystemTime, UNIX_EPOCH},
};

/// A file is written under a name with this prefix and then renamed, so that none is ever seen half written.
const TEMPORARY_PREFIX: &str = ".memtrace-draft-";

/// What a file takes on the disk at least.
pub const BLOCK_BYTES: u64 = 4096;

/// What a name starts with, such as `20261226T030000.000Z`, as a regular expression.
pub const STAMP: &str = r"\d{8}T\d{6}\.\d{3}Z";

pub fn stamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string().replace(['-', ':'], "")
}

/// The time of a name that starts with a [`STAMP`], in nanoseconds since 1970.
pub fn time_of(name: &str) -> Option<u64> {
    let part = |from, to| name.get(from..to).unwrap_or_default();
    let time = format!("{}-{}-{}:{}:{}", part(0, 4), part(4, 6), part(6, 11), part(11, 13), part(13, 20));
    Some(unix_ns(humantime::parse_rfc3339(&time).ok()?))
}

pub fn unix_ns(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

pub fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

#[derive(Clone)]
pub struct Folder(pub PathBuf);

impl Folder {
    /// Makes it, for root alone, unless it exists.
    pub fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0).map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => io::ErrorKind::NotADirectory.into(),
            _ => error,
        })
    }

    pub fn path(&self, name: &str, extension: &str) -> PathBuf {
        self.0.join(format!("{name}.{extension}"))
    }

    /// The name and size of each file with this extension, in order. A folder that doesn't exist has none.
    pub fn files(&self, extension: &str) -> io::Result<Vec<(String, u64)>> {
        let describe = |entry: fs::DirEntry| {
            let size = entry.metadata().ok().filter(fs::Metadata::is_file)?.len();
            Some((entry.file_name().to_str()?.strip_suffix(extension)?.strip_suffix('.')?.to_owned(), size))
        };
        let mut found = Vec::from_iter(entries(&self.0)?.filter_map(describe));
        found.sort();
        Ok(found)
    }

    pub fn draft(&self) -> io::Result<tempfile::NamedTempFile> {
        tempfile::Builder::new().prefix(TEMPORARY_PREFIX).tempfile_in(&self.0)
    }

    /// Removes the partial files of a daemon that was killed while saving.
    pub fn remove_drafts(&self) -> io::Result<()> {
        let is_draft =
            |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with(TEMPORARY_PREFIX);
        entries(&self.0)?.filter(is_draft).try_for_each(|entry| fs::remove_file(entry.path()))
    }

    /// Writes one file atomically.
    pub fn write(
        &self,
        name: &str,
        extension: &str,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut out = BufWriter::new(self.draft()?);
        fill(&mut out)?;
        let file = out.into_inner()?;
        file.as_file().sync_all()?;
        file.persist(self.path(name, extension))?;
        File::open(&self.0)?.sync_all()
    }
}

fn entries(folder: &Path) -> io::Result<impl Iterator<Item = fs::DirEntry>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        entries => Some(entries?),
    };
    Ok(entries.into_iter().flatten().flatten())
}

//! Stored events. A log is a series of files such as `history/20261226T030000.000Z.notable`, each with `Event` messages that
//! are preceded by their length. Files are only appended to, and the oldest is removed as a whole.

use std::{
    fs::{self, File},
    io::{self, Write},
    time::SystemTime,
};

use memtrace_proto::Event;
use prost::Message;

use super::folder::{BLOCK_BYTES, Folder, stamp, time_of};

/// How many files a full log has, so that little is lost when the oldest goes.
const FILES: u64 = 8;
/// The extension of an empty file, named after a log, that says that the log has lost its oldest events.
const PRUNED: &str = "pruned";
/// A stored event has this much of its command line.
const MAX_COMMAND_BYTES: usize = 1024;

pub struct EventLog {
    folder: Folder,
    extension: &'static str,
    max_bytes: u64,
    /// The file that is being written, and its size.
    open: Option<(File, u64)>,
}

impl EventLog {
    /// Cuts off an event that a killed daemon had written in part.
    pub fn open(folder: Folder, extension: &'static str, max_bytes: u64) -> io::Result<Self> {
        if let Some((name, _)) = files(&folder, extension)?.last() {
            let path = folder.path(name, extension);
            let whole = records(&fs::read(&path)?).map(|(_, record)| record.len() as u64).sum();
            File::options().write(true).open(path)?.set_len(whole)?;
        }
        Ok(Self { folder, extension, max_bytes, open: None })
    }

    pub fn append(&mut self, mut event: Event) -> io::Result<()> {
        if let Some(process) = &mut event.process {
            let mut room = MAX_COMMAND_BYTES;
            process.command.retain_mut(|word| {
                let has_room = room > 0;
                word.truncate(word.floor_char_boundary(room));
                room = room.saturating_sub(word.len() + 1);
                has_room
            });
        }
        let record = event.encode_length_delimited_to_vec();
        let length = record.len() as u64;
        let (mut file, size) =
            match self.open.take().filter(|(_, size)| size + length <= self.max_bytes / FILES) {
                Some(open) => open,
                None => self.next_file()?,
            };
        if let Err(error) = file.write_all(&record) {
            file.set_len(size)?;
            self.open = Some((file, size));
            return Err(error);
        }
        self.open = Some((file, size + length));
        Ok(())
    }

    /// Makes room for a full file, and opens it.
    fn next_file(&self) -> io::Result<(File, u64)> {
        self.folder.create()?;
        let mut taken = self.max_bytes / FILES;
        for (name, size) in files(&self.folder, self.extension)?.into_iter().rev() {
            taken += size.max(BLOCK_BYTES);
            if taken > self.max_bytes {
                let _ = File::create(self.folder.path(self.extension, PRUNED));
                fs::remove_file(self.folder.path(&name, self.extension))?;
            }
        }
        let path = self.folder.path(&stamp(SystemTime::now()), self.extension);
        let file = File::options().create(true).append(true).open(path)?;
        let size = file.metadata()?.len();
        Ok((file, size))
    }
}

/// Since when a log has had every event, if it has lost its oldest.
pub fn whole_since(folder: &Folder, extension: &str) -> Option<u64> {
    folder.path(extension, PRUNED).exists().then(|| time_of(&files(folder, extension).ok()?.first()?.0))?
}

/// The name and size of each of a log's files, oldest first.
pub fn files(folder: &Folder, extension: &str) -> io::Result<Vec<(String, u64)>> {
    let mut files = folder.files(extension)?;
    files.retain(|(name, _)| name.ends_with('Z') && time_of(name).is_some());
    Ok(files)
}

/// Each event with its bytes, up to the first that is damaged. A power cut can leave zeros, which decode as an empty one.
fn records(mut bytes: &[u8]) -> impl Iterator<Item = (Event, &[u8])> {
    std::iter::from_fn(move || {
        let before = bytes;
        let event = Event::decode_length_delimited(&mut bytes).ok().filter(|it| it.time_unix_ns != 0)?;
        Some((event, &before[..before.len() - bytes.len()]))
    })
}

/// Calls `visit` with each of a log's events.
pub fn read(folder: &Folder, extension: &str, mut visit: impl FnMut(Event)) -> io::Result<()> {
    for (name, _) in files(folder, extension)? {
        match fs::read(folder.path(&name, extension)) {
            // The writer has removed it meanwhile.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            bytes => records(&bytes?).for_each(|(event, _)| visit(event)),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::{thread, time::Duration};

    use memtrace_proto::Process;

    use super::*;

    fn event(time_unix_ns: u64) -> Event {
        let process = Process { command: vec!["é".repeat(2000), "more".into()], ..Process::default() };
        Event { time_unix_ns, process: Some(process), ..Event::default() }
    }

    fn times(folder: &Folder) -> Vec<u64> {
        let mut times = Vec::new();
        read(folder, "log", |event| times.push(event.time_unix_ns)).unwrap();
        times
    }

    #[test]
    fn keeps_the_newest_events_within_its_size() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = Folder(scratch.path().into());
        let mut log = EventLog::open(folder.clone(), "log", 64 << 10).unwrap();
        for time in 1..=150 {
            log.append(event(time)).unwrap();
            // Files are named by the millisecond.
            thread::sleep(Duration::from_micros(300));
        }
        let times = times(&folder);
        assert!(times.len() > 40 && times.iter().copied().eq(times[0]..=150), "{times:?}");
        assert!(files(&folder, "log").unwrap().iter().map(|it| it.1).sum::<u64>() <= 64 << 10);
    }

    #[test]
    fn a_file_that_was_cut_at_any_byte_keeps_its_whole_events_and_takes_more() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = Folder(scratch.path().into());
        let record = |time_unix_ns| Event { time_unix_ns, detail: "grew".into(), ..Event::default() };
        let bytes = [1, 2].map(|time| record(time).encode_length_delimited_to_vec()).concat();
        let path = folder.path("19700101T000001.000Z", "log");
        for length in bytes.len() / 2..bytes.len() {
            fs::write(&path, &bytes[..length]).unwrap();
            EventLog::open(folder.clone(), "log", 1 << 20).unwrap();
            assert_eq!(fs::read(&path).unwrap(), bytes[..bytes.len() / 2]);
        }
        EventLog::open(folder.clone(), "log", 1 << 20).unwrap().append(record(3)).unwrap();
        assert_eq!(times(&folder), [1, 3]);
    }
}

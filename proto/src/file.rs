//! Reading and writing a snapshot file.
//!
//! A file has a magic word, a version, and the snapshot in pieces, each with its length and a running checksum.
//! docs/snapshots.md gives the layout. Files of every earlier version must stay readable.

use std::{
    fs::File,
    io::{self, BufReader, Read, Write},
    path::{Path, PathBuf},
};

use prost::Message;

use crate::Snapshot;

const MAGIC: &[u8; 8] = b"MEMTRACE";
const VERSION: u32 = 1;

/// Pieces are about 1 MiB. A length beyond this is damage, and is not worth allocating for.
const MAX_PIECE_BYTES: u32 = 64 << 20;

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("{}", match .0.kind() {
        io::ErrorKind::NotFound => "there is no such file".into(),
        io::ErrorKind::IsADirectory => "it is a folder".into(),
        _ => .0.to_string(),
    })]
    Io(io::Error),
    #[error(
        "it is not a snapshot file. Make one with `memtraced --output` or `memtracectl snapshot -o FILE.memtrace`"
    )]
    NotASnapshot,
    #[error("it has format version {0}, and this memtracectl reads up to {VERSION}. Upgrade memtrace")]
    Newer(u32),
    #[error("it is damaged: {0}. Copy it again, or take a new snapshot")]
    Damaged(&'static str),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof {
            Self::Damaged("it is cut short")
        } else {
            Self::Io(error)
        }
    }
}

/// A file can't be read as a snapshot. The message names the file, and says what to do.
#[derive(Debug, thiserror::Error)]
#[error("can't read {}: {fault}", .path.display())]
pub struct ReadError {
    path: PathBuf,
    fault: Fault,
}

/// Writes the snapshot in the current version of the format.
pub fn write(snapshot: Snapshot, out: &mut dyn Write) -> io::Result<()> {
    out.write_all(MAGIC)?;
    out.write_all(&VERSION.to_le_bytes())?;
    let mut checksum = crc32fast::Hasher::new();
    // An empty piece marks the end.
    for piece in snapshot.into_pieces().map(|piece| piece.encode_to_vec()).chain([Vec::new()]) {
        checksum.update(&piece);
        out.write_all(&(piece.len() as u32).to_le_bytes())?;
        out.write_all(&checksum.clone().finalize().to_le_bytes())?;
        out.write_all(&piece)?;
    }
    Ok(())
}

/// Reads a file of any version so far. The snapshot has passed [`Snapshot::validate`].
pub fn read(path: &Path) -> Result<Snapshot, ReadError> {
    let read = File::open(path).map_err(Fault::Io).and_then(|file| read_from(&mut BufReader::new(file)));
    read.map_err(|fault| ReadError { path: path.into(), fault })
}

fn read_u32(input: &mut dyn Read) -> io::Result<u32> {
    let mut bytes = [0; 4];
    input.read_exact(&mut bytes)?;
    Ok(u32::from_le_bytes(bytes))
}

fn read_from(input: &mut dyn Read) -> Result<Snapshot, Fault> {
    let mut magic = Vec::new();
    input.take(MAGIC.len() as u64).read_to_end(&mut magic)?;
    if magic != MAGIC {
        return Err(Fault::NotASnapshot);
    }
    match read_u32(input)? {
        VERSION => {}
        0 => return Err(Fault::Damaged("its version is 0")),
        newer => return Err(Fault::Newer(newer)),
    }
    let mut snapshot = Snapshot::default();
    let mut checksum = crc32fast::Hasher::new();
    loop {
        let len = read_u32(input)?;
        let expected = read_u32(input)?;
        if len > MAX_PIECE_BYTES {
            return Err(Fault::Damaged("a piece is impossibly long"));
        }
        let mut piece = vec![0; len as usize];
        input.read_exact(&mut piece)?;
        checksum.update(&piece);
        if checksum.clone().finalize() != expected {
            return Err(Fault::Damaged("its checksum doesn't match"));
        }
        if len == 0 {
            break;
        }
        snapshot.merge(&*piece).map_err(|_| Fault::Damaged("a piece can't be decoded"))?;
    }
    if input.read(&mut [0])? != 0 {
        return Err(Fault::Damaged("something follows its end"));
    }
    snapshot.validate().map_err(Fault::Damaged)?;
    Ok(snapshot)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sample::sample;

    fn bytes(snapshot: Snapshot) -> Vec<u8> {
        let mut bytes = Vec::new();
        write(snapshot, &mut bytes).unwrap();
        bytes
    }

    #[test]
    fn reads_what_it_wrote() {
        assert_eq!(read_from(&mut &*bytes(sample())).unwrap(), sample());
    }

    #[test]
    fn a_file_of_version_1_still_opens() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/formats/v1.memtrace");
        let snapshot = read(&path).unwrap();
        let is_the_leak = |frame: &&crate::Frame| frame.function.as_deref() == Some("open_session");
        assert_eq!(snapshot.processes.len(), 4);
        assert!(snapshot.frames.iter().filter(is_the_leak).any(|frame| frame.line == Some(18)));
    }

    #[test]
    fn every_cut_and_every_changed_byte_is_noticed() {
        let whole = bytes(sample());
        for at in 0..whole.len() {
            assert!(read_from(&mut &whole[..at]).is_err(), "cut at {at}");
            let mut changed = whole.clone();
            changed[at] ^= 0x40;
            assert!(read_from(&mut &*changed).is_err(), "changed at {at}");
        }
        assert!(matches!(read_from(&mut &*whole.repeat(2)), Err(Fault::Damaged(_))));
    }

    #[test]
    fn an_index_that_leads_nowhere_is_damage() {
        let faults: [fn(&mut Snapshot); 4] = [
            |it| it.usages[0].process = 9,
            |it| it.usages[0].domain = 1,
            |it| it.stacks.clear(),
            |it| it.frames.clear(),
        ];
        for fault in faults {
            let mut snapshot = sample();
            fault(&mut snapshot);
            assert!(matches!(read_from(&mut &*bytes(snapshot)), Err(Fault::Damaged(_))));
        }
    }

    #[test]
    fn a_later_version_is_named() {
        assert!(matches!(read_from(&mut &b"MEMTRACE\x09\0\0\0"[..]), Err(Fault::Newer(9))));
    }
}

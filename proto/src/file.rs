//! Reading and writing a snapshot file.
//!
//! A file has a magic word, a version, and the snapshot in pieces, each with its length and a running checksum.
//! In version 1 a piece is a [`Snapshot`]. In version 2 it is compressed, and has the stacks as a tree.
//! docs/snapshots.md gives the layout. Files of every earlier version must stay readable.

use std::{
    fs::File,
    io::{self, BufReader, Read, Write},
    path::{Path, PathBuf},
};

use prost::Message;

use crate::{
    Packed, Snapshot,
    packed::Compressed,
    validate::{Bounds, check_header},
};

const MAGIC: &[u8; 8] = b"MEMTRACE";

/// The version of the format that is written, and the newest that is read.
pub const VERSION: u32 = 2;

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
    write_packed(&snapshot.into(), out)
}

/// The same for one that is packed already.
pub fn write_packed(snapshot: &Packed, out: &mut dyn Write) -> io::Result<()> {
    out.write_all(MAGIC)?;
    out.write_all(&VERSION.to_le_bytes())?;
    let mut checksum = crc32fast::Hasher::new();
    // An empty piece marks the end.
    for piece in snapshot.file_pieces().chain([Vec::new().into()]) {
        checksum.update(&piece);
        out.write_all(&(piece.len() as u32).to_le_bytes())?;
        out.write_all(&checksum.clone().finalize().to_le_bytes())?;
        out.write_all(&piece)?;
    }
    Ok(())
}

/// Reads a file of any version so far. The snapshot has passed [`Snapshot::validate`].
pub fn read(path: &Path) -> Result<Snapshot, ReadError> {
    open(path, read_from)
}

/// The same, but it stays packed.
pub fn read_packed(path: &Path) -> Result<Packed, ReadError> {
    open(path, read_packed_from)
}

/// As [`read`], from the bytes that a daemon has sent in [`Snapshot::file`].
pub fn decode(mut bytes: &[u8]) -> Result<Snapshot, ReadError> {
    read_from(&mut bytes).map_err(in_reply)
}

/// The same, but it stays packed.
pub fn decode_packed(mut bytes: &[u8]) -> Result<Packed, ReadError> {
    read_packed_from(&mut bytes).map_err(in_reply)
}

fn in_reply(fault: Fault) -> ReadError {
    ReadError { path: "the daemon's snapshot".into(), fault }
}

fn open<T>(path: &Path, read: fn(&mut dyn Read) -> Result<T, Fault>) -> Result<T, ReadError> {
    let read = File::open(path).map_err(Fault::Io).and_then(|file| read(&mut BufReader::new(file)));
    read.map_err(|fault| ReadError { path: path.into(), fault })
}

fn read_u32(input: &mut dyn Read) -> io::Result<u32> {
    let mut bytes = [0; 4];
    input.read_exact(&mut bytes)?;
    Ok(u32::from_le_bytes(bytes))
}

fn read_from(input: &mut dyn Read) -> Result<Snapshot, Fault> {
    let version = read_version(input)?;
    read_snapshot(version, input)
}

fn read_snapshot(version: u32, input: &mut dyn Read) -> Result<Snapshot, Fault> {
    let mut snapshot = Snapshot::default();
    read_pieces(input, |piece| match version {
        1 => snapshot.merge(&*piece).map_err(|_| "a piece can't be decoded"),
        _ => Compressed::read(piece)?.1.append_to(&mut snapshot),
    })?;
    snapshot.validate().map_err(Fault::Damaged)?;
    Ok(snapshot)
}

fn read_packed_from(input: &mut dyn Read) -> Result<Packed, Fault> {
    if let older @ ..VERSION = read_version(input)? {
        return read_snapshot(older, input).map(Packed::from);
    }
    let mut packed = Packed::default();
    let mut bounds = Bounds::default();
    read_pieces(input, |piece| packed.add_piece(piece, &mut bounds))?;
    check_header(packed.info.as_ref()).map_err(Fault::Damaged)?;
    Ok(packed)
}

fn read_version(input: &mut dyn Read) -> Result<u32, Fault> {
    let mut magic = Vec::new();
    input.take(MAGIC.len() as u64).read_to_end(&mut magic)?;
    if magic != MAGIC {
        return Err(Fault::NotASnapshot);
    }
    match read_u32(input)? {
        0 => Err(Fault::Damaged("its version is 0")),
        known @ ..=VERSION => Ok(known),
        newer => Err(Fault::Newer(newer)),
    }
}

/// Passes on each piece whose checksum is right, up to the end of the file.
fn read_pieces(
    input: &mut dyn Read,
    mut take: impl FnMut(Vec<u8>) -> Result<(), &'static str>,
) -> Result<(), Fault> {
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
        take(piece).map_err(Fault::Damaged)?;
    }
    if input.read(&mut [0])? != 0 {
        return Err(Fault::Damaged("something follows its end"));
    }
    Ok(())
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

    fn kept(version: u32) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../tests/formats/v{version}.memtrace"))
    }

    fn is_damaged(bytes: &[u8]) -> bool {
        matches!(
            (read_from(&mut &*bytes), read_packed_from(&mut &*bytes)),
            (Err(Fault::Damaged(_)), Err(Fault::Damaged(_)))
        )
    }

    #[test]
    fn a_file_of_version_1_still_opens() {
        let snapshot = read(&kept(1)).unwrap();
        let is_the_leak = |frame: &&crate::Frame| frame.function.as_deref() == Some("open_session");
        assert_eq!(snapshot.processes.len(), 4);
        assert!(snapshot.frames.iter().filter(is_the_leak).any(|frame| frame.line == Some(18)));
        assert_eq!(read_packed(&kept(1)).unwrap().unpack(), snapshot);
    }

    #[test]
    fn a_file_of_version_2_still_opens_and_holds_what_that_of_version_1_does() {
        assert_eq!(std::fs::read(kept(2)).unwrap()[..12], *b"MEMTRACE\x02\0\0\0");
        assert_eq!(read(&kept(2)).unwrap(), read(&kept(1)).unwrap());
        assert_eq!(read_packed(&kept(2)).unwrap().unpack(), read(&kept(1)).unwrap());
    }

    #[test]
    fn every_cut_and_every_changed_bit_is_noticed() {
        let whole = bytes(sample());
        let is_refused = |bytes: &[u8]| decode(bytes).is_err() && decode_packed(bytes).is_err();
        for at in 0..whole.len() {
            assert!(is_refused(&whole[..at]), "cut at {at}");
            for bit in 0..8 {
                let mut changed = whole.clone();
                changed[at] ^= 1 << bit;
                assert!(is_refused(&changed), "changed at {at}");
            }
        }
        assert!(is_damaged(&whole.repeat(2)));
    }

    #[test]
    fn neither_version_passes_for_the_other() {
        for (version, other) in [(1, 2), (2, 1)] {
            let mut changed = std::fs::read(kept(version)).unwrap();
            changed[MAGIC.len()] = other;
            assert!(is_damaged(&changed));
        }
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
            assert!(is_damaged(&bytes(snapshot)));
        }
    }

    #[test]
    fn a_later_version_is_named() {
        assert!(matches!(read_from(&mut &b"MEMTRACE\x09\0\0\0"[..]), Err(Fault::Newer(9))));
    }
}

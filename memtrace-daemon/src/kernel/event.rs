//! A record's bytes as a Rust value.

use bytemuck::Pod;
use memtrace_common::record::{
    Block, CodePiece, Exec, Exit, Fork, Header, Mapping, Paging, PythonFrame, Release, Report, StackPage,
    Walk, kind,
};

pub struct Record<'a> {
    pub header: &'a Header,
    pub event: Event<'a>,
}

/// See [`kind`] for what each means.
pub enum Event<'a> {
    Allocate(&'a Block),
    Fail(&'a Block),
    Free(u64),
    Resize(u64),
    ResizeFreed,
    Stack(&'a Walk, &'a [u64]),
    StackCopy(&'a Walk, &'a [u64]),
    StackPage(&'a StackPage, &'a [u8]),
    Fork(&'a Fork),
    Exec(&'a Exec, &'a [u8]),
    Exit(u32),
    ThreadExit,
    Mapping(&'a Mapping),
    MappingMissed,
    Report(&'a Report),
    Paging(&'a Paging),
    OomKill,
    Candidate,
    PythonStack(&'a [PythonFrame]),
    CodePiece(&'a CodePiece, &'a [u8]),
}

impl Event<'_> {
    /// Whether the record only prepares for one that follows.
    pub fn is_part_of_another(&self) -> bool {
        matches!(
            self,
            Self::Resize(_)
                | Self::Stack(..)
                | Self::StackCopy(..)
                | Self::StackPage(..)
                | Self::PythonStack(_)
                | Self::CodePiece(..)
        )
    }
}

fn split<T: Pod>(bytes: &[u8]) -> Option<(&T, &[u8])> {
    let (value, rest) = bytes.split_at_checked(size_of::<T>())?;
    Some((bytemuck::try_from_bytes(value).ok()?, rest))
}

fn whole<T: Pod>(bytes: &[u8]) -> Option<&T> {
    split(bytes).map(|(value, _)| value)
}

fn walk(bytes: &[u8]) -> Option<(&Walk, &[u64])> {
    let (walk, addresses) = split(bytes)?;
    Some((walk, bytemuck::try_cast_slice(addresses).ok()?))
}

impl<'a> Record<'a> {
    /// `bytes` must be aligned to eight.
    #[inline]
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let header: &Header = whole(bytes)?;
        let event = match header.kind {
            kind::ALLOCATE => Event::Allocate(whole(bytes)?),
            kind::FAIL => Event::Fail(whole(bytes)?),
            kind::FREE => Event::Free(whole::<Release>(bytes)?.address),
            kind::RESIZE => Event::Resize(whole::<Release>(bytes)?.address),
            kind::RESIZE_FREED => Event::ResizeFreed,
            kind::STACK => walk(bytes).map(|(walk, addresses)| Event::Stack(walk, addresses))?,
            kind::STACK_COPY => walk(bytes).map(|(walk, addresses)| Event::StackCopy(walk, addresses))?,
            kind::STACK_PAGE => split(bytes).map(|(page, bytes)| Event::StackPage(page, bytes))?,
            kind::FORK => Event::Fork(whole(bytes)?),
            kind::EXEC => {
                let (exec, rest) = split::<Exec>(bytes)?;
                Event::Exec(exec, rest.get(..exec.arguments_len as usize)?)
            }
            kind::EXIT => Event::Exit(whole::<Exit>(bytes)?.status as u32),
            kind::THREAD_EXIT => Event::ThreadExit,
            kind::MAPPING => Event::Mapping(whole(bytes)?),
            kind::MAPPING_MISSED => Event::MappingMissed,
            kind::PYTHON_STACK => {
                Event::PythonStack(bytemuck::try_cast_slice(split::<Header>(bytes)?.1).ok()?)
            }
            kind::CODE_PIECE => split(bytes).map(|(piece, bytes)| Event::CodePiece(piece, bytes))?,
            kind::REPORT => Event::Report(whole(bytes)?),
            kind::PAGING => Event::Paging(whole(bytes)?),
            kind::OOM_KILL => Event::OomKill,
            kind::CANDIDATE => Event::Candidate,
            _ => return None,
        };
        Some(Self { header, event })
    }
}

//! The kernel's records, decoded from their bytes.

use bytemuck::Pod;
use memtrace_common::record::{
    Block, CodePiece, Exec, Exit, Fork, Header, Mapping, Paging, PythonFrame, Release, Report, StackPage,
    Walk, kind,
};
use memtrace_common::recorder::Call;

pub struct Record<'a> {
    pub header: &'a Header,
    pub body: Body<'a>,
}

/// See [`kind`] for what each means.
pub enum Body<'a> {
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
    Exit(&'a Exit),
    ThreadExit,
    Mapping(&'a Mapping),
    MappingMissed,
    Report(&'a Report),
    Paging(&'a Paging),
    OomKill,
    Candidate,
    PythonStack(&'a [PythonFrame]),
    CodePiece(&'a CodePiece, &'a [u8]),
    Recorder,
    Calls(&'a [Call]),
    CallsLost(u64),
    RingsDamaged,
}

impl Body<'_> {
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
                | Self::Recorder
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
        let body = match header.kind {
            kind::ALLOCATE => Body::Allocate(whole(bytes)?),
            kind::FAIL => Body::Fail(whole(bytes)?),
            kind::FREE => Body::Free(whole::<Release>(bytes)?.address),
            kind::RESIZE => Body::Resize(whole::<Release>(bytes)?.address),
            kind::RESIZE_FREED => Body::ResizeFreed,
            kind::STACK => walk(bytes).map(|(walk, addresses)| Body::Stack(walk, addresses))?,
            kind::STACK_COPY => walk(bytes).map(|(walk, addresses)| Body::StackCopy(walk, addresses))?,
            kind::STACK_PAGE => split(bytes).map(|(page, bytes)| Body::StackPage(page, bytes))?,
            kind::FORK => Body::Fork(whole(bytes)?),
            kind::EXEC => {
                let (exec, rest) = split::<Exec>(bytes)?;
                Body::Exec(exec, rest.get(..exec.arguments_len as usize)?)
            }
            kind::EXIT => Body::Exit(whole(bytes)?),
            kind::THREAD_EXIT => Body::ThreadExit,
            kind::MAPPING => Body::Mapping(whole(bytes)?),
            kind::MAPPING_MISSED => Body::MappingMissed,
            kind::PYTHON_STACK => {
                Body::PythonStack(bytemuck::try_cast_slice(split::<Header>(bytes)?.1).ok()?)
            }
            kind::CODE_PIECE => split(bytes).map(|(piece, bytes)| Body::CodePiece(piece, bytes))?,
            kind::REPORT => Body::Report(whole(bytes)?),
            kind::PAGING => Body::Paging(whole(bytes)?),
            kind::OOM_KILL => Body::OomKill,
            kind::CANDIDATE => Body::Candidate,
            kind::RECORDER => Body::Recorder,
            kind::CALLS => Body::Calls(bytemuck::try_cast_slice(split::<Header>(bytes)?.1).ok()?),
            kind::CALLS_LOST => Body::CallsLost(*whole(split::<Header>(bytes)?.1)?),
            kind::RINGS_DAMAGED => Body::RingsDamaged,
            _ => return None,
        };
        Some(Self { header, body })
    }
}

//! Noticing that much of a process's memory is not in its heap.
//!
//! An allocator that we don't know leaves no gap, since we don't know that it is one. Its pages give it away.

use hashbrown::HashMap;

use super::LoadedCode;
use crate::{domain::AddressSpace, file::MappedFile, stack::StackRef, text};

/// It is worth a note from this size, and from a third of the pages that the process has touched.
const SMALLEST: u64 = 32 << 20;

/// These touch pages for their callers, in memset, memcpy and read.
const SYSTEM_LIBRARIES: [&str; 4] = ["libc.so", "libc-2", "ld-", "libstdc++"];

/// The private pages that a process has gained since it was first followed, up to their peak, in no block of its heap.
#[derive(Clone)]
pub struct OutsideHeap {
    /// In bytes.
    pub size: u64,
    /// All the pages that it had gained by then.
    pub resident: u64,
    /// The module that first touched the most of them, and how much.
    pub module: Option<(String, u64)>,
}

fn is_system_library(file: &MappedFile) -> bool {
    let name = file.path.file_name().unwrap_or_default().as_encoded_bytes();
    SYSTEM_LIBRARIES.iter().any(|start| name.starts_with(start.as_bytes()))
}

/// `None` for generated code, and for a stack that has lost some of its inner frames.
fn toucher<'a>(code: &'a LoadedCode, stack: &StackRef) -> Option<&'a MappedFile> {
    let mut files = stack.frames().map(|frame| Some(&*code.file(frame.file()?)?.file));
    files.find(|file| !file.is_some_and(is_system_library))?.filter(|_| stack.merged.is_none())
}

impl OutsideHeap {
    /// For a process whose heap has been traced all along. `None` unless they are many.
    pub(super) fn of(space: &AddressSpace, code: &LoadedCode) -> Option<Self> {
        let resident = space.resident.accounts.total().peak.bytes;
        let stacks = (resident >= SMALLEST).then(|| space.outside_heap())?;
        let size = Some(stacks.values().sum()).filter(|&size| size >= SMALLEST.max(resident / 3))?;
        let mut modules = HashMap::<_, u64>::new();
        for (stack, size) in stacks {
            if let Some(file) = toucher(code, stack) {
                *modules.entry(&file.path).or_default() += size;
            }
        }
        let largest = modules.into_iter().max_by_key(|&(path, size)| (size, path));
        // To name one that has touched little of it would point the wrong way.
        let module = largest.filter(|&(_, own)| own >= size / 4).map(|(path, own)| (text::path(path), own));
        Some(Self { size, resident, module })
    }
}

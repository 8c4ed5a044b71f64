//! Building the records that the eBPF programs would send.

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};
use memtrace_common::{
    arch::Registers,
    hash::{SEED, mix},
    record::{
        Block, COPIED_STACK, Exec, Exit, Fork, Header, Mapping, NO_STACK, Paging, Release, Report, StackPage,
        Standing, Walk, action, backing, end, flag, kind,
    },
    site::domain,
};

use super::{APP, FILE_SIZE, File, Harness, LIBC, USER};
use crate::{HeapMode, ImageId, TreeId, heap_mode};

/// Where the copy of a stack starts.
pub const STACK_POINTER: u64 = 0x7fff_0000_0000;

/// A thread of a process, as the kernel knows it.
#[derive(Clone, Copy, Debug)]
pub struct Process {
    pub image: ImageId,
    /// The image that its calls are counted under: after vfork, its parent's.
    pub books: ImageId,
    pub pid: u32,
    pub tid: u32,
    pub tree: TreeId,
    pub heap: HeapMode,
}

impl Process {
    /// Another of its threads.
    pub fn thread(self, number: u32) -> Self {
        Self { tid: self.pid + number * 10_000, ..self }
    }

    fn standing(self) -> Standing {
        Standing { tree: self.tree.0, heap: heap_mode::encode(self.heap).into() }
    }
}

fn in_domain(domain: u8) -> u16 {
    u16::from(domain) << flag::DOMAIN_SHIFT
}

/// Any record.
impl Harness {
    /// The header of a record of this moment.
    pub fn header(&mut self, process: Process, kind: u16, flags: u16) -> Header {
        let is_lifecycle = matches!(kind, kind::FORK | kind::EXEC | kind::EXIT);
        let image = if is_lifecycle { process.image } else { process.books };
        Header { time: self.advance(), image: image.0, tid: process.tid, kind, flags }
    }

    /// Sends a record, with the bytes that follow its fixed part.
    pub fn send(&mut self, record: impl Pod, tail: &[u8]) {
        let bytes = [bytes_of(&record), tail].concat();
        let mut aligned = vec![0_u64; bytes.len().div_ceil(8)];
        let aligned = &mut bytemuck::cast_slice_mut(&mut aligned)[..bytes.len()];
        aligned.copy_from_slice(&bytes);
        if !self.drops_records {
            self.engine.record(aligned);
            self.settle();
        }
    }

    /// Sends a record that is only a header.
    pub fn signal(&mut self, process: Process, kind: u16) {
        let header = self.header(process, kind, 0);
        self.send(header, &[]);
    }
}

/// The life of a process.
impl Harness {
    pub fn fork(&mut self, parent: Process) -> Process {
        self.fork_with(parent, 0)
    }

    pub fn vfork(&mut self, parent: Process) -> Process {
        self.fork_with(parent, flag::SHARES_MEMORY)
    }

    pub fn fork_with(&mut self, parent: Process, flags: u16) -> Process {
        let pid = self.new_id();
        let image = ImageId(pid.into());
        let books = if flags & flag::SHARES_MEMORY == 0 { image } else { parent.books };
        let child = Process { image, books, pid, tid: pid, ..parent };
        self.followed.insert(image, child);
        let header = self.header(parent, kind::FORK, flags);
        let standing = child.standing();
        self.send(Fork { header, child: image.0, pid: pid.into(), standing, ..Fork::zeroed() }, &[]);
        child
    }

    /// Execs `app --serve`, which loads [`APP`] and [`LIBC`].
    pub fn exec_app(&mut self, process: Process) -> Process {
        let next = self.exec(process, "app --serve", |_| {});
        self.load(next, APP);
        self.load(next, LIBC);
        next
    }

    /// Execs a command that has loaded nothing yet, with a record that the caller can `adjust`.
    pub fn exec(&mut self, process: Process, command: &str, adjust: impl FnOnce(&mut Exec)) -> Process {
        let image = ImageId(self.new_id().into());
        let next = Process { image, books: image, ..process };
        self.followed.remove(&process.image);
        self.followed.insert(image, next);
        let arguments = command.replace(' ', "\0") + "\0";
        let mut record = Exec {
            header: self.header(process, kind::EXEC, 0),
            next: image.0,
            standing: next.standing(),
            uid: USER,
            privileged: 0,
            peak_pages: 0,
            arguments_len: arguments.len() as u64,
        };
        adjust(&mut record);
        self.send(record, arguments.as_bytes());
        next
    }

    pub fn exit(&mut self, process: Process, status: u64) {
        self.exit_with_peak(process, status, 0);
    }

    /// `peak` is what getrusage would give, in bytes.
    pub fn exit_with_peak(&mut self, process: Process, status: u64, peak: u64) {
        self.followed.remove(&process.image);
        let header = self.header(process, kind::EXIT, 0);
        self.send(Exit { header, status, peak_pages: peak / 4096 }, &[]);
    }

    /// Maps a file's code.
    pub fn load(&mut self, process: Process, file: File) {
        let path: String = file.path.rsplit('/').flat_map(|name| [name, "\0"]).collect();
        let mut record = Mapping {
            header: self.header(process, kind::MAPPING, 0),
            start: file.at(0),
            end: file.at(FILE_SIZE),
            stamp: file.stamp(),
            inode: file.info().inode,
            path_len: path.len() as u64,
            ..Mapping::zeroed()
        };
        record.path[..path.len()].copy_from_slice(path.as_bytes());
        self.send(record, &[]);
    }

    /// Makes a page executable that is in no file.
    pub fn generate_code(&mut self, process: Process, start: u64) {
        let header = self.header(process, kind::MAPPING, 0);
        self.send(Mapping { header, start, end: start + 4096, ..Mapping::zeroed() }, &[]);
    }

    pub fn unload(&mut self, process: Process, file: File) {
        self.paging(process, &[], action::UNMAP, file.at(0), FILE_SIZE);
    }
}

/// Stacks. Their frames are addresses, innermost first.
impl Harness {
    /// The id of a stack that the kernel has walked to its end. It is sent the first time. No frames mean no stack.
    pub fn stack(&mut self, process: Process, frames: &[u64]) -> u64 {
        let id = frames.iter().copied().fold(SEED, mix) | 1;
        if frames.is_empty() {
            return NO_STACK;
        } else if self.sent_stacks.insert((process.books, id)) {
            let header = self.header(process, kind::STACK, 0);
            let walk = Walk { header, id, end: end::WHOLE, python_end: end::WHOLE, ..Walk::zeroed() };
            self.send(walk, cast_slice(frames));
        }
        id
    }

    /// Sends the copy of a stack for whose innermost frame the kernel lacks a rule, and returns its id.
    pub fn copy_stack(&mut self, process: Process, frames: &[u64]) -> u64 {
        let words: Vec<u64> = frames[1..].iter().flat_map(|&caller| [0, caller + 1]).collect();
        self.copy_memory(process, frames[0], &words)
    }

    /// The same from what the stack's memory holds. Both rsp and rbp point to the first word.
    pub fn copy_memory(&mut self, process: Process, pc: u64, words: &[u64]) -> u64 {
        let header = self.header(process, kind::STACK_PAGE, 0);
        self.send(StackPage { header, address: STACK_POINTER }, cast_slice(words));
        let walk = Walk {
            header: Header { kind: kind::STACK_COPY, ..header },
            end: end::RULE_MISSING,
            python_end: end::WHOLE,
            registers: Registers { pc, sp: STACK_POINTER, bp: STACK_POINTER, ..Registers::default() },
            file_key: File::holding(pc).map_or(0, |file| file.stamp().key()),
            ..Walk::zeroed()
        };
        self.send(walk, bytes_of(&pc));
        COPIED_STACK
    }
}

/// Calls to allocators.
impl Harness {
    pub fn malloc(&mut self, process: Process, frames: &[u64], address: u64, size: u64) {
        self.allocate(process, domain::HEAP, frames, address, size);
    }

    /// The same from a stack that the daemon has to unwind.
    pub fn malloc_copied(&mut self, process: Process, frames: &[u64], address: u64, size: u64) {
        let stack = self.copy_stack(process, frames);
        self.outcome(process, 0, stack, Some(address), size);
    }

    pub fn free(&mut self, process: Process, address: u64) {
        self.release(process, domain::HEAP, address);
    }

    /// `new` is `None` if it fails.
    pub fn realloc(&mut self, process: Process, frames: &[u64], old: u64, new: Option<u64>, size: u64) {
        self.begin_realloc(process, old);
        let stack = self.stack(process, frames);
        self.outcome(process, flag::ENDS_RESIZE, stack, new, size);
    }

    pub fn begin_realloc(&mut self, process: Process, address: u64) {
        let header = self.header(process, kind::RESIZE, 0);
        self.send(Release { header, address }, &[]);
    }

    pub fn allocate(&mut self, process: Process, domain: u8, frames: &[u64], address: u64, size: u64) {
        let is_sampled = domain == domain::HEAP && process.heap == HeapMode::Sampled;
        let flags = in_domain(domain) | if is_sampled { flag::SAMPLED } else { 0 };
        let stack = self.stack(process, frames);
        self.outcome(process, flags, stack, Some(address), size);
    }

    /// A call that fails for lack of memory.
    pub fn fail(&mut self, process: Process, domain: u8, frames: &[u64], size: u64) {
        let stack = self.stack(process, frames);
        self.outcome(process, in_domain(domain) | flag::OUT_OF_MEMORY, stack, None, size);
    }

    pub fn release(&mut self, process: Process, domain: u8, address: u64) {
        let header = self.header(process, kind::FREE, in_domain(domain));
        self.send(Release { header, address }, &[]);
    }

    pub fn outcome(&mut self, process: Process, flags: u16, stack: u64, address: Option<u64>, size: u64) {
        let header = self.header(process, if address.is_some() { kind::ALLOCATE } else { kind::FAIL }, flags);
        self.send(Block { header, address: address.unwrap_or(0), size, stack }, &[]);
    }

    /// `what` is one of [`report`](memtrace_common::record::report).
    pub fn report(&mut self, process: Process, what: u8, frames: &[u64], arguments: [u64; 6]) {
        let stack = self.stack(process, frames);
        let header = self.header(process, kind::REPORT, 0);
        self.send(Report { header, what: what.into(), stack, arguments }, &[]);
    }
}

/// System calls and page faults.
impl Harness {
    /// One of [`action`], on anonymous memory.
    pub fn paging(&mut self, process: Process, frames: &[u64], action: u16, address: u64, len: u64) {
        let stack = self.stack(process, frames);
        let header = self.header(process, kind::PAGING, 0);
        let backing = backing::ANONYMOUS;
        let record =
            Paging { header, address, len, stack, began: header.time, action, backing, ..Paging::zeroed() };
        self.send(record, &[]);
    }

    /// Reports the size of the resident set.
    pub fn count_pages(&mut self, process: Process, bytes: u64) {
        let header = self.header(process, kind::PAGING, 0);
        let resident = [(bytes / 4096) as u32, 0, 0];
        self.send(
            Paging { header, stack: NO_STACK, resident, action: action::COUNT, ..Paging::zeroed() },
            &[],
        );
    }
}

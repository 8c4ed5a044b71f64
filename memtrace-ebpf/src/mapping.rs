//! Telling the daemon of new executable mappings. A process can be gone before the daemon could read its `/proc`
//! entry, so everything needed to find the file is sent from here.

use core::ffi::c_void;

use aya_ebpf::{helpers::bpf_probe_read_kernel_str_bytes, programs::RawTracePointContext};
use memtrace_common::{
    maps::{FileStamp, Loss, Process},
    record::{Header, Mapping, NAME_CAPACITY, PATH_CAPACITY, flag, kind},
};

use crate::{
    arch::{Syscall, page_shift, syscall},
    kernel::{
        CONTINUE, STOP, checked_once, current_task, field, file_behind, find_vma, offset, opaque, open_file,
        overlaps_program, repeat, stamp_file, untyped,
    },
    maps::{current_ids, followed, new_id},
    mman::{MAP_ANONYMOUS, PROT_EXEC},
    paging::whole_pages,
    python,
    ring::{Priority, Wake, emit_or_count, header, wake_soon},
};

/// A range of addresses, and what is mapped there.
#[derive(Default)]
#[repr(C)]
struct CodeRange {
    image: u64,
    start: u64,
    end: u64,
    /// A `struct file`, or 0.
    file: u64,
    file_offset: u64,
    inode: u64,
    /// This and `flags` are whole words, because the verifier rejects a structure with padding that is never written.
    executable: u64,
    flags: u64,
}

/// Sends the code, if any, that a system call has just mapped.
#[inline(never)]
pub fn send_new_code(process: &mut Process, call: Syscall, number: u64, result: u64) {
    let mut code = CodeRange { image: process.books, ..CodeRange::default() };
    if number == syscall::MREMAP && find_vma(result, read_vma, &mut code) == 0 && code.executable != 0 {
        process.space = new_id();
        send_mapping(&mut code);
    }
    if !matches!(number, syscall::MMAP | syscall::MPROTECT | syscall::PKEY_MPROTECT)
        || call.argument(2) & PROT_EXEC == 0
    {
        return;
    }
    process.space = new_id();
    if number == syscall::MMAP {
        code.start = result;
        code.end = result + whole_pages(call.argument(1));
        if call.argument(3) & MAP_ANONYMOUS == 0 {
            // By its descriptor, since looking up the mapping fails while another thread is making one.
            code.file = open_file(call.argument(4));
            code.file_offset = call.argument(5);
            // Under overlayfs, the descriptor is not that of the file that is mapped.
            if find_vma(result, read_inode, &mut code.inode) != 0 {
                code.inode = inode_of(code.file);
            }
        }
        send_mapping(&mut code);
    } else {
        send_mapping_at(call.argument(0), &mut code);
        if code.end != 0 && code.end < call.argument(0) + call.argument(1) {
            send_missed(code.image);
        }
    }
}

/// Sends what an exec has mapped: the program, its interpreter and the vDSO.
#[inline(always)]
pub fn send_loaded(image: u64, mm: u64) {
    let mut code = CodeRange { image, flags: flag::BY_EXEC.into(), ..CodeRange::default() };
    send_mapping_at(field!(mm, mm_start_code), &mut code);
    send_mapping_at(field!(mm, mm_end_code).wrapping_sub(1), &mut code);
    send_mapping_at(Syscall::current().resume_address(), &mut code);
    send_mapping_at(field!(mm, mm_vdso), &mut code);
}

/// Looks up the mapping of `address` and sends it, unless it is the one that `code` already describes.
#[inline(never)]
fn send_mapping_at(address: u64, code: &mut CodeRange) {
    if address == 0 || (code.start..code.end).contains(&address) {
        return;
    }
    if find_vma(address, read_vma, code) == 0 {
        send_mapping(code);
    } else {
        send_missed(code.image);
    }
}

/// Tells the daemon to read the mappings from `/proc`, because one could not be looked up here.
#[inline(never)]
fn send_missed(image: u64) {
    emit_or_count(
        Loss::MappingDropped,
        image,
        Priority::Lifecycle,
        Wake::WhenFilling,
        |record: &mut Header| {
            *record = header(kind::MAPPING_MISSED, 0, image, current_ids().1);
        },
    );
    wake_soon();
}

#[inline(never)]
extern "C" fn read_vma(_task: u64, vma: u64, code: &mut CodeRange) -> i64 {
    let vma = untyped(vma);
    code.start = field!(vma, vma_start);
    code.end = field!(vma, vma_end);
    code.executable = field!(vma, vma_flags) & PROT_EXEC;
    code.file = file_behind(vma, code.start, code.end);
    code.file_offset = field!(vma, vma_page_offset) << page_shift();
    code.inode = inode_of(code.file);
    0
}

/// See [`Mapping::inode`]. It is never 0, and fits in a program's result.
#[inline(always)]
fn inode_of(file: u64) -> u64 {
    (field!(file, file_inode) >> 7 | 1) & u64::from(u32::MAX)
}

#[inline(never)]
extern "C" fn read_inode(_task: u64, vma: u64, inode: &mut u64) -> i64 {
    *inode = inode_of(field!(untyped(vma), vma_file));
    0
}

/// Returns the [`Mapping::inode`] of the file at an address in the daemon, or 0 if another of its threads is changing
/// the mappings. This is not attached: the daemon maps a file and runs it directly. It is declared by hand because
/// aya's macro would drop the result.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn find_inode(context: *mut c_void) -> u32 {
    let mut inode = 0;
    find_vma(RawTracePointContext::new(context).arg(0), read_inode, &mut inode);
    inode as u32
}

checked_once!(send_mapping = send(code: CodeRange));

#[inline(always)]
fn send(code: &CodeRange) -> bool {
    // The program has copied its code, to have it on huge pages. For the daemon, that is still its file's.
    if code.file == 0 && overlaps_program(code.start, code.end) {
        return true;
    }
    let sent = emit_or_count(
        Loss::MappingDropped,
        code.image,
        Priority::Lifecycle,
        Wake::WhenFilling,
        |record: &mut Mapping| {
            record.header = header(kind::MAPPING, flag::CUT | code.flags as u16, code.image, current_ids().1);
            record.start = code.start;
            record.end = code.end;
            record.file_offset = 0;
            record.path_len = 0;
            if code.file != 0 {
                record.file_offset = code.file_offset;
                record.inode = code.inode;
                stamp_file(code.file, &mut record.stamp);
                if let Some(process) = followed(current_ids().0) {
                    python::detect_interpreter(
                        process,
                        &record.stamp,
                        code.start,
                        code.end,
                        code.file_offset,
                    );
                }
                let mount = field!(code.file, file_mount).wrapping_sub(offset!(mount_public));
                repeat(
                    128,
                    add_name,
                    &mut PathBuilder { record, dentry: field!(code.file, file_dentry), mount },
                );
            } else if code.start == field!(field!(current_task(), task_mm), mm_vdso) {
                record.stamp = FileStamp::VDSO;
            } else {
                record.stamp = FileStamp::default();
            }
        },
    );
    // The daemon has to open the file before the process exits or the file is deleted.
    if code.file != 0 {
        wake_soon();
    }
    sent
}

/// A path that is being followed from the file up to the root of its mount namespace.
struct PathBuilder<'a> {
    record: &'a mut Mapping,
    dentry: u64,
    mount: u64,
}

/// One step towards the root: adds the name of a file or folder, or crosses a mount point.
#[inline(always)]
fn add_name(_: u64, path: &mut PathBuilder) -> i64 {
    let parent = field!(path.dentry, dentry_parent);
    if path.dentry == field!(path.mount, mount_root) {
        let outer = field!(path.mount, mount_parent);
        if outer == path.mount {
            path.record.header.flags &= !flag::CUT;
            return STOP;
        }
        path.dentry = field!(path.mount, mount_point);
        path.mount = outer;
        return CONTINUE;
    }
    // This read comes before the bounds check, because 6.1's verifier forgets the bound of a value that is spilled
    // to the stack around a call.
    let name = field!(path.dentry, dentry_name) as *const u8;
    let used = opaque(path.record.path_len) as usize;
    if used >= PATH_CAPACITY {
        return STOP;
    }
    let room = &mut path.record.path[used..used + NAME_CAPACITY];
    // SAFETY: the helper checks the address.
    let Ok(name) = (unsafe { bpf_probe_read_kernel_str_bytes(name, room) }) else { return STOP };
    path.record.path_len = (used + name.len() + 1) as u64;
    // A memfd's name has no folder.
    if parent == path.dentry {
        path.record.header.flags &= !flag::CUT;
        return STOP;
    }
    path.dentry = parent;
    CONTINUE
}

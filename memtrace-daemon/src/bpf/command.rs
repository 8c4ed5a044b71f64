//! The commands of the bpf system call that aya has no function for.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_info};

/// Returns the call's result, and the attributes as it has left them.
///
/// # Safety
///
/// The addresses that `fill` sets must be valid for the command.
unsafe fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<(i32, bpf_attr)> {
    // SAFETY: all zero is a valid `bpf_attr`, and the call gets its true size.
    unsafe {
        let mut attributes: bpf_attr = std::mem::zeroed();
        fill(&mut attributes);
        match libc::syscall(libc::SYS_bpf, command as i32, &raw mut attributes, size_of::<bpf_attr>()) {
            result @ 0.. => Ok((result as i32, attributes)),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Runs a raw tracepoint's program on this thread, and returns its result.
pub fn run(program: &OwnedFd, arguments: &[u64]) -> io::Result<u32> {
    // SAFETY: the arguments outlive the call, which fills in that part of the union.
    unsafe {
        let done = bpf(bpf_cmd::BPF_PROG_TEST_RUN, |attributes| {
            attributes.test.prog_fd = program.as_raw_fd() as u32;
            attributes.test.ctx_in = arguments.as_ptr() as u64;
            attributes.test.ctx_size_in = size_of_val(arguments) as u32;
        });
        Ok(done?.1.test.retval)
    }
}

/// Attaches a program to a perf event. The link keeps the event open.
pub fn link(program: BorrowedFd, event: &OwnedFd, cookie: u64) -> io::Result<OwnedFd> {
    // SAFETY: the command takes no addresses, and returns a new descriptor.
    unsafe {
        let (link, _) = bpf(bpf_cmd::BPF_LINK_CREATE, |attributes| {
            let link = &mut attributes.link_create;
            link.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
            link.__bindgen_anon_2.target_fd = event.as_raw_fd() as u32;
            link.attach_type = bpf_attach_type::BPF_PERF_EVENT as u32;
            link.__bindgen_anon_3.perf_event.bpf_cookie = cookie;
        })?;
        Ok(OwnedFd::from_raw_fd(link))
    }
}

/// From now on only programs can write the map, whoever has a descriptor.
pub fn freeze(map: BorrowedFd) -> io::Result<()> {
    // SAFETY: the command takes no addresses.
    unsafe {
        bpf(bpf_cmd::BPF_MAP_FREEZE, |attributes| attributes.__bindgen_anon_2.map_fd = map.as_raw_fd() as u32)
    }
    .map(drop)
}

/// How often the kernel has skipped a program because it was already running on that CPU.
pub fn skipped_runs(program: &OwnedFd) -> io::Result<u64> {
    // SAFETY: all zero is a valid `bpf_prog_info`, which outlives the call and asks for no arrays.
    unsafe {
        let mut info: bpf_prog_info = std::mem::zeroed();
        bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, |attributes| {
            attributes.info.bpf_fd = program.as_raw_fd() as u32;
            attributes.info.info_len = size_of::<bpf_prog_info>() as u32;
            attributes.info.info = &raw mut info as u64;
        })?;
        Ok(info.recursion_misses)
    }
}

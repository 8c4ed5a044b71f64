//! Reading the memory of the running process. A read fails if the page is not resident.

use aya_ebpf::helpers::bpf_probe_read_user;

/// One word of the running process's memory.
#[inline(always)]
pub fn user_word(address: u64) -> Option<u64> {
    // SAFETY: the helper checks the address.
    unsafe { bpf_probe_read_user(address as *const u64) }.ok()
}

/// Fills `bytes` from the running process's memory.
#[inline(always)]
pub fn read_user(address: u64, bytes: &mut [u8]) -> bool {
    // SAFETY: the helper checks the address.
    unsafe { aya_ebpf::helpers::bpf_probe_read_user_buf(address as *const u8, bytes) }.is_ok()
}

//! The pages of a stack that the kernel has copied out.

use memtrace_common::{PAGE_SIZE, record::StackPage, x86_64::Memory};

#[derive(Default)]
pub struct Pages {
    addresses: Vec<u64>,
    bytes: Vec<u8>,
    /// The last address that was asked for and not there.
    pub missing: u64,
}

impl Pages {
    pub fn add(&mut self, page: &StackPage) {
        self.addresses.push(page.address);
        self.bytes.extend_from_slice(&page.bytes);
    }

    fn rest_of_page(&self, address: u64) -> Option<&[u8]> {
        let in_page = address as usize % PAGE_SIZE;
        let page = self.addresses.iter().position(|&start| start == address - in_page as u64)?;
        Some(&self.bytes[page * PAGE_SIZE + in_page..(page + 1) * PAGE_SIZE])
    }
}

impl Memory for Pages {
    fn word(&mut self, address: u64) -> Option<u64> {
        let word =
            self.rest_of_page(address).and_then(<[u8]>::first_chunk).map(|word| u64::from_ne_bytes(*word));
        if word.is_none() {
            self.missing = address;
        }
        word
    }
}

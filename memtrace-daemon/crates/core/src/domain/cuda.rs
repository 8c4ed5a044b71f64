//! Calls to CUDA's runtime and driver.

use memtrace_common::site::domain;

use super::{Domain, Memory};
use crate::{ledger::At, stack::StackRef};

/// A call that allocates, outside the heap.
pub struct Outcome<'a> {
    /// One of [`domain`].
    pub domain: u8,
    /// 0 if it failed.
    pub address: u64,
    pub size: u64,
    pub stack: &'a StackRef,
    pub out_of_memory: bool,
    /// Whether PyTorch's allocator made it.
    pub by_torch: bool,
    /// Whether we have seen every cudaSetDevice of the process.
    pub seen_from_start: bool,
}

impl Memory {
    pub fn select_device(&mut self, at: At, device: u32) {
        self.thread(at).device = Some(device);
    }

    pub fn name_device(&mut self, at: At, device: u32) {
        self.thread(at).named_device = Some(device);
    }

    pub fn allocate(&mut self, at: At, call: &Outcome) {
        if call.domain == domain::TENSOR {
            return self.allocate_tensor(at, call);
        }
        let thread = self.thread(at);
        thread.freed = 0;
        let domain = match (call.domain, thread.named_device.take()) {
            (domain::PINNED, _) => Domain::Pinned,
            // A thread starts on device 0.
            (domain::RUNTIME, _) => Domain::Cuda(thread.device.or(call.seen_from_start.then_some(0))),
            // The driver goes by its own contexts, which we don't follow.
            (_, named) => Domain::Cuda(named),
        };
        self.torch_uses_cuda |= call.by_torch && domain != Domain::Pinned;
        let ledger = self.ledger(domain);
        if call.address == 0 {
            ledger.books.fail(call.stack);
            if call.out_of_memory && (!call.by_torch || self.torch_bypasses_its_cache()) {
                self.ledger(domain).run_out(at, call.size, call.stack, call.by_torch);
                self.ran_out = Some((domain, call.size));
            }
            return;
        }
        ledger.books.allocate(at, call.stack, call.address, call.size);
        if let (Domain::Cuda(device), true) = (domain, call.by_torch) {
            ledger.held_by_torch.insert(call.address, call.size);
            if let Some(device) =
                device.filter(|_| self.segments_are_inferred && call.domain == domain::RUNTIME)
            {
                self.infer_segment(at, device, call);
            }
        }
    }

    pub fn free(&mut self, at: At, kind: u8, address: u64) {
        if kind == domain::TENSOR {
            return self.free_tensor(at, address);
        }
        let owner = self.owner(address);
        if std::mem::replace(&mut self.thread(at).freed, address) == address && owner.is_none() {
            return;
        }
        // Any thread can free a block of any device.
        let unknown = if kind == domain::PINNED { Domain::Pinned } else { Domain::Cuda(None) };
        let owner = owner.filter(|owner| (*owner == Domain::Pinned) == (kind == domain::PINNED));
        let ledger = self.ledger(owner.unwrap_or(unknown));
        ledger.books.free(at, address);
        ledger.held_by_torch.remove(&address);
        if self.segments_are_inferred {
            self.infer_segment_free(at, address);
        }
    }

    fn owner(&self, address: u64) -> Option<Domain> {
        let mut of_cuda =
            self.others.iter().filter(|(domain, _)| matches!(domain, Domain::Cuda(_) | Domain::Pinned));
        of_cuda.find(|(_, ledger)| ledger.books.holds(address)).map(|(&domain, _)| domain)
    }
}

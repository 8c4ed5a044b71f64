//! Calls to CUDA's runtime and driver.

use std::num::NonZeroU64;

use memtrace_common::site::domain;

use super::{Call, Domain, Memory};
use crate::ledger::At;

impl Memory {
    /// cudaSetDevice.
    pub fn select_device(&mut self, at: At, device: u32) {
        self.thread(at).device = Some(device);
    }

    /// Notes the device of the thread's next call to the driver.
    pub fn name_device(&mut self, at: At, device: u32) {
        self.thread(at).named_device = Some(device);
    }

    /// Books a call that allocates in any domain but the heap.
    pub fn allocate(&mut self, at: At, call: &Call) {
        if call.domain == domain::TENSOR {
            return self.allocate_tensor(at, call);
        }
        let thread = self.thread(at);
        thread.freed = None;
        let domain = match (call.domain, thread.named_device.take()) {
            (domain::PINNED, _) => Domain::Pinned,
            // A thread starts on device 0.
            (domain::RUNTIME, _) => Domain::Cuda(thread.device.or(call.seen_from_start.then_some(0))),
            // The driver goes by its own contexts, which we don't follow.
            (_, named) => Domain::Cuda(named),
        };
        self.torch_uses_cuda |= call.by_torch && domain != Domain::Pinned;
        let device = self.device(domain);
        let Some(address) = call.address else {
            device.books.fail(call.stack);
            // PyTorch's caching allocator frees its cache and tries again, and reports it if that fails too.
            if call.out_of_memory && (!call.by_torch || self.torch_bypasses_its_cache()) {
                self.device(domain).note_out_of_memory(at, call.size, call.stack, call.by_torch);
                self.out_of_memory = Some((domain, call.size));
            }
            return;
        };
        device.books.allocate(at, call.stack, address, call.size);
        if call.by_torch
            && let Domain::Cuda(gpu) = domain
        {
            device.held_by_torch.insert(address, call.size);
            if let Some(gpu) = gpu.filter(|_| self.segments_are_inferred && call.domain == domain::RUNTIME) {
                self.infer_segment(at, gpu, address, call);
            }
        }
    }

    /// Books a free in any domain but the heap. `kind` is one of [`domain`].
    pub fn free(&mut self, at: At, kind: u8, address: u64) {
        if kind == domain::TENSOR {
            return self.free_tensor(at, address);
        }
        // Any thread can free a block of any device.
        let owner = self.owner(address);
        let freed = NonZeroU64::new(address);
        let is_repeat = std::mem::replace(&mut self.thread(at).freed, freed) == freed;
        if is_repeat && owner.is_none() {
            return;
        }
        let unknown = if kind == domain::PINNED { Domain::Pinned } else { Domain::Cuda(None) };
        let owner = owner.filter(|owner| (*owner == Domain::Pinned) == (kind == domain::PINNED));
        let device = self.device(owner.unwrap_or(unknown));
        device.books.free(at, address);
        device.held_by_torch.remove(&address);
        if self.segments_are_inferred {
            self.infer_segment_free(at, address);
        }
    }

    /// The domain of CUDA's that has a block at `address`.
    fn owner(&self, address: u64) -> Option<Domain> {
        let mut of_cuda =
            self.devices.iter().filter(|(domain, _)| matches!(domain, Domain::Cuda(_) | Domain::Pinned));
        of_cuda.find(|(_, device)| device.books.holds(address)).map(|(&domain, _)| domain)
    }
}

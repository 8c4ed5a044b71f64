//! Calls to CUDA's runtime and driver.

use std::num::NonZeroU64;

use memtrace_common::{record::report, site::domain};

use super::{
    Call, Caller, Domain, Memory,
    call::{Location, Request},
    contexts::Context,
    driver::GpuBlock,
};
use crate::ledger::At;

impl Memory {
    /// Takes one of [`report`] that a call to CUDA has sent.
    pub fn report_of_cuda(&mut self, at: At, what: u8, arguments: [u64; 6]) {
        let [first, second, out, stored, stored_next, _] = arguments;
        let thread = self.threads.entry(at.thread).or_default();
        let driver = &mut self.driver;
        let context = Context { handle: Some(first), device: driver.contexts.get(&first).copied() };
        match what {
            report::DEVICE_SELECTED => thread.contexts.select(first as u32),
            report::DEVICE_UUID => {
                let uuid = u128::from(stored) | u128::from(stored_next) << 64;
                driver.uuids.extend((uuid != 0).then_some((first as u32, uuid.to_le_bytes())));
            }
            report::CONTEXT_OF_DEVICE => _ = driver.contexts.insert(stored, first as u32),
            report::CONTEXT_OF_GREEN => driver.contexts.extend(context.device.map(|device| (stored, device))),
            report::CONTEXT_CREATED => {
                driver.contexts.insert(stored, first as u32);
                thread.contexts.push(Context { handle: Some(stored), device: Some(first as u32) });
            }
            report::CONTEXT_SET if first == 0 => thread.contexts.pop(),
            report::CONTEXT_SET => thread.contexts.set(context),
            report::CONTEXT_PUSHED => thread.contexts.push(context),
            report::CONTEXT_POPPED => thread.contexts.pop(),
            report::CONTEXT_DESTROYED => {
                driver.contexts.remove(&first);
                thread.contexts.destroy(first);
            }
            report::LOCATION => thread.location = Location::decode(first),
            report::HANDLE_MAPPED => driver.handles.map(second, out, first),
            report::HANDLE_RETAINED => driver.handles.retain(stored, first),
            report::UNMAPPED => driver.handles.unmap(first, second),
            _ => {}
        }
        self.free_dead_handles(at);
    }

    /// Books a call that allocates in any domain but the heap.
    pub fn allocate(&mut self, at: At, call: &Call) {
        if call.domain == domain::TENSOR {
            return self.allocate_tensor(at, call);
        }
        let thread = self.thread(at);
        thread.freed = None;
        let domain = match (call.domain, thread.location.take()) {
            (domain::PINNED, _) | (domain::HANDLE, Some(Location::Host)) => Domain::Pinned,
            (domain::HANDLE, Some(Location::Device(device))) => Domain::Cuda(Some(device)),
            (domain::HANDLE, None) => Domain::Cuda(None),
            (domain::RUNTIME, _) => Domain::Cuda(thread.contexts.of_runtime(call.seen_from_start)),
            _ => Domain::Cuda(thread.contexts.of_driver()),
        };
        let by_torch = call.caller == Caller::Torch;
        self.torch_uses_cuda |= by_torch && domain != Domain::Pinned;
        let Some(address) = call.address else {
            self.device(domain).books.fail(call.stack);
            // PyTorch's caching allocator frees its cache and tries again, and reports it if that fails too.
            if call.out_of_memory && (!by_torch || self.torch_bypasses_its_cache()) {
                self.device(domain).note_out_of_memory(
                    at,
                    Request::on_default_stream(call.size),
                    call.stack,
                    by_torch,
                );
                self.out_of_memory = Some((domain, call.size));
            }
            return;
        };
        let key = if call.domain == domain::HANDLE { self.driver.handles.create(address) } else { address };
        self.free_dead_handles(at);
        self.device(domain).books.allocate(at, call.stack, key, call.size);
        let Domain::Cuda(device) = domain else { return };
        self.driver.blocks.insert(key, GpuBlock { device, size: call.size, caller: call.caller });
        if let Some(gpu) = device
            && by_torch
            && self.segments_are_inferred
            && call.domain == domain::RUNTIME
        {
            self.infer_segment(at, gpu, address, call);
        }
    }

    /// Books a free in any domain but the heap. `kind` is one of [`domain`].
    pub fn free(&mut self, at: At, kind: u8, address: u64) {
        match kind {
            domain::TENSOR => self.free_tensor(at, address),
            domain::HANDLE => {
                self.driver.handles.release(address);
                self.free_dead_handles(at);
            }
            _ => self.free_block(at, kind, address),
        }
    }

    fn free_block(&mut self, at: At, kind: u8, address: u64) {
        // Any thread can free a block of any device.
        let owner = self.owner(address);
        let freed = NonZeroU64::new(address);
        let is_repeat = std::mem::replace(&mut self.thread(at).freed, freed) == freed;
        if is_repeat && owner.is_none() {
            return;
        }
        let unknown = if kind == domain::PINNED { Domain::Pinned } else { Domain::Cuda(None) };
        let owner = owner.filter(|owner| (*owner == Domain::Pinned) == (kind == domain::PINNED));
        self.device(owner.unwrap_or(unknown)).books.free(at, address);
        if kind != domain::PINNED {
            self.driver.blocks.remove(&address);
        }
        if self.segments_are_inferred {
            self.infer_segment_free(at, address);
        }
    }

    fn free_dead_handles(&mut self, at: At) {
        for key in self.driver.handles.take_dead() {
            self.driver.blocks.remove(&key);
            if let Some(owner) = self.owner(key) {
                self.device(owner).books.free(at, key);
            }
        }
    }

    /// The domain of CUDA's that has a block at `address`.
    fn owner(&self, address: u64) -> Option<Domain> {
        let mut of_cuda =
            self.devices.iter().filter(|(domain, _)| matches!(domain, Domain::Cuda(_) | Domain::Pinned));
        of_cuda.find(|(_, device)| device.books.holds(address)).map(|(&domain, _)| domain)
    }
}

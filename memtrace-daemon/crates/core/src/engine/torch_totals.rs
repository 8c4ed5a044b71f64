//! PyTorch's totals in a process that was found running. One that hangs never reports them, so the daemon reads them.

use super::{Engine, Query};
use crate::{ImageId, domain::TorchTotals, stack::Cut};

/// Where to read PyTorch's totals.
#[derive(Clone, Debug)]
pub struct TorchLookUp {
    /// The image whose they are.
    pub image: ImageId,
    /// Its pid.
    pub pid: u32,
    /// The addresses of the variables that may point to its allocator.
    pub variables: Vec<u64>,
}

impl Engine {
    /// The running processes that may have used PyTorch's allocator for CUDA before it was probed.
    pub fn torch_look_ups(&self, query: &Query) -> Vec<TorchLookUp> {
        let wanted =
            self.processes.visible().filter(|it| query.wants(&it.identity) && !it.has_had_device_probes());
        let look_ups = wanted.map(|image| TorchLookUp {
            image: image.identity.id,
            pid: image.identity.pid,
            variables: image.code.torch_allocators(),
        });
        look_ups.filter(|it| !it.variables.is_empty()).collect()
    }

    /// Takes the result of one of those.
    pub fn take_torch_totals(&mut self, id: ImageId, totals: &[TorchTotals]) {
        let Some(image) = self.processes.running.get_mut(&id) else { return };
        let unseen = self.unwinder.stacks.empty(Cut::Unseen);
        totals.iter().for_each(|&totals| image.memory.take_totals(self.now, totals, &unseen));
    }
}

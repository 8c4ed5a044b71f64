//! What CUDA's driver holds for one image, as far as its calls have told.

use hashbrown::HashMap;

use super::{call::Caller, handles::Handles};

/// About what one entry of any of the tables takes.
const ENTRY_WEIGHT: usize = 48;

/// The driver's name for a GPU, which is the same in every process.
pub type Uuid = [u8; 16];

/// A live block or handle on a GPU.
pub struct GpuBlock {
    pub device: Option<u32>,
    pub size: u64,
    pub caller: Caller,
}

#[derive(Default)]
pub struct Driver {
    /// The device of each context.
    pub contexts: HashMap<u64, u32>,
    pub handles: Handles,
    /// By address, or by a handle's key.
    pub blocks: HashMap<u64, GpuBlock>,
    /// By the process's own numbers for its devices.
    pub uuids: HashMap<u32, Uuid>,
}

impl Driver {
    /// About how much memory it takes.
    pub fn weight(&self) -> usize {
        (self.contexts.len() + self.blocks.len() + self.uuids.len()) * ENTRY_WEIGHT + self.handles.weight()
    }
}

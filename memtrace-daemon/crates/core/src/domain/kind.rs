//! The domains, and their names in a snapshot.

/// A kind of memory that has books of its own, on one device. Domains overlap, so their figures can't be added up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Domain {
    /// Blocks from malloc and its relatives.
    Heap,
    /// Blocks from PyTorch's caching allocator, on the GPU with this index.
    Torch(u32),
    /// PyTorch's tensors on the CPU.
    TorchCpu,
    /// Blocks from CUDA's runtime or driver, on the GPU with this index if that is known.
    Cuda(Option<u32>),
    /// Memory of the host's that CUDA has locked.
    Pinned,
    /// The pages that the process has touched.
    Resident,
    /// The address ranges that it has mapped.
    Mapped,
}

impl Domain {
    /// Its name, which is the same on every device.
    pub fn name(self) -> &'static str {
        match self {
            Self::Heap => "heap",
            Self::Torch(_) | Self::TorchCpu => "torch",
            Self::Cuda(_) => "cuda",
            Self::Pinned => "pinned",
            Self::Resident => "resident",
            Self::Mapped => "mapped",
        }
    }

    /// Its device as PyTorch writes it, such as `cuda:0`.
    pub fn device(self) -> Option<String> {
        match self {
            Self::Torch(index) | Self::Cuda(Some(index)) => Some(format!("cuda:{index}")),
            Self::TorchCpu => Some("cpu".into()),
            Self::Heap | Self::Cuda(None) | Self::Pinned | Self::Resident | Self::Mapped => None,
        }
    }
}

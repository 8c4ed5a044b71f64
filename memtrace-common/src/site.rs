//! How the programs read the call at a probe site.

use bytemuck::{Pod, Zeroable};

/// What the function at a probe site does. The values of [`Site::role`].
pub mod role {
    /// Returns a new block.
    pub const ALLOCATE: u8 = 1;
    /// Releases a block.
    pub const FREE: u8 = 2;
    /// Replaces a block with another, unless it fails.
    pub const RESIZE: u8 = 3;
    /// Has just refused a request: the site is a `ret` that only failing calls reach.
    pub const REFUSE: u8 = 4;
    /// Is about to return: the site is a `ret` of a function that gets no return probe. With a
    /// [`block`](super::Site::block), it is a last jump to a function that returns that argument.
    pub const RETURN: u8 = 5;
    /// Is reported with its arguments as it is entered, such as those by which PyTorch tells itself what its allocator does.
    /// The site's shape is one of [`report`](crate::record::report).
    pub const REPORT: u8 = 6;
    /// Is called by the recorder to tell of a block that has just been allocated, whose address is in the `out` argument.
    pub const ANNOUNCE: u8 = 7;
    /// Is called by the recorder to wake the daemon.
    pub const WAKE: u8 = 8;
}

/// Whose memory a function hands out. The values of [`Site::domain`].
pub mod domain {
    /// The malloc family's.
    pub const HEAP: u8 = 0;
    /// PyTorch's, for tensors on the CPU.
    pub const TENSOR: u8 = 1;
    /// A device's, through CUDA's runtime.
    pub const RUNTIME: u8 = 2;
    /// A device's, through CUDA's driver.
    pub const DRIVER: u8 = 3;
    /// The host's, locked by CUDA.
    pub const PINNED: u8 = 4;
    /// A device's or the host's, known by a handle of CUDA's driver and not by an address.
    pub const HANDLE: u8 = 5;

    /// The layer of allocators that `domain` is in. Those in one layer call each other,
    /// and only the outermost call counts. All of CUDA's are one layer.
    #[inline(always)]
    pub fn layer(domain: u8) -> usize {
        domain.min(RUNTIME) as usize
    }

    /// How many layers there are.
    pub const LAYERS: usize = 3;
}

/// How the calls that don't fit the usual pattern are read. The values of [`Site::shape`].
pub mod shape {
    /// The usual pattern.
    pub const PLAIN: u8 = 0;
    /// The size argument points to where the size of a row will be stored.
    pub const PITCHED: u8 = 1;
    /// cudaMalloc3D: a row's size follows the stored pointer, and the height and depth are in a structure.
    pub const VOLUME: u8 = 2;
    /// The `out` argument is the block itself, which the caller already has.
    pub const REGISTERED: u8 = 3;
    /// cuMemCreate: the count argument points to properties that name the location.
    pub const HANDLE: u8 = 4;
    /// xallocx: the block stays where it is, and the result is its new size.
    pub const IN_PLACE: u8 = 6;
    /// The block is as long as the string that it holds on return.
    pub const STRING: u8 = 7;
    /// A flag: nothing is allocated, and the other bits are one of [`report`](crate::record::report). That is sent if the
    /// call succeeds, with the size, the count and `out`, and then the two words that are stored at `out`.
    pub const TELLS: u8 = 1 << 7;
}

/// Flags for how a site is probed and counted. The bits of [`Site::manner`].
pub mod manner {
    /// The return is seen at the function's `ret` instructions, so that its stack is left alone.
    pub const BY_RET: u8 = 1;
    /// An exception can leave the function without a return. Its call may then look open when it is not, so no
    /// later call is treated as nested in it.
    pub const THROWS: u8 = 1 << 1;
    /// The kernel has to single-step the probed instruction.
    pub const STEPPED: u8 = 1 << 2;
    /// Only blocks above [`LARGEST_CACHED`](super::LARGEST_CACHED) count, since smaller ones can come and go unseen.
    pub const LARGE_ONLY: u8 = 1 << 3;
}

/// The largest block that jemalloc's fast paths handle, with pages of 4 KiB.
pub const LARGEST_CACHED: u64 = 14 << 10;

/// The index of an argument that a function lacks. The programs read it as 0.
pub const NO_ARGUMENT: u8 = 7;

/// How to read the call at a probe site. Arguments are numbered from 0.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Site {
    /// One of [`role`].
    pub role: u8,
    /// The argument that holds the size.
    pub size: u8,
    /// The argument that the size is multiplied by.
    pub count: u8,
    /// The argument that holds the block to release.
    pub block: u8,
    /// The argument through which the new block is returned. The function's result is then a status.
    pub out: u8,
    /// Bits from [`manner`].
    pub manner: u8,
    /// One of [`domain`].
    pub domain: u8,
    /// One of [`shape`].
    pub shape: u8,
}

/// The key of a [`Site`]. A program knows the address that it was called for and the cookie of its perf
/// event, but not where the file is mapped; the offset within the page is the same either way.
#[inline(always)]
pub const fn site_key(cookie: u64, address: u64) -> u64 {
    cookie << 12 | address & 0xfff
}

/// One instruction to probe.
#[derive(Clone, Copy, Debug)]
pub struct ProbeSite {
    /// Where it is.
    pub file_offset: u64,
    /// How to read the call there.
    pub site: Site,
}

impl Site {
    /// Whether the function returns a block.
    pub fn has_result(self) -> bool {
        matches!(self.role, role::ALLOCATE | role::RESIZE)
    }

    /// Whether a return probe is needed to see that block.
    pub fn needs_return_probe(self) -> bool {
        self.has_result() && self.manner & manner::BY_RET == 0
    }
}

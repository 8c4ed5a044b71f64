//! Keys and values of the maps that both the programs and the daemon touch.

use bytemuck::{Pod, Zeroable};

use crate::{
    hash::{SEED, mix},
    python::Loaded,
};

/// The most processes that can be followed at once.
pub const MAX_PROCESSES: u32 = 65_536;

/// The most threads that can have allocated and still be alive.
pub const MAX_THREADS: u32 = 131_072;

/// The highest CPU number, plus one, that can have a ring.
pub const MAX_CPUS: usize = 4096;

/// Set in the ids that the daemon makes up, so that they never meet the ones that the kernel counts out.
pub const DAEMON_ID_BIT: u64 = 1 << 63;

/// A followed process, by pid. Being in this map is what "followed" means to the programs.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Process {
    /// Names one run of one program. Pids are reused and survive exec; this is not and does not.
    pub image: u64,
    /// The image whose books take this process's allocations: its parent's, if it shares that memory.
    pub books: u64,
    /// Names the present layout of its code. Every new executable mapping changes it.
    pub space: u64,
    /// When it was forked, or 0 if the daemon found it running.
    pub forked_at: u64,
    /// The tree that it belongs to, as the daemon numbers them.
    pub tree: u64,
    /// Its Python interpreter, if that was known when it was mapped.
    pub python: Loaded,
}

/// Indexes into the map of counters.
pub mod counter {
    /// The last id that was given to an image or a space.
    pub const LAST_ID: u32 = 0;
    /// Events that were dropped, for any reason, in any process.
    pub const LOST: u32 = 1;
    /// The daemon raises this to have every stack and code object sent again.
    pub const SENT_EPOCH: u32 = 2;
    /// The size of the map.
    pub const COUNT: u32 = 3;
}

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
    /// Is told of something by PyTorch. The site's shape is one of [`report`](crate::record::report).
    pub const REPORT: u8 = 6;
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

    /// The domains in one layer call each other, and only the outermost call counts. All of CUDA's are one layer.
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
    /// cudaMalloc3D: a row's size follows the stored pointer, and the height and depth are on the stack.
    pub const VOLUME: u8 = 2;
    /// The `out` argument is the block itself, which the caller already has.
    pub const REGISTERED: u8 = 3;
    /// cuMemCreate: the count argument points to properties that name the device.
    pub const HANDLE: u8 = 4;
    /// cudaSetDevice: nothing is allocated, and the size argument is the device.
    pub const SELECTS_DEVICE: u8 = 5;
}

/// Stands where a function has no such argument.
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
    /// Not 0 if the return is seen at the function's `ret` instructions, so that its stack is left alone.
    pub by_ret: u8,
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

/// What tells one file's contents from another's, in terms that the kernel and `stat` agree on.
///
/// The device is left out, and the inode number cut short, because overlayfs shows `stat` other values than
/// those of the file that is really mapped.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct FileStamp {
    /// Length in bytes.
    pub size: u64,
    /// Time of the last change to the contents: seconds.
    pub modified_seconds: u64,
    /// Time of the last change to the contents: nanoseconds.
    pub modified_nanoseconds: u32,
    /// The low half of the inode number.
    pub inode: u32,
    /// Time of the last change of any kind, in nanoseconds. Unlike the other time, nobody can set it back.
    pub changed: u64,
}

impl FileStamp {
    /// Stands for the vDSO, which is no file but is the same in every 64-bit process.
    pub const VDSO: Self =
        Self { size: u64::MAX, modified_seconds: 0, modified_nanoseconds: 0, inode: 0, changed: 0 };

    /// The hash under which this file's unwind rules are kept.
    #[inline(always)]
    pub const fn key(&self) -> u64 {
        let rest = (self.modified_nanoseconds as u64) << 32 | self.inode as u64;
        mix(mix(mix(mix(SEED, self.size), self.modified_seconds), rest), self.changed)
    }

    /// The part that renaming or deleting the file leaves as it is.
    pub const fn lasting(self) -> Self {
        Self { changed: 0, ..self }
    }
}

macro_rules! kernel_offsets {
    ($($field:ident = $type:literal $($path:literal)|+,)*) => {
        /// Where the running kernel keeps the fields that the programs read. Rust emits no CO-RE relocations,
        /// so the daemon looks these up in the kernel's BTF.
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Pod, Zeroable)]
        pub struct KernelOffsets {
            $(#[doc = concat!("A field of `struct ", $type, "`.")] pub $field: u32,)*
        }

        impl KernelOffsets {
            /// All zero, as the programs are compiled.
            pub const UNSET: Self = Self { $($field: 0,)* };

            /// Asks `find` for each field, given its struct and the paths that it has had in different kernels.
            pub fn resolve<E>(mut find: impl FnMut(&str, &[&str]) -> Result<u32, E>) -> Result<Self, E> {
                Ok(Self { $($field: find($type, &[$($path),+])?,)* })
            }
        }
    };
}

kernel_offsets! {
    task_tgid = "task_struct" "tgid",
    task_mm = "task_struct" "mm",
    task_files = "task_struct" "files",
    task_thread_pointer = "task_struct" "thread.fsbase",
    task_signal = "task_struct" "signal",
    task_exit_code = "task_struct" "exit_code",
    task_uprobes = "task_struct" "utask",
    task_signal_stack = "task_struct" "sas_ss_sp",
    task_signal_stack_size = "task_struct" "sas_ss_size",
    task_perf_context = "task_struct" "perf_event_ctxp.1" | "perf_event_ctxp",
    signal_live = "signal_struct" "live",
    signal_exit_code = "signal_struct" "group_exit_code",
    mm_arg_start = "mm_struct" "arg_start",
    mm_arg_end = "mm_struct" "arg_end",
    mm_start_code = "mm_struct" "start_code",
    mm_end_code = "mm_struct" "end_code",
    mm_vdso = "mm_struct" "context.vdso",
    mm_xol_area = "mm_struct" "uprobes_state.xol_area",
    xol_address = "xol_area" "vaddr",
    uprobes_returns = "uprobe_task" "return_instances",
    return_stack = "return_instance" "stack",
    return_address = "return_instance" "orig_ret_vaddr",
    return_next = "return_instance" "next",
    vma_start = "vm_area_struct" "vm_start",
    vma_end = "vm_area_struct" "vm_end",
    vma_mm = "vm_area_struct" "vm_mm",
    vma_flags = "vm_area_struct" "vm_flags",
    vma_page_offset = "vm_area_struct" "vm_pgoff",
    vma_file = "vm_area_struct" "vm_file",
    files_table = "files_struct" "fdt",
    table_files = "fdtable" "fd",
    file_inode = "file" "f_inode",
    file_mount = "file" "f_path.mnt",
    file_dentry = "file" "f_path.dentry",
    inode_number = "inode" "i_ino",
    inode_size = "inode" "i_size",
    inode_modified_seconds = "inode" "i_mtime_sec" | "__i_mtime.tv_sec" | "i_mtime.tv_sec",
    inode_modified_nanoseconds = "inode" "i_mtime_nsec" | "__i_mtime.tv_nsec" | "i_mtime.tv_nsec",
    inode_changed_seconds = "inode" "i_ctime_sec" | "__i_ctime.tv_sec" | "i_ctime.tv_sec",
    inode_changed_nanoseconds = "inode" "i_ctime_nsec" | "__i_ctime.tv_nsec" | "i_ctime.tv_nsec",
    dentry_parent = "dentry" "d_parent",
    dentry_name = "dentry" "d_name.name",
    mount_public = "mount" "mnt",
    mount_root = "mount" "mnt.mnt_root",
    mount_parent = "mount" "mnt_parent",
    mount_point = "mount" "mnt_mountpoint",
}

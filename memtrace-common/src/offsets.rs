//! The fields of the kernel's structures that the programs read.

use bytemuck::{Pod, Zeroable};

/// Each row is `name = "struct" "path" | "path in other kernels"…`. An empty path makes the field optional, with an
/// offset of 0 where the kernel lacks it.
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
    task_tid = "task_struct" "pid",
    task_last_child = "task_struct" "children.prev",
    task_sibling = "task_struct" "sibling",
    task_mm = "task_struct" "mm",
    task_files = "task_struct" "files",
    task_thread_pointer = "task_struct" "thread.fsbase" | "thread.uw.tp_value",
    task_tid_address = "task_struct" "clear_child_tid",
    task_signal = "task_struct" "signal",
    task_exit_code = "task_struct" "exit_code",
    task_uprobes = "task_struct" "utask",
    task_signal_stack = "task_struct" "sas_ss_sp",
    task_signal_stack_size = "task_struct" "sas_ss_size",
    task_perf_context = "task_struct" "perf_event_ctxp.1" | "perf_event_ctxp",
    task_credentials = "task_struct" "cred",
    credentials_uid = "cred" "uid",
    credentials_effective_uid = "cred" "euid",
    credentials_gid = "cred" "gid",
    credentials_effective_gid = "cred" "egid",
    credentials_capabilities = "cred" "cap_permitted",
    // Whether a process can dump core: from Linux 7.2, and before that in the low bits of `mm_flags`.
    task_exec_state = "task_struct" "exec_state" | "",
    exec_state_dumpable = "task_exec_state" "dumpable" | "",
    mm_flags = "mm_struct" "flags",
    signal_live = "signal_struct" "live",
    signal_exit_code = "signal_struct" "group_exit_code",
    signal_peak_pages = "signal_struct" "maxrss",
    mm_peak_pages = "mm_struct" "hiwater_rss",
    mm_arg_start = "mm_struct" "arg_start",
    mm_arg_end = "mm_struct" "arg_end",
    mm_start_code = "mm_struct" "start_code",
    mm_end_code = "mm_struct" "end_code",
    mm_start_stack = "mm_struct" "start_stack",
    mm_break = "mm_struct" "brk",
    // Where a kernel counts pages in some other way, these are 0, and the daemon makes do with /proc.
    mm_file_pages = "mm_struct" "rss_stat.0.count" | "rss_stat.count.0" | "",
    mm_private_pages = "mm_struct" "rss_stat.1.count" | "rss_stat.count.1" | "",
    mm_shared_pages = "mm_struct" "rss_stat.3.count" | "rss_stat.count.3" | "",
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
    vma_family = "vm_area_struct" "anon_vma" | "",
    family_parent = "anon_vma" "parent" | "",
    family_children = "anon_vma" "num_children" | "",
    files_table = "files_struct" "fdt",
    table_files = "fdtable" "fd",
    file_inode = "file" "f_inode",
    file_mount = "file" "f_path.mnt",
    file_dentry = "file" "f_path.dentry",
    inode_number = "inode" "i_ino",
    inode_device = "inode" "i_rdev",
    inode_file_system = "inode" "i_sb",
    file_system_magic = "super_block" "s_magic",
    inode_size = "inode" "i_size",
    inode_modified_seconds = "inode" "i_mtime_sec" | "__i_mtime.tv_sec" | "i_mtime.tv_sec",
    inode_modified_nanoseconds = "inode" "i_mtime_nsec" | "__i_mtime.tv_nsec" | "i_mtime.tv_nsec",
    inode_changed_seconds = "inode" "i_ctime_sec" | "__i_ctime.tv_sec" | "i_ctime.tv_sec",
    inode_changed_nanoseconds = "inode" "i_ctime_nsec" | "__i_ctime.tv_nsec" | "i_ctime.tv_nsec",
    // Only needed where tracepoints can be preempted.
    new_task_tid = "trace_event_raw_task_newtask" "pid" | "",
    new_task_flags = "trace_event_raw_task_newtask" "clone_flags" | "",
    exec_old_tid = "trace_event_raw_sched_process_exec" "old_pid" | "",
    new_page_number = "trace_event_raw_mm_page_alloc" "pfn" | "",
    new_page_order = "trace_event_raw_mm_page_alloc" "order" | "",
    new_page_flags = "trace_event_raw_mm_page_alloc" "gfp_flags" | "",
    dentry_parent = "dentry" "d_parent",
    dentry_name = "dentry" "d_name.name",
    mount_public = "mount" "mnt",
    mount_root = "mount" "mnt.mnt_root",
    mount_parent = "mount" "mnt_parent",
    mount_point = "mount" "mnt_mountpoint",
}

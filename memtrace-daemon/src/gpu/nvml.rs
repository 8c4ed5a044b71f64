//! Asking NVML, the library behind nvidia-smi, for the machine's GPUs and what each process holds on them.
//!
//! NVML makes no CUDA context, and so takes none of a GPU's memory. It is shut down after each reading, since its open
//! devices would stand in the way of a GPU's reset. A sick GPU can block it for good, so it runs on a thread of its own.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    ptr,
    sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError},
    thread,
    time::{Duration, Instant},
};

use tracing::{debug, warn};

const SUCCESS: c_int = 0;
const INSUFFICIENT_SIZE: c_int = 7;
/// `NVML_VALUE_NOT_AVAILABLE`.
const NOT_AVAILABLE: u64 = u64::MAX;
/// `NVML_DEVICE_UUID_V2_BUFFER_SIZE`.
const UUID_SIZE: usize = 96;

/// A scrape reuses a reading for this many times as long as it took.
const REUSE_FACTOR: u32 = 20;

/// How long after a reading has begun it is still waited for.
const PATIENCE: Duration = Duration::from_secs(2);

/// One of the machine's GPUs.
#[derive(Clone, Debug)]
pub struct PhysicalGpu {
    pub index: u32,
    pub uuid: String,
    /// The pid of each process that has a context on it, and its bytes. Under MIG a pid can come up twice.
    pub users: Vec<(u32, u64)>,
}

/// `nvmlProcessInfo_v2_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct ProcessInfo {
    pid: c_uint,
    used_gpu_memory: u64,
    gpu_instance_id: c_uint,
    compute_instance_id: c_uint,
}

type Device = *mut c_void;

/// The functions, as nvml.h declares them.
struct Library {
    init: unsafe extern "C" fn() -> c_int,
    shut_down: unsafe extern "C" fn() -> c_int,
    count: unsafe extern "C" fn(*mut c_uint) -> c_int,
    device: unsafe extern "C" fn(c_uint, *mut Device) -> c_int,
    uuid: unsafe extern "C" fn(Device, *mut c_char, c_uint) -> c_int,
    processes: unsafe extern "C" fn(Device, *mut c_uint, *mut ProcessInfo) -> c_int,
}

/// # Safety
///
/// `library` must be open, and `F` the type of a pointer to its function `name`.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Option<F> {
    // SAFETY: the caller has promised that.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

impl Library {
    /// It comes from the daemon's own search path, never from a traced process's, and stays loaded.
    fn get() -> Option<&'static Self> {
        static LOADED: OnceLock<Library> = OnceLock::new();
        LOADED.get().or_else(|| Self::load().map(|library| LOADED.get_or_init(|| library)))
    }

    fn load() -> Option<Self> {
        // SAFETY: each name is that of a function with its field's type.
        unsafe {
            let library = libc::dlopen(c"libnvidia-ml.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            if library.is_null() {
                debug!("there is no libnvidia-ml.so.1, so GPUs have no figures from the driver");
                return None;
            }
            Some(Self {
                init: function(library, c"nvmlInit_v2")?,
                shut_down: function(library, c"nvmlShutdown")?,
                count: function(library, c"nvmlDeviceGetCount_v2")?,
                device: function(library, c"nvmlDeviceGetHandleByIndex_v2")?,
                uuid: function(library, c"nvmlDeviceGetUUID")?,
                // Early drivers of series 535 write longer entries for `_v3`.
                processes: function(library, c"nvmlDeviceGetComputeRunningProcesses_v2")
                    .or_else(|| function(library, c"nvmlDeviceGetComputeRunningProcesses_v3"))?,
            })
        }
    }

    fn read(&self) -> Vec<PhysicalGpu> {
        // SAFETY: it takes no argument, and counts its calls.
        let status = unsafe { (self.init)() };
        if status != SUCCESS {
            debug!("NVML does not start (error {status}), so GPUs have no figures from the driver");
            return Vec::new();
        }
        let mut count = 0;
        // SAFETY: NVML has started, and only writes the count.
        unsafe { (self.count)(&mut count) };
        let gpus = (0..count).filter_map(|index| self.gpu(index)).collect();
        // SAFETY: no device is used after this.
        unsafe { (self.shut_down)() };
        gpus
    }

    /// `None` if it is lost, or not ours to see.
    fn gpu(&self, index: u32) -> Option<PhysicalGpu> {
        let mut device = ptr::null_mut();
        let mut uuid = [0; UUID_SIZE];
        // SAFETY: NVML has started, and is given the size of the buffer.
        let is_found = unsafe {
            (self.device)(index, &mut device) == SUCCESS
                && (self.uuid)(device, uuid.as_mut_ptr().cast(), UUID_SIZE as c_uint) == SUCCESS
        };
        let uuid = CStr::from_bytes_until_nul(&uuid).ok().filter(|_| is_found)?;
        Some(PhysicalGpu { index, uuid: uuid.to_string_lossy().into(), users: self.users(device) })
    }

    fn users(&self, device: Device) -> Vec<(u32, u64)> {
        for room in [64, 4096] {
            // With room for such longer entries too.
            let mut list = vec![ProcessInfo::default(); 2 * room];
            let mut count = room as c_uint;
            // SAFETY: the list has room for `count` entries.
            match unsafe { (self.processes)(device, &mut count, list.as_mut_ptr()) } {
                SUCCESS => {
                    let known =
                        list.iter().take(count as usize).filter(|it| it.used_gpu_memory != NOT_AVAILABLE);
                    return known.map(|it| (it.pid, it.used_gpu_memory)).collect();
                }
                INSUFFICIENT_SIZE => {}
                _ => break,
            }
        }
        Vec::new()
    }
}

#[derive(Default)]
struct Reading {
    gpus: Vec<PhysicalGpu>,
    /// Until when a scrape may reuse it.
    until: Option<Instant>,
    /// When the next one began, if that is under way.
    busy_since: Option<Instant>,
    has_warned: bool,
}

/// Keeps the last reading.
#[derive(Default)]
pub struct Nvml {
    last: Mutex<Reading>,
    has_read: Condvar,
}

impl Nvml {
    fn last(&self) -> MutexGuard<'_, Reading> {
        self.last.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_reading(&self, start: Instant) {
        let gpus = Library::get().map(Library::read).unwrap_or_default();
        let mut last = self.last();
        last.gpus = gpus;
        last.until = Some(Instant::now() + start.elapsed() * REUSE_FACTOR);
        last.busy_since = None;
        self.has_read.notify_all();
    }

    /// The GPUs as they are now. There are none if NVML is missing or fails, and they have no users if it is too slow.
    pub fn read(self: &Arc<Self>) -> Vec<PhysicalGpu> {
        let mut last = self.last();
        let start = last.busy_since.unwrap_or_else(Instant::now);
        if last.busy_since.is_none() {
            let this = self.clone();
            if thread::Builder::new().name("nvml".into()).spawn(move || this.take_reading(start)).is_err() {
                return Vec::new();
            }
            last.busy_since = Some(start);
        }
        let left = PATIENCE.saturating_sub(start.elapsed());
        let waited = self.has_read.wait_timeout_while(last, left, |it| it.busy_since == Some(start));
        let (mut last, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if last.busy_since != Some(start) {
            return last.gpus.clone();
        }
        if !std::mem::replace(&mut last.has_warned, true) {
            warn!("NVML has not answered in {PATIENCE:?}, so GPUs have no figures from the driver meanwhile");
        }
        drop(last);
        self.remembered()
    }

    /// The same, or as they were a moment ago.
    pub fn read_sparingly(self: &Arc<Self>) -> Vec<PhysicalGpu> {
        let recent = Some(self.last()).filter(|it| Some(Instant::now()) < it.until).map(|it| it.gpus.clone());
        recent.unwrap_or_else(|| self.read())
    }

    /// The GPUs of the last reading, without their users. NVML can take seconds to wake one that nobody uses.
    pub fn remembered(&self) -> Vec<PhysicalGpu> {
        self.last().gpus.iter().map(|gpu| PhysicalGpu { users: Vec::new(), ..gpu.clone() }).collect()
    }
}

//! Which device a thread's calls to CUDA go to. The driver keeps a stack of contexts for each thread, and the one on top
//! decides, for the runtime too.

/// No library nests its contexts deeper. Beyond this, the outermost are forgotten.
const MAX_DEPTH: usize = 16;

/// One entry of a thread's stack.
#[derive(Clone, Copy)]
pub struct Context {
    /// The driver's `CUcontext`, unless the runtime has chosen it out of our sight.
    pub handle: Option<u64>,
    /// `None` if the context is older than the trace.
    pub device: Option<u32>,
}

/// The part of a thread's stack that we have seen.
#[derive(Default)]
pub struct ContextStack {
    contexts: Vec<Context>,
    /// What the thread has passed to cudaSetDevice.
    selected: Option<u32>,
}

impl ContextStack {
    pub fn push(&mut self, context: Context) {
        if self.contexts.len() == MAX_DEPTH {
            self.contexts.remove(0);
        }
        self.contexts.push(context);
    }

    pub fn pop(&mut self) {
        self.contexts.pop();
    }

    /// Replaces the top.
    pub fn set(&mut self, context: Context) {
        self.pop();
        self.push(context);
    }

    /// cudaSetDevice, which makes that device's primary context the current one.
    pub fn select(&mut self, device: u32) {
        self.selected = Some(device);
        self.set(Context { handle: None, device: Some(device) });
    }

    /// A context that is destroyed is popped, if it is the current one.
    pub fn destroy(&mut self, handle: u64) {
        self.contexts.pop_if(|top| top.handle == Some(handle));
    }

    /// The device of a call to the driver.
    pub fn of_driver(&self) -> Option<u32> {
        self.contexts.last()?.device
    }

    /// The device of a call to the runtime. With no context, that is the one that was selected, or at first device 0.
    pub fn of_runtime(&self, seen_from_start: bool) -> Option<u32> {
        match self.contexts.last() {
            Some(Context { device: Some(device), .. }) => Some(*device),
            // Had we seen all calls, such a context could only be one that the runtime has got by a private way.
            Some(_) if !seen_from_start => None,
            _ => self.selected.or(seen_from_start.then_some(0)),
        }
    }
}

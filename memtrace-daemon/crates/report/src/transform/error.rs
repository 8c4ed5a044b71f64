//! Why a report can't be made.

/// The snapshots don't have what was asked for. The message says what to do, in terms of memtracectl's options.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(#[from] Reason);

impl Error {
    /// Whether a time was asked for that the trace doesn't cover.
    pub fn is_outside_trace(&self) -> bool {
        matches!(self.0, Reason::OutsideTrace { .. })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Reason {
    #[error("process {0} is not in the snapshot. Leave out --pid to see those that are")]
    NoSuchProcess(u32),
    #[error("that host or pod has no such process. Leave out --pid to see those that it has")]
    NoSuchProcessOnHost,
    /// `what` is "host", "pod", "domain" or "device".
    #[error("the snapshot has no {what} \"{asked}\". It has: {found}{hint}")]
    NoSuchName { what: &'static str, asked: String, found: String, hint: &'static str },
    #[error(
        "the chosen processes have no such domain or device. Leave out --domain and --device to see theirs"
    )]
    NoSuchDomainInProcesses,
    #[error("{0}")]
    UnclearTime(String),
    #[error("{asked} is outside the trace, which runs from {from} to {to}")]
    OutsideTrace { asked: String, from: String, to: String },
    #[error("the window ends at {to}, before it starts at {from}")]
    Backwards { from: String, to: String },
    #[error("none of the chosen processes was running at that time")]
    NobodyRan,
    #[error("there is no limit to check")]
    NoLimit,
    #[error("an increase needs a baseline")]
    NoBaseline,
    #[error("the baseline is of another run, in which --pid means nothing. Choose the code with --match")]
    PidInOtherRun,
    #[error("in the baseline: {0}")]
    InBaseline(Box<Error>),
    #[error("no stack has a frame that matches \"{0}\"")]
    NoMatch(String),
    #[error("--own \"{0}\" matches no frame. It is tried on each function, file:line and module")]
    NoOwnCode(String),
    #[error("this format shows each process's own addresses. Leave out --merge-workers")]
    CannotMergeWorkers,
    #[error(
        "{first} and {second} both hold process {pid} of one trace, which would count twice. \
         Give the later one, or compare them with `memtracectl diff`"
    )]
    ProcessInTwoFiles { first: String, second: String, pid: u32 },
    #[error("{0} was saved for a window, and can't be merged with a whole trace")]
    WindowAmongWholes(String),
    #[error("only one of the two has the heap. Compare another --domain, such as resident")]
    HeapOnOneSide,
    #[error(
        "no process has used PyTorch's CUDA allocator in this trace, so there is nothing to write in its format{hint}"
    )]
    NoTorchProcess { hint: &'static str },
    #[error(
        "PyTorch's events no longer reach back to the end of that window, so its segments and blocks are not known"
    )]
    TorchEventsDropped,
    #[error("PyTorch's format holds one process. Choose with --pid: {}", .0.join(", "))]
    SeveralTorchProcesses(Vec<String>),
}

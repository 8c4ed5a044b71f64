//! Why a report can't be made.

/// The snapshots don't have what was asked for. The message says what to do, in terms of memtracectl's options.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(#[from] Reason);

#[derive(Debug, thiserror::Error)]
pub enum Reason {
    #[error("process {0} is not in the snapshot. Leave out --pid to see those that are")]
    NoSuchProcess(u32),
    #[error("that host has no such process. Leave out --pid to see those that it has")]
    NoSuchProcessOnHost,
    /// `what` is "host", "domain" or "device".
    #[error("the snapshot has no {what} \"{asked}\". It has: {found}{hint}")]
    NoSuchName { what: &'static str, asked: String, found: String, hint: &'static str },
    #[error(
        "the chosen processes have no such domain or device. Leave out --domain and --device to see theirs"
    )]
    NoSuchDomainInProcesses,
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
    #[error("only one of the two has the heap. Compare another --domain, such as resident")]
    HeapOnOneSide,
    #[error(
        "no process has used PyTorch's CUDA allocator in this trace, so there is nothing to write in its format{hint}"
    )]
    NoTorchProcess { hint: &'static str },
    #[error("PyTorch's format holds one process. Choose with --pid: {}", .0.join(", "))]
    SeveralTorchProcesses(Vec<String>),
}

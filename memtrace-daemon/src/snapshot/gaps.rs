//! How each gap, and each note, is put to the user.

use memtrace_common::{maps::Loss, site::LARGEST_CACHED};
use memtrace_core::{
    HeapMode,
    process::{Gap, OutsideHeap},
};
use memtrace_proto as proto;
use memtrace_report::units::{bytes, count};

pub fn describe(gap: &Gap) -> proto::Gap {
    proto::Gap { kind: gap.kind().into(), detail: detail(gap) }
}

fn detail(gap: &Gap) -> String {
    match gap {
        Gap::AttachedLate => "it was already running when it was first followed; what it allocated before is not counted".into(),
        Gap::ProbesDropped => {
            "the kernel took the probes off when it ran a set-uid program; calls made before they were put back \
             are not counted"
                .into()
        }
        Gap::ProbesRefused(error) => format!("the probes could not be put on it ({error}); its heap is not counted"),
        Gap::OutranProbes => "its ancestors came and went too fast to be given the probes of a new allocator".into(),
        Gap::UnreliableKernel => {
            "a relative exited just after it started, which before Linux 6.12 can take its probes off for a moment; \
             some of its calls may not be counted".into()
        }
        Gap::Unfollowed => "it is no longer followed; its figures are from the moment that tracing stopped".into(),
        Gap::DaemonFailed => "memtraced has failed; the figures are from that moment, and may be wrong".into(),
        Gap::Unseen => "some of PyTorch's blocks are older than the trace; they are in its totals, with no stacks".into(),
        Gap::TorchWithoutTrace => {
            "this PyTorch has no allocator trace (it came in 2.2), so segments are taken from cudaMalloc, \
             expandable ones are missing, and blocks that wait for a stream count as free".into()
        }
        Gap::TorchBypassed => {
            "PyTorch is not using its caching allocator, as with backend:cudaMallocAsync, \
             so its tensors show only in the cuda domain".into()
        }
        Gap::HeapOff => "the heap is not traced (--heap off)".into(),
        Gap::HeapStarted => "its heap was turned on as it ran; what it allocated before that is not counted".into(),
        Gap::HeapStopped => "its heap is no longer traced; those figures are from the moment that tracing stopped".into(),
        Gap::OverBudget(HeapMode::Off) => "its probes cost more than --max-overhead, so its heap was turned off".into(),
        Gap::OverBudget(_) => "its probes cost more than --max-overhead, so its heap has been sampled since".into(),
        Gap::StacksShed => {
            "the daemon was near --max-memory, so stacks that held nothing, then or at the peak, were summed into one".into()
        }
        Gap::UnfollowedForMemory => {
            "the daemon was near --max-memory, so it is no longer followed, and nor is what it starts".into()
        }
        Gap::DebugInfoTooLarge(path) => {
            format!("the debug information of {path} would not fit in --max-memory, so its frames have no lines")
        }
        Gap::HeapOffForMemory => "the daemon was near --max-memory, so its heap was turned off".into(),
        Gap::StacksMerged => {
            "its smallest stacks were merged into their callers, to stay within the daemon's limits; \
             the totals are exact".into()
        }
        Gap::Is32Bit => "it is a 32-bit program, so none of its memory is counted".into(),
        Gap::NoFaults(why) => format!("its resident pages are not counted: {why}"),
        Gap::PerfMapRefused(name, why) => format!("/tmp/{name} is not used, so its JIT frames have no names: {why}"),
        Gap::LostEvents(cause, lost) => {
            format!("{} lost, so its figures may be too high or too low: {}", count(*lost, "event", "events"), explain(*cause))
        }
        Gap::SkippedRuns(runs) => format!(
            "while it ran, the kernel skipped the probes for {} on this machine, because another task was \
             preempted in them; it may lack a child, a mapping or some pages",
            count(*runs, "event", "events")
        ),
        Gap::LostLifecycle => "the record of its start or its end was among the events that were lost".into(),
        Gap::TruncatedStacks(cut, calls) => {
            let calls = count(*calls, "call or page fault has", "calls or page faults have");
            format!("{calls} an incomplete stack: {}", cut.reason())
        }
        Gap::ProbedLate(path) => {
            format!("the allocator in {path} was probed a moment after it was loaded; any calls before that are not counted")
        }
        Gap::NotYetProbed(path) => format!("the allocator in {path} had not been probed yet, so its calls are not counted"),
        Gap::NotInspected(path) => format!("{path} could not be read in time, so any allocator in it is not counted"),
        Gap::MappingMissed => "some of its code could not be looked up, so any allocator in that is not counted".into(),
        Gap::WaitingForFile => "one of its files does not answer, so its figures are up to ten seconds old".into(),
        Gap::OnlyLargeBlocks(path) => format!(
            "blocks of up to {} from the jemalloc in {path} are not counted, because its fast paths are inlined. \
             The resident domain has their pages",
            bytes(LARGEST_CACHED)
        ),
        Gap::AllocatorNotProbed(path, why) => format!("calls to the allocator in {path} are not counted: {why}"),
        Gap::Written(path) => {
            format!("{path} was opened for writing, so its probes were taken off; calls in that time are not counted")
        }
        Gap::RingsDamaged => "it has overwritten its recorder's memory, so its heap may be too high or too low".into(),
        Gap::OtherRecorder => {
            "it was launched with --fast by another memtraced; for as long as that one traces it, most of its calls are \
             not counted here".into()
        }
        Gap::NoAllocator => {
            "it has no malloc with symbols, so its heap is not counted; the resident domain has its pages".into()
        }
        Gap::PythonUnreadable(path, why) => format!("the Python in {path} can't be read, so its code has only native frames: {why}"),
        Gap::UnreadableFile(path) => {
            format!("{path} could not be read in time or has been overwritten, so its frames have no names")
        }
    }
}

fn explain(cause: Loss) -> &'static str {
    match cause {
        Loss::RingFull => "the daemon fell behind; a larger --ring-size helps",
        Loss::MappingDropped => "the daemon fell behind as it loaded code; a larger --ring-size helps",
        Loss::NoThreadState => "too many threads are traced, or the kernel had no memory for another",
        Loss::SamplesFull => "too many sampled blocks are live; a larger --sample-interval helps",
        Loss::ProcessesFull => "too many processes are followed, so some of its children are not",
        Loss::Unreadable => "the result of a call could not be read",
        Loss::RecorderFull => "the daemon was stopped, or too far behind its recorder",
        Loss::Skipped => "the kernel skipped a probe, because another task was preempted in it",
    }
}

pub fn outside_heap_note(outside: &OutsideHeap) -> proto::Note {
    let module = outside
        .module
        .as_ref()
        .map(|(path, size)| format!(", and {path} first touched ~{} of that", bytes(*size)));
    let detail = format!(
        "its pages have grown by ~{} at their peak. ~{} is in no block of the heap{}. That is memory that it maps \
         itself, or an allocator's that is not counted. --domain resident shows the stacks",
        bytes(outside.resident),
        bytes(outside.size),
        module.unwrap_or_default()
    );
    proto::Note { kind: "outside_heap".into(), detail }
}

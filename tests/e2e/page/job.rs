//! A made-up training job that has ended, with all that can bury its answer: wrappers, helpers and deep library stacks.

use memtrace_proto::{detail::Kind, footprint::Bound, process::State, *};

use super::{HOSTILE, MIB};

const SECOND: u64 = 1_000_000_000;
const LIBRARY: &str = "/srv/venv/lib/python3.11/site-packages/torch/nn/functional.py";
const TRAIN: &str = "/srv/app/train.py";
const TRAINER: usize = 31;
/// The three workers come last. The last of them has a GPU, and ran out of its memory.
const WORKERS: [usize; 3] = [72, 73, 74];

fn python(function: &str, file: &str, line: u32) -> Frame {
    Frame {
        kind: frame::Kind::Python.into(),
        function: Some(function.into()),
        file: Some(file.into()),
        line: Some(line),
        ..Frame::default()
    }
}

/// One of the user's lines, with 30 frames of a library inside it and 25 between it and `main`.
fn deep_stack(own: Frame) -> Vec<Frame> {
    let library =
        |name: &'static str, count| (1..=count).map(move |n| python(&format!("{name}_{n}"), LIBRARY, n));
    library("inner", 30).chain([own]).chain(library("outer", 25)).chain([python("main", TRAIN, 90)]).collect()
}

fn leak_stack() -> Vec<Frame> {
    let file = "/srv/app/a_module_with_a_name_that_is_far_too_long_for_any_column_of_a_narrow_table.py";
    deep_stack(python("RequestHistory.remember_every_request_for_the_audit_trail", file, 1234))
}

fn gap(kind: &str, detail: &str) -> Gap {
    Gap { kind: kind.into(), detail: detail.into() }
}

fn level(bytes: u64) -> Option<Timeline> {
    Some(Timeline { interval_ns: SECOND, start_ns: vec![0], max_bytes: vec![bytes], end_bytes: vec![bytes] })
}

struct Job(Snapshot);

impl Job {
    /// Its pid is 1000 more than its index.
    fn add_process(&mut self, parent: Option<usize>, command: &str) {
        let index = self.0.processes.len();
        self.0.processes.push(Process {
            id: index as u64 + 1,
            parent_id: parent.map_or(0, |it| it as u64 + 1),
            pid: index as u32 + 1000,
            command: command.split(' ').map(Into::into).collect(),
            state: State::Exited.into(),
            exit_code: Some(0),
            ended_ns: Some(60 * SECOND),
            gaps: vec![gap("heap_off", "the heap is not traced (--heap off)")],
            ..Process::default()
        });
    }

    fn add_stack(&mut self, frames: Vec<Frame>) -> u32 {
        let Snapshot { frames: all, stacks, .. } = &mut self.0;
        let index = |frame| {
            all.iter().position(|it| *it == frame).unwrap_or_else(|| {
                all.push(frame);
                all.len() - 1
            }) as u32
        };
        stacks.push(Stack { frames: frames.into_iter().map(index).collect(), ..Stack::default() });
        stacks.len() as u32 - 1
    }

    /// Adds to `resident` or, with no `kind`, to `torch`. Returns the index of the stack.
    fn hold(&mut self, process: usize, kind: &str, frames: Vec<Frame>, live: u64, peak: u64) -> u32 {
        let stack = self.add_stack(frames);
        let domain = usize::from(kind.is_empty());
        let domains = &mut self.0.processes[process].domains;
        if domains.len() == domain {
            let device = kind.is_empty().then(|| "cuda:0".into());
            domains.push(Domain { name: ["resident", "torch"][domain].into(), device, ..Domain::default() });
        }
        let total = domains[domain].counters.get_or_insert_default();
        total.live_bytes += live;
        total.peak_bytes += peak;
        domains[domain].timeline = level(total.peak_bytes);
        self.0.usages.push(Usage {
            process: process as u32,
            domain: domain as u32,
            stack,
            kind: kind.into(),
            counters: Some(Counters { live_bytes: live, peak_bytes: peak, ..Counters::default() }),
            timeline: level(peak),
            ..Usage::default()
        });
        stack
    }

    fn add_gpu(&mut self, process: usize) {
        let mut tensors =
            |name, line, size| self.hold(process, "", deep_stack(python(name, TRAIN, line)), size, size);
        let weights = tensors("weights", 10, 400 * MIB);
        let activations = tensors("activations", 20, 200 * MIB);
        let domain = &mut self.0.processes[process].domains[1];
        domain.reserved_bytes = Some(800 * MIB);
        domain.pool = Some(Pool { reported_bytes: 600 * MIB, free_bytes: 200 * MIB, ..Pool::default() });
        let detail = |kind: Kind, stack, address, size| Detail {
            process: process as u32,
            domain: 1,
            kind: kind.into(),
            stack,
            address: address * MIB,
            size: size * MIB,
            ..Detail::default()
        };
        for start in (0..100).map(|segment| 8 * segment) {
            self.0.details.push(detail(Kind::Segment, None, start, 8));
            self.0.details.push(detail(Kind::Block, Some(weights), start, 4));
            self.0.details.push(detail(Kind::Block, Some(activations), start + 4, 2));
        }
        self.0.details.push(detail(Kind::Error, Some(activations), 0, 900));
    }

    fn add_footprint(&mut self, process: usize) {
        self.0.processes[process].peak_rss_bytes = Some(512 * MIB);
        self.0.processes[process].footprint = Some(Footprint {
            rss_bytes: 430 * MIB,
            heap_live_bytes: Some(21 * MIB),
            heap_untouched_bound: Bound::Estimate.into(),
            allocator_unused_bytes: 100 * MIB,
            allocator_unused_bound: Bound::AtLeast.into(),
            pinned_bytes: Some(90 * MIB),
            inherited_bytes: 309 * MIB,
            ..Footprint::default()
        });
        let stack = Some(self.add_stack(deep_stack(python("open_session", TRAIN, 50))));
        let pin = Detail { process: process as u32, kind: Kind::Pin.into(), stack, ..Detail::default() };
        self.0.details.push(Detail { size: 90 * MIB, requested_size: MIB, count: 4000, ..pin });
    }
}

/// Each worker leaks `leaked` bytes, and nothing else depends on that.
pub fn snapshot(leaked: u64) -> Snapshot {
    let info = Info { taken_ns: 60 * SECOND, ..Info::default() };
    let mut job = Job(Snapshot { info: Some(info), ..Snapshot::default() });
    job.add_process(None, "bash start.sh");
    (1..TRAINER).for_each(|n| job.add_process(Some(0), if n == 1 { "ldconfig -p" } else { "sed 1d" }));
    job.0.processes[1].gaps.push(gap("no_symbols", "ldconfig has no symbols"));
    job.add_process(Some(0), "python3 train.py");
    job.0.processes[TRAINER].gaps.push(gap("no_symbols", "libfast.so has no symbols"));
    job.hold(TRAINER, "anonymous", vec![python("load", TRAIN, 5), python("main", TRAIN, 80)], 0, 300 * MIB);
    for process in TRAINER + 1..WORKERS[0] {
        job.add_process(Some(TRAINER), "ffmpeg");
        job.hold(process, "anonymous", vec![python("decode", "/srv/app/video.py", 3)], 0, 10 * MIB);
    }
    for worker in WORKERS {
        job.add_process(Some(TRAINER), "python3 worker.py");
        job.hold(worker, "anonymous", leak_stack(), leaked, leaked);
        job.hold(worker, "anonymous", deep_stack(python("cache", TRAIN, 30)), 20 * MIB, 20 * MIB);
        job.hold(worker, "copied", deep_stack(python("read_names", TRAIN, 40)), 5 * MIB, 5 * MIB);
        job.hold(worker, "anonymous", deep_stack(python("tiny", TRAIN, 60)), 19_200, 19_200);
    }
    job.0.processes[WORKERS[1]].gaps.push(gap("no_symbols", "libslow.so has no symbols"));
    job.add_footprint(WORKERS[0]);
    job.add_gpu(WORKERS[2]);
    job.0
}

/// A leak in all the workers, and a spike in the trainer.
pub fn findings(snapshot: &Snapshot) -> Vec<Finding> {
    let named = |index: usize| ProcessRef { id: snapshot.processes[index].id, ..ProcessRef::default() };
    let leak = Finding {
        kind: "leak".into(),
        processes: WORKERS.map(named).into(),
        text: format!("The workers leak 300 MiB in {HOSTILE}."),
        frames: leak_stack(),
        own_frame: Some(30),
        domain: Some("resident".into()),
        ..Finding::default()
    };
    let spike = Finding {
        kind: "spike".into(),
        processes: vec![named(TRAINER)],
        text: "A spike of 300 MiB set the peak.".into(),
        frames: vec![python("load", TRAIN, 5), python("main", TRAIN, 80)],
        own_frame: Some(0),
        ..leak.clone()
    };
    vec![leak, spike]
}

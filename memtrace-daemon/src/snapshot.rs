//! Turning the engine's books into the messages that clients and files get.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use memtrace_common::maps::DAEMON_ID_BIT;
use memtrace_proto::{self as proto, Snapshot, frame::Kind, process::State};

use crate::{
    VERSION,
    engine::Capture,
    ledger::{Counters, Timeline},
    process::{
        End, FileId, ImageId, MappedFile, Summary,
        gap::{self, Gap},
        python::{self, ObjectAllocator},
        text,
    },
    report::units::number,
    stack::{Cut, Frame, Function, Interned, Place, PythonFrame, StackRef, Symbols},
};

/// What holds for every snapshot of one run of the daemon.
pub struct Session {
    pub started: u64,
    pub started_unix: u64,
    pub traces_heap: bool,
    /// Gaps that every process has.
    pub gaps: Vec<Gap>,
}

impl Session {
    /// With no `symbols`, the snapshot has no stacks.
    pub fn snapshot(&self, mut capture: Capture, symbols: Option<&mut Symbols>) -> Snapshot {
        capture.images.sort_by_key(|image| (image.identity.started, image.identity.id));
        let mut snapshot = Snapshot { info: Some(self.info(&capture)), ..Snapshot::default() };
        let mut tables = symbols.map(|symbols| Tables::new(symbols, &capture.images));
        for (index, image) in capture.images.iter().enumerate() {
            let mut gaps = [gap::all(image, self.traces_heap), self.gaps.clone()].concat();
            if let Some(tables) = &mut tables {
                for account in &image.heap.accounts {
                    snapshot.usages.push(proto::Usage {
                        process: index as u32,
                        domain: 0,
                        stack: tables.stack(&account.stack),
                        counters: Some(counters(&account.counters)),
                        timeline: Some(self.timeline(&account.timeline)),
                    });
                }
                gaps.extend(tables.unreadable_files(image));
            }
            snapshot.processes.push(self.process(image, &gaps));
        }
        if let Some(tables) = tables {
            (snapshot.frames, snapshot.stacks) = (tables.frames, tables.stacks);
        }
        snapshot
    }

    fn since_start(&self, time: u64) -> u64 {
        time.saturating_sub(self.started)
    }

    fn info(&self, capture: &Capture) -> proto::Info {
        let folded = &capture.folded;
        let heap = heap_domain(&folded.heap, folded.unknown_frees);
        proto::Info {
            version: VERSION.into(),
            host: text::from_bytes(nix::unistd::gethostname().unwrap_or_default().as_encoded_bytes()),
            started_unix_ns: self.started_unix,
            taken_ns: self.since_start(capture.time),
            lost_events: capture.lost_events,
            folded_processes: folded.images,
            folded_gaps: (folded.gaps.iter())
                .map(|(&kind, &processes)| proto::Gap {
                    kind: kind.into(),
                    detail: format!(
                        "{} of the processes that were not kept had the gap {kind}",
                        number(processes)
                    ),
                })
                .collect(),
            folded_domains: (folded.images > 0 && self.traces_heap).then_some(heap).into_iter().collect(),
        }
    }

    fn process(&self, image: &Summary, gaps: &[Gap]) -> proto::Process {
        let (state, status) = match image.end {
            None => (State::Running, None),
            Some((End::Exit(status), _)) => (State::Exited, status.map(|status| status as i32)),
            Some((End::Exec, _)) => (State::Execed, None),
            Some((End::Unfollow, _)) => (State::Unfollowed, None),
        };
        let heap = proto::Domain {
            peak_ns: self.since_start(image.heap.peak_time),
            timeline: Some(self.timeline(&image.heap.timeline)),
            ..heap_domain(&image.heap.total, image.heap.unknown_frees)
        };
        let identity = &image.identity;
        let note =
            identity.objects.filter(|_| image.is_python && self.traces_heap).and_then(ObjectAllocator::note);
        proto::Process {
            id: public_id(identity.id),
            parent_id: identity.parent.map_or(0, public_id),
            pid: identity.pid,
            parent_pid: identity.parent_pid,
            command: identity.command.to_vec(),
            label: match &*identity.label {
                "" if image.is_python => python::label(identity, &image.heap.accounts).unwrap_or_default(),
                title => title.into(),
            },
            notes: note
                .map(|(kind, detail)| proto::Note { kind: kind.into(), detail: detail.into() })
                .into_iter()
                .collect(),
            state: state.into(),
            exit_code: status.filter(|&it| libc::WIFEXITED(it)).map(|it| libc::WEXITSTATUS(it) as u32),
            exit_signal: status.filter(|&it| libc::WIFSIGNALED(it)).map(|it| libc::WTERMSIG(it) as u32),
            started_ns: self.since_start(identity.started),
            ended_ns: image.end.map(|(_, time)| self.since_start(time)),
            lost_events: image.lost_events,
            gaps: gaps
                .iter()
                .map(|gap| proto::Gap { kind: gap.kind().into(), detail: gap.detail() })
                .collect(),
            domains: self.traces_heap.then_some(heap).into_iter().collect(),
        }
    }

    fn timeline(&self, timeline: &Timeline) -> proto::Timeline {
        let points = || timeline.points().iter();
        proto::Timeline {
            interval_ns: timeline.interval(),
            start_ns: points().map(|point| self.since_start(point.start)).collect(),
            max_bytes: points().map(|point| point.max).collect(),
            end_bytes: points().map(|point| point.end).collect(),
        }
    }
}

/// Interleaves the kernel's ids and the daemon's, so that they stay small enough for a JSON number.
fn public_id(id: ImageId) -> u64 {
    (id.0 & !DAEMON_ID_BIT) * 2 - u64::from(id.0 & DAEMON_ID_BIT != 0)
}

fn heap_domain(total: &Counters, unknown_frees: u64) -> proto::Domain {
    proto::Domain {
        name: "heap".into(),
        counters: Some(counters(total)),
        unknown_frees,
        ..proto::Domain::default()
    }
}

fn counters(counters: &Counters) -> proto::Counters {
    proto::Counters {
        live_bytes: counters.live.bytes,
        live_count: counters.live.count,
        peak_bytes: counters.peak.bytes,
        peak_count: counters.peak.count,
        allocated_bytes: counters.allocated.bytes,
        allocated_count: counters.allocated.count,
        temporary_bytes: counters.temporary.bytes,
        temporary_count: counters.temporary.count,
        failed_count: counters.failed,
    }
}

/// The lists of frames and stacks, each entered once.
struct Tables<'a> {
    symbols: &'a mut Symbols,
    files: HashMap<FileId, &'a Arc<MappedFile>>,
    unreadable: HashSet<FileId>,
    frames: Vec<proto::Frame>,
    /// With inlining, one address is several frames.
    frame_indexes: HashMap<Frame, std::ops::Range<u32>>,
    python_indexes: HashMap<(Interned<Function>, Option<u32>), u32>,
    stacks: Vec<proto::Stack>,
    stack_indexes: HashMap<StackRef, u32>,
}

impl<'a> Tables<'a> {
    fn new(symbols: &'a mut Symbols, images: &'a [Arc<Summary>]) -> Self {
        symbols.sweep();
        Self {
            symbols,
            files: images.iter().flat_map(|image| &image.files).map(|(file, _)| (file.id, file)).collect(),
            unreadable: HashSet::new(),
            frames: Vec::new(),
            frame_indexes: HashMap::new(),
            python_indexes: HashMap::new(),
            stacks: Vec::new(),
            stack_indexes: HashMap::new(),
        }
    }

    fn stack(&mut self, stack: &StackRef) -> u32 {
        if let Some(&index) = self.stack_indexes.get(stack) {
            return index;
        }
        let index = self.stacks.len() as u32;
        let (mut frames, mut python) = (Vec::new(), stack.python.iter().peekable());
        for (at, &native) in stack.frames.iter().enumerate() {
            // What is inlined into the evaluator works for the Python frames, so it is further in.
            let mut inlined = self.frame(native);
            let outermost = inlined.next_back();
            frames.extend(inlined);
            while let Some(frame) = python.next_if(|frame| usize::from(frame.inside) <= at) {
                frames.push(self.python_frame(frame));
            }
            frames.extend(outermost);
        }
        frames.extend(python.map(|frame| self.python_frame(frame)));
        self.stacks.push(proto::Stack {
            frames,
            truncation: stack.cut.map_or("", |cut| cut.reason()).into(),
            python_whole: !stack.python.is_empty() && stack.cut.is_none_or(Cut::is_native),
        });
        self.stack_indexes.insert(stack.clone(), index);
        index
    }

    fn python_frame(&mut self, PythonFrame { function, line, .. }: &PythonFrame) -> u32 {
        *self.python_indexes.entry((function.clone(), *line)).or_insert_with(|| {
            self.frames.push(proto::Frame {
                kind: Kind::Python.into(),
                function: Some(function.name.clone()),
                file: Some(function.file.clone()),
                line: *line,
                internal: function.is_import_machinery(),
                ..Default::default()
            });
            self.frames.len() as u32 - 1
        })
    }

    fn frame(&mut self, frame: Frame) -> std::ops::Range<u32> {
        if let Some(indexes) = self.frame_indexes.get(&frame) {
            return indexes.clone();
        }
        let first = self.frames.len() as u32;
        match frame.place() {
            Place::File(id, offset) if let Some(file) = self.files.get(&id) => {
                let (frames, readable) = self.symbols.name(file, offset);
                self.frames.extend(frames);
                if !readable {
                    self.unreadable.insert(id);
                }
            }
            Place::File(_, offset) | Place::Anonymous(offset) => {
                self.frames.push(proto::Frame {
                    kind: Kind::Native.into(),
                    offset: Some(offset),
                    ..Default::default()
                });
            }
        }
        self.frame_indexes.entry(frame).or_insert(first..self.frames.len() as u32).clone()
    }

    fn unreadable_files(&self, image: &Summary) -> Vec<Gap> {
        if self.unreadable.is_empty() {
            return Vec::new();
        }
        let used = image.files_in_stacks();
        self.unreadable
            .intersection(&used)
            .map(|id| Gap::UnreadableFile(text::path(&self.files[id].path)))
            .collect()
    }
}

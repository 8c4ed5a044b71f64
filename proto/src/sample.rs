//! A small snapshot for the tests of this crate and of those that use it.

use crate::{frame::Kind, process::State, *};

fn counters(live_bytes: u64, live_count: u64) -> Option<Counters> {
    Some(Counters {
        live_bytes,
        live_count,
        peak_bytes: 2 * live_bytes,
        peak_count: 2 * live_count,
        allocated_bytes: 4 * live_bytes,
        allocated_count: 4 * live_count,
        ..Counters::default()
    })
}

fn heap(live_bytes: u64, live_count: u64) -> Vec<Domain> {
    vec![Domain { name: "heap".into(), counters: counters(live_bytes, live_count), ..Domain::default() }]
}

/// A running server that was attached to late, and its worker, which has exited.
pub fn sample() -> Snapshot {
    let server = Process {
        id: 1,
        pid: 10,
        parent_pid: 1,
        command: ["server", "--port", "80"].map(Into::into).into(),
        state: State::Running.into(),
        ..Process::default()
    };
    let frame = |function: &str, line: Option<u32>| Frame {
        kind: Kind::Native.into(),
        function: Some(function.into()),
        file: line.map(|_| "/src/cache.c".into()),
        line,
        module: Some("/bin/server".into()),
        offset: Some(0x1234),
        inlined: function == "grow",
        internal: false,
        build_id: None,
    };
    let usage =
        |process, stack, bytes| Usage { process, stack, counters: counters(bytes, 1), ..Usage::default() };
    Snapshot {
        info: Some(Info {
            host: "box".into(),
            started_unix_ns: 1_767_225_600_000_000_000,
            taken_ns: 90_000_000_000,
            ..Info::default()
        }),
        processes: vec![
            Process {
                gaps: vec![Gap { kind: "attached_late".into(), detail: "it was already running".into() }],
                domains: heap(1024, 1),
                ..server.clone()
            },
            Process {
                id: 2,
                parent_id: 1,
                pid: 11,
                parent_pid: 10,
                label: "server: worker".into(),
                state: State::Exited.into(),
                exit_code: Some(3),
                domains: heap(3 << 20, 2),
                ..server
            },
        ],
        frames: vec![
            frame("grow", Some(7)),
            frame("insert", Some(30)),
            frame("main", None),
            Frame { function: None, module: Some("/lib/libz.so".into()), ..frame("", None) },
        ],
        stacks: vec![
            Stack { frames: vec![2], ..Stack::default() },
            Stack { frames: vec![3], truncation: "no unwind information".into(), ..Stack::default() },
            Stack { frames: vec![0, 1, 2], ..Stack::default() },
        ],
        details: Vec::new(),
        usages: vec![usage(0, 0, 1024), usage(1, 1, 1 << 20), usage(1, 2, 2 << 20)],
        file: Vec::new(),
    }
}

/// A name that would break a terminal, a line, a folded stack or a page if it were not escaped.
pub const HOSTILE: &str = "a\x1b[2J\nb;c\u{9b}\u{202e}<i>\"' 7";

/// The sample with [`HOSTILE`] for every name.
pub fn hostile() -> Snapshot {
    let mut snapshot = sample();
    let name = || HOSTILE.to_owned();
    snapshot.info.as_mut().unwrap().host = name();
    for frame in &mut snapshot.frames {
        frame.function = Some(name());
        frame.file = Some(name());
        frame.module = Some(name());
    }
    snapshot.stacks[1].truncation = name();
    snapshot.usages.iter_mut().for_each(|usage| usage.kind = name());
    for process in &mut snapshot.processes {
        process.command = vec![name()];
        process.host = name();
        process.unit = name();
        process.pod = name();
        process.job = name();
        process.footprint = Some(Footprint::default());
        process.gaps.iter_mut().for_each(|gap| *gap = Gap { kind: name(), detail: name() });
        for domain in &mut process.domains {
            domain.name = name();
            domain.device = Some(name());
            domain.kinds = vec![KindTotal { kind: name(), live_bytes: 1 }];
        }
    }
    snapshot
}

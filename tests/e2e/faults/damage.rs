//! Files and structures in the target that are not what they claim to be.

use std::{env, fs, ops::Range};

use object::{Object, ObjectSection, ObjectSymbol};

use crate::support::{Daemon, Sandbox, Server, repository, stdout, succeed, text};

/// A library whose function can be run however the rest of it is damaged.
struct Library {
    bytes: Vec<u8>,
    function: Range<usize>,
    /// The headers and the sections.
    parts: Vec<Range<usize>>,
}

impl Library {
    fn build(sandbox: &Sandbox) -> Self {
        let bytes =
            fs::read(sandbox.build("run_file.c", "library", &["-shared", "-fPIC", "-DLIBRARY"])).unwrap();
        let elf = object::File::parse(&*bytes).unwrap();
        let range = |(start, len): (u64, u64)| start as usize..(start + len) as usize;
        let function = elf.symbol_by_name("relay").map(|it| range((it.address(), it.size()))).unwrap();
        let mut parts: Vec<_> = elf.sections().filter_map(|it| it.file_range().map(range)).collect();
        let first = parts[0].start;
        let last = parts.last().unwrap().end;
        parts.extend([0..64, 64..first, last..bytes.len()]);
        parts.retain(|part| !part.is_empty());
        Self { bytes, function, parts }
    }

    fn damaged(&self, damage: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        let mut bytes = self.bytes.clone();
        damage(&mut bytes);
        bytes[self.function.clone()].copy_from_slice(&self.bytes[self.function.clone()]);
        bytes
    }
}

/// SplitMix64.
fn random(state: &mut u64) -> u64 {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (*state ^ *state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}

#[test]
fn a_call_from_a_malformed_file_is_counted() {
    let sandbox = need!(Sandbox::new());
    let library = Library::build(&sandbox);
    let wiped = library
        .parts
        .iter()
        .flat_map(|part| [0, 0x7f, 0xff].map(|byte| library.damaged(|bytes| bytes[part.clone()].fill(byte))));
    let cut = library.damaged(|bytes| bytes.truncate(library.function.end));
    let rounds = env::var("MEMTRACE_FUZZ_ROUNDS").map_or(200, |rounds| rounds.parse().unwrap());
    let mutated = (0..rounds).map(|mut seed: u64| {
        library.damaged(|bytes| {
            let part = &library.parts[random(&mut seed) as usize % library.parts.len()];
            for _ in 0..1 + random(&mut seed) % 8 {
                let value = [0, 1, 0x7f, 0x80, 0xff, random(&mut seed) as u8][random(&mut seed) as usize % 6];
                bytes[part.start + random(&mut seed) as usize % part.len()] = value;
            }
        })
    });

    let mut target = Server::spawn(&mut sandbox.command(sandbox.program("run_file")));
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &target.pid]);
    let mut calls = 0;
    for bytes in wiped.chain([cut]).chain(mutated).chain([library.bytes.clone()]) {
        calls += 1;
        fs::write(sandbox.path(&format!("{calls}.so")), bytes).unwrap();
        assert_eq!(target.order(&format!("{calls}.so {}", library.function.start)), "ok");
    }
    let report = daemon.snapshot();
    let heap = report.processes[0].heap();
    assert_eq!((heap.counters.live_bytes, report.lost_events), (calls * 4321, 0));
    assert!(report.gap_kinds().contains(&"truncated_stacks"));
    let is_last = |module: &String| module.ends_with(&format!("/{calls}.so"));
    let sound =
        heap.stacks.iter().find(|stack| stack.frames[0].module.as_ref().is_some_and(is_last)).unwrap();
    assert_eq!((&sound.functions()[..2], sound.truncated), (&["relay", "main"][..], false));
}

#[test]
fn corrupt_python_structures_cut_a_stack_and_spoil_no_later_one() {
    let sandbox = need!(Sandbox::new());
    let library = sandbox.build("vandal.c", "vandal.so", &["-shared", "-fPIC"]);
    let script = repository().join("tests/programs/corrupt_python.py");
    for python in env::var("MEMTRACE_TEST_PYTHONS").unwrap_or("python3".into()).split(':') {
        let output = succeed(&mut sandbox.traced(&[], &[python, "-S", script.to_str().unwrap(), &library]));
        let calls = text(&output.stdout).trim().parse::<u64>().unwrap();
        let report = sandbox.report();
        assert_eq!(
            (report.by("allocate_with").allocated_count, report.lost_events),
            (calls + 1, 0),
            "{python}"
        );
        let stacks = report.stacks("allocate_with");
        assert!(
            stacks.iter().any(|stack| stack.truncated) && report.gap_kinds().contains(&"truncated_stacks")
        );
        let last = stacks.iter().find(|stack| stack.functions().contains(&"recovered"));
        assert!(last.is_some_and(|stack| !stack.truncated), "{python}: {last:?}");
        assert!(stdout(&mut sandbox.ctl(&["report", "out.memtrace"])).contains("incomplete"));
    }
}

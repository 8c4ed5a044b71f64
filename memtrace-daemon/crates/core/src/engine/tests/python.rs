//! Telling the kernel of an interpreter, and joining Python's frames with the native ones.

use bytemuck::{Zeroable, cast_slice};
use memtrace_common::{
    python::part,
    record::{CodePiece, Header, PythonFrame, Walk, end, flag, kind},
};

use super::harness::*;
use crate::{effect::MapUpdate, process::ObjectAllocator, stack::Cut};

const CODE: u64 = 0xc0de;

fn with_python() -> (Harness, Process) {
    let (mut harness, process) = Harness::with_process();
    harness.load(process, PYTHON);
    (harness, process)
}

/// Sends a code object of `job.py` that starts at line 10, and reaches line 12 at offset 4. With no `name`, the kernel
/// could not read that.
fn send_code(harness: &mut Harness, process: Process, name: Option<&[u8]>) {
    for (part, bytes) in [(part::NAME, name), (part::FILE, Some(b"job.py")), (part::LINES, Some(&[4, 2]))] {
        let header = harness.header(process, kind::CODE_PIECE, flag::LAST_PIECE);
        let width = bytes.is_some().into();
        let piece = CodePiece { header, code: CODE, part, width, first_line: 10, ..CodePiece::zeroed() };
        harness.send(piece, bytes.unwrap_or_default());
    }
}

/// Allocates at offset 4 of that code object, through one native function.
fn allocate(harness: &mut Harness, process: Process) {
    allocate_in(harness, process, &[(CODE, 4)]);
}

/// The same from some code objects and offsets, innermost first.
fn allocate_in(harness: &mut Harness, process: Process, calls: &[(u64, i32)]) {
    let header = harness.header(process, kind::PYTHON_STACK, 0);
    let frames = calls.iter().map(|&(code, instruction)| PythonFrame { code, instruction, call: 0 });
    harness.send(header, cast_slice(&Vec::from_iter(frames)));
    let header = Header { kind: kind::STACK, ..header };
    let walk = Walk { header, id: 1, end: end::WHOLE, python_end: end::WHOLE, ..Walk::zeroed() };
    harness.send(walk, cast_slice(&[PYTHON.at(0x1000), PYTHON.at(EVALUATOR.start + 8), START]));
    harness.outcome(process, 0, walk.id, Some(0x10), 100);
}

#[test]
fn the_kernel_knows_each_images_interpreter_from_its_start_to_its_end() {
    let (mut harness, parent) = with_python();
    let child = harness.fork(parent);
    harness.exit(parent, 0);
    let anchors = harness.seen.updates.iter().filter_map(|update| match update {
        MapUpdate::SetInterpreter(image, loaded) => Some((*image, loaded.map(|it| it.anchor))),
        _ => None,
    });
    let anchor = Some(PYTHON.at(EVALUATOR.start));
    assert_eq!(
        Vec::from_iter(anchors),
        [(parent.image, anchor), (child.image, anchor), (parent.image, None)]
    );
    assert!(matches!(harness.seen.updates[0], MapUpdate::AddInterpreter { .. }));
    assert!(harness.seen.asked.contains(&Asked::ProbeLibraries(parent.image)));
}

#[test]
fn a_child_that_is_forked_while_the_environment_is_read_has_its_parents_object_allocator() {
    let (mut harness, parent) = Harness::with_process();
    harness.stalls_everything = true;
    harness.load(parent, PYTHON);
    let child = harness.fork(parent);
    harness.answer(0);
    assert!(harness.find(child).is_none());
    harness.answer(0);
    assert_eq!(harness.summary(child).identity.objects, Some(ObjectAllocator::Malloc));
}

#[test]
fn a_python_frame_has_its_function_and_line_and_lies_inside_the_evaluator() {
    let (mut harness, process) = with_python();
    send_code(&mut harness, process, Some(b"load"));
    allocate(&mut harness, process);
    let (stack, _) = harness.newest_stack(process);
    let [frame] = Vec::from_iter(stack.python.iter())[..] else { panic!("{stack:?}") };
    assert_eq!([&frame.function.name, &frame.function.file], ["load", "job.py"]);
    assert_eq!(frame.line, Some(12));
    assert_eq!(frame.depth, 2);
    assert_eq!(harness.gaps(process), []);
}

#[test]
fn a_frame_whose_code_is_not_known_takes_its_callers_with_it() {
    let (mut harness, process) = with_python();
    send_code(&mut harness, process, Some(b"load"));
    let mut lines_of = |calls: &[(u64, i32)]| {
        allocate_in(&mut harness, process, calls);
        let (stack, _) = harness.newest_stack(process);
        (Vec::from_iter(stack.python.iter().flat_map(|frame| frame.line)), stack.cut)
    };
    assert_eq!(lines_of(&[(CODE, 4), (CODE, 0), (CODE, 0)]), (vec![12, 10, 10], None));
    assert_eq!(lines_of(&[(CODE, 4), (7, 0), (CODE, 0)]), (vec![12], Some(Cut::PythonUnreadable)));
    assert_eq!(lines_of(&[(CODE, 0), (CODE, 4)]), (vec![10, 12], None));
}

#[test]
fn a_name_that_the_kernel_could_not_read_comes_from_the_interpreters_file() {
    let (mut harness, process) = with_python();
    send_code(&mut harness, process, None);
    allocate(&mut harness, process);
    assert_eq!(harness.newest_stack(process).0.python.iter().next().unwrap().function.name, "constant");
}

#[test]
fn a_name_that_nobody_could_read_cuts_the_stack() {
    let (mut harness, process) = with_python();
    harness.stalled.push(PYTHON);
    send_code(&mut harness, process, None);
    harness.stalled.clear();
    allocate(&mut harness, process);
    harness.time_out(0);
    assert_eq!(harness.gaps(process), [Gap::TruncatedStacks(Cut::PythonUnreadable, 1)]);
}

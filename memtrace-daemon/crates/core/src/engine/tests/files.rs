//! Opening each file once, and closing it when it has been idle for a while.

use super::harness::*;
use crate::file::Expected;

fn closed(harness: &Harness) -> Vec<File> {
    harness.seen.closed.iter().map(|&(file, _)| file).collect()
}

#[test]
fn a_file_is_opened_once_for_all_its_users() {
    let (mut harness, _) = Harness::with_process();
    harness.launch(OTHER_TREE, HeapMode::Exact);
    assert_eq!(harness.seen.questions.len(), 2);
    assert_eq!(harness.seen.open, [APP.path, LIBC.path].into());
}

#[test]
fn an_unloaded_file_lingers_and_is_then_closed_with_the_offsets_that_need_names() {
    let (mut harness, process) = Harness::with_process();
    let stack = [PLUGIN.at(0x500), PLUGIN.at(0x600), START];
    harness.load(process, PLUGIN);
    harness.malloc(process, &stack, 0x10, 100);
    harness.unload(process, PLUGIN);
    harness.wait(SECOND * 4 / 10);
    assert_eq!(harness.seen.closed, []);

    harness.wait(30 * SECOND);
    assert_eq!(harness.seen.closed, [(PLUGIN, vec![0x500, 0x600])]);
    assert_eq!(harness.held_by(process, Domain::Heap, &stack), amount(100, 1));
}

#[test]
fn a_file_stays_open_for_a_child_and_loses_its_probes_when_that_has_gone() {
    let (mut harness, parent) = Harness::with_process();
    let child = harness.fork(parent);
    harness.exit(parent, 0);
    harness.wait(5 * SECOND);
    assert_eq!(closed(&harness), []);

    harness.exit(child, 0);
    harness.wait(SECOND);
    assert!(harness.seen.open.is_empty());
    assert_eq!(harness.seen.asked.last(), Some(&Asked::Unprobe(TREE, LIBC)));
    assert_eq!(harness.engine.idle_files().count(), 0);
}

#[test]
fn a_file_that_has_come_back_lingers_for_longer() {
    let (mut harness, process) = Harness::with_process();
    for _ in 0..2 {
        harness.load(process, PLUGIN);
        // A closed file is only remembered while something refers to it.
        harness.malloc(process, &[PLUGIN.at(0x500), START], 0x10, 100);
        harness.unload(process, PLUGIN);
        harness.wait(SECOND);
    }
    assert_eq!(closed(&harness), [PLUGIN]);
    harness.wait(SECOND + SECOND / 10);
    assert_eq!(closed(&harness), [PLUGIN, PLUGIN]);
}

#[test]
fn a_file_in_the_way_is_closed_at_once_unless_it_is_in_use() {
    let (mut harness, process) = Harness::with_process();
    harness.load(process, PLUGIN);
    harness.unload(process, PLUGIN);
    let ids = [PLUGIN, LIBC].map(|file| harness.mapped_file(file).id);
    harness.event(Event::FilesInTheWay(ids.into()));
    assert_eq!(closed(&harness), [PLUGIN]);
}

#[test]
fn an_expected_file_stays_open_as_long_as_its_tree_or_its_image() {
    let (mut harness, parent) = Harness::with_process();
    let child = harness.fork(parent);
    harness.command(|engine| engine.expect(OTHER_TREE, vec![PLUGIN.found()], Expected::Always));
    harness.command(|engine| engine.expect_for(child.image, vec![CUDART.found()]));
    harness.wait(5 * SECOND);
    assert_eq!(closed(&harness), []);

    harness.exit(child, 0);
    harness.wait(SECOND);
    assert_eq!(closed(&harness), [CUDART]);

    harness.command(|engine| engine.remove_tree(OTHER_TREE));
    harness.wait(SECOND);
    assert_eq!(closed(&harness), [CUDART, PLUGIN]);
}

//! Fork, vfork, exec and exit.

use memtrace_common::record::{flag, kind};

use super::harness::*;
use crate::effect::{Happening, MapUpdate};

#[test]
fn a_launched_command_is_shown_and_its_launcher_is_not() {
    let (harness, process) = Harness::with_process();
    let capture = harness.engine.capture(&Query::default());
    let [only] = &capture.images[..] else { panic!("{} images", capture.images.len()) };
    assert_eq!(*only.identity.command, ["app", "--serve"]);
    assert_eq!(only.identity.parent, None);
    assert_eq!(harness.seen.notices, [(process.image, Happening::Started)]);
    assert_eq!(harness.gaps(process), []);
}

#[test]
fn a_forked_child_has_its_parents_code_and_books_of_its_own() {
    let (mut harness, parent) = Harness::with_process();
    harness.malloc(parent, PARSE, 0x10, 100);
    let child = harness.fork(parent);
    harness.free(child, 0x10);
    harness.malloc(child, RENDER, 0x20, 30);

    assert_eq!(harness.live(parent), 100);
    assert_eq!(harness.live(child), 30);
    assert_eq!(harness.held_by(child, Domain::Heap, RENDER), amount(30, 1));
    assert_eq!(harness.domain(child, Domain::Heap).statement.unknown_frees, 1);
    assert_eq!(harness.gaps(child), []);
    let identity = &harness.summary(child).identity;
    assert_eq!(identity.parent, Some(parent.image));
    assert_eq!(identity.parent_pid, parent.pid);
    assert!(identity.forked && *identity.command == ["app", "--serve"]);
}

#[test]
fn an_exec_closes_one_image_and_opens_another_with_the_same_pid() {
    let (mut harness, old) = Harness::with_process();
    harness.malloc(old, PARSE, 0x10, 100);
    let new = harness.exec(old, "ls -l", |_| {});

    assert_eq!(harness.summary(old).end.map(|(end, _)| end), Some(End::Exec));
    assert_eq!(harness.live(old), 100);
    assert_eq!(harness.live(new), 0);
    let summary = harness.summary(new);
    assert_eq!(*summary.identity.command, ["ls", "-l"]);
    assert_eq!(summary.identity.parent, Some(old.image));
    assert!(summary.files.is_empty() && summary.end.is_none());
    assert!(!harness.seen.asked.contains(&Asked::Release(TREE)));
}

#[test]
fn a_command_line_that_did_not_fit_ends_in_an_ellipsis() {
    let (mut harness, old) = Harness::with_process();
    let new = harness.exec(old, "cc lo", |record| record.header.flags = flag::CUT);
    assert_eq!(*harness.summary(new).identity.command, ["cc", "lo", "…"]);
}

#[test]
fn an_exit_keeps_the_figures_and_the_last_one_releases_the_tree() {
    let (mut harness, parent) = Harness::with_process();
    let child = harness.fork(parent);
    harness.malloc(parent, PARSE, 0x10, 100);
    harness.exit(parent, 3 << 8);
    assert_eq!(harness.seen.notices.last(), Some(&(parent.image, Happening::Ended(End::Exit(Some(3 << 8))))));
    assert_eq!(harness.held_by(parent, Domain::Heap, PARSE), amount(100, 1));
    assert!(!harness.seen.asked.contains(&Asked::Release(TREE)));

    harness.exit(child, 0);
    assert_eq!(harness.seen.asked.last(), Some(&Asked::Release(TREE)));
    assert_eq!(harness.engine.counts().live_blocks, 0);
}

#[test]
fn a_vfork_child_is_hidden_and_its_calls_count_for_its_parent() {
    let (mut harness, parent) = Harness::with_process();
    let child = harness.vfork(parent);
    harness.malloc(child, PARSE, 0x10, 100);
    assert!(harness.find(child).is_none());
    assert_eq!(harness.live(parent), 100);

    let program = harness.exec_app(child);
    assert_eq!(harness.summary(program).identity.parent, Some(parent.image));
    assert_eq!(harness.engine.counts().ended_processes, 0);
    assert!(harness.seen.notices.iter().all(|&(image, _)| image != child.image));
}

#[test]
fn a_parents_books_stay_open_until_its_last_vfork_child_has_gone() {
    let (mut harness, parent) = Harness::with_process();
    let child = harness.vfork(parent);
    let grandchild = harness.vfork(child);
    harness.exit(parent, 9);
    harness.exit(child, 0);
    harness.malloc(grandchild, PARSE, 0x10, 100);
    assert_eq!(harness.engine.counts().ended_processes, 0);

    harness.exit(grandchild, 0);
    assert_eq!(harness.engine.counts().ended_processes, 1);
    assert_eq!(harness.summary(parent).end.map(|(end, _)| end), Some(End::Exit(Some(9))));
    assert_eq!(harness.live(parent), 100);
    assert_eq!(harness.seen.asked.last(), Some(&Asked::Release(TREE)));
}

#[test]
fn only_the_largest_ended_images_are_kept_and_the_rest_are_folded_into_totals() {
    let mut harness = Harness::with(Settings { keep_ended: 1, ..SETTINGS });
    let parent = harness.launch(TREE, HeapMode::Exact);
    let kept = [10, 300, 20].map(|size| {
        let child = harness.fork(parent);
        harness.malloc(child, PARSE, 0x10, size);
        harness.exit(child, 0);
        child
    });
    assert_eq!(kept.map(|child| harness.find(child).is_some()), [false, true, false]);
    let folded = harness.engine.capture(&Query::default()).folded;
    assert_eq!(folded.images, 2);
    assert_eq!(folded.domains[&Domain::Heap].0.allocated, amount(30, 2));
}

#[test]
fn the_kernel_forgets_the_sampled_blocks_of_an_image_that_has_ended() {
    let mut harness = Harness::new();
    let process = harness.launch(TREE, HeapMode::Sampled);
    harness.malloc(process, PARSE, 0x10, 100);
    harness.exit(process, 0);
    let [MapUpdate::ForgetSamples(image, blocks)] = &harness.seen.updates[..] else {
        panic!("{:?}", harness.seen.updates)
    };
    assert_eq!(*image, process.image);
    assert_eq!(*blocks, [0x10]);
}

#[test]
fn a_candidate_is_passed_to_the_follower_and_is_no_loss() {
    let (mut harness, process) = Harness::with_process();
    harness.signal(Process { books: ImageId(0), tid: 77, ..process }, kind::CANDIDATE);
    assert_eq!(harness.seen.asked.last(), Some(&Asked::Consider(77)));
    assert_eq!(harness.engine.counts().lost_events, 0);
}

//! What is read from the engine, and what it has looked up in `/proc`.

use memtrace_common::{
    maps::Losses,
    record::{action, report},
    site::domain,
};

use super::harness::*;
use crate::{
    domain::Rss,
    event::{Details, LookedUp},
};

fn look_up(harness: &mut Harness, process: Process, command: &[&str], owner: Option<u32>) {
    let command = command.iter().map(|&word| word.into()).collect();
    let details = Some(Details { command, owner, ..Details::default() });
    let rss = Some(Rss { private: MIB, ..Rss::default() });
    harness.event(Event::LookedUp(LookedUp { image: process.image, time: harness.now, rss, details }));
}

fn seen_by(harness: &Harness, viewer: u32) -> Vec<ImageId> {
    let capture = harness.engine.capture(&Query { viewer: Some(viewer), ..Query::default() });
    capture.images.iter().map(|it| it.identity.id).collect()
}

#[test]
fn the_totals_agree_with_a_capture() {
    let (mut harness, busy) = Harness::with_process();
    harness.malloc(busy, PARSE, 0x100, 100);
    harness.malloc_copied(busy, &[APP.at(NO_RULE)], 0x200, 30);
    harness.free(busy, 0x900);
    harness.paging(busy, RENDER, action::MAP_POPULATED, 1 << 40, 2 * MIB);
    harness.count_pages(busy, 5 * MIB);
    for domain in [domain::TENSOR, domain::RUNTIME, domain::PINNED] {
        harness.allocate(busy, domain, PARSE, 0x1000 * u64::from(domain), 50);
    }
    harness.report(busy, report::USAGE, PARSE, [0x7000, 512, 1024, 2 * MIB, 1, 0]);
    harness.event(Event::Losses { total: 7, by_image: [(busy.image, [1; size_of::<Losses>() / 8])].into() });
    harness.vfork(busy);
    harness.launch(OTHER_TREE, HeapMode::Off);
    harness.attach(OTHER_TREE, &[APP_32_BIT]);

    let totals = harness.engine.totals();
    let capture = harness.engine.capture(&Query::default());
    assert_eq!([totals.len(), capture.images.len()], [3, 3]);
    assert_eq!(harness.domains(busy).len(), 7);
    for totals in totals {
        let summary = capture.images.iter().find(|it| it.identity.id == totals.identity.id).unwrap();
        assert_eq!(totals.gaps, summary.all_gaps());
        assert_eq!(totals.rss, summary.rss.last.map(|rss| rss.total()));
        assert_eq!(totals.lost_events, summary.losses.iter().sum::<u64>());
        assert_eq!(totals.domains.len(), summary.domains.len());
        for (short, full) in totals.domains.iter().zip(&summary.domains) {
            assert_eq!(short.domain, full.domain);
            assert_eq!(short.counters, full.statement.total);
            assert_eq!(short.unknown_frees, full.statement.unknown_frees);
            assert_eq!(short.reserved, matches!(full.domain, Domain::Torch(_)).then_some(full.pool.reserved));
        }
    }
}

#[test]
fn a_user_sees_only_the_images_that_were_theirs_to_debug() {
    let (mut harness, shell) = Harness::with_process();
    harness.exec(shell, "sudo", |record| record.privileged = 1);
    assert_eq!(seen_by(&harness, USER), [shell.image]);
    assert_eq!(seen_by(&harness, USER + 1), []);
}

#[test]
fn a_process_that_has_hidden_from_its_user_stays_hidden() {
    let (mut harness, agent) = Harness::with_process();
    look_up(&mut harness, agent, &[], None);
    look_up(&mut harness, agent, &[], Some(USER));
    assert_eq!(seen_by(&harness, USER), []);
}

#[test]
fn a_changed_command_line_is_a_title() {
    let (mut harness, process) = Harness::with_process();
    look_up(&mut harness, process, &["app --serve", ""], Some(USER));
    assert_eq!(harness.summary(process).identity.title, None);
    look_up(&mut harness, process, &["app: worker"], Some(USER));
    assert_eq!(harness.summary(process).identity.title.as_deref(), Some("app: worker"));
    assert_eq!(harness.summary(process).rss.last.map(|rss| rss.total()), Some(MIB));
}

#[test]
fn a_title_is_looked_up_once_and_a_resident_set_every_second() {
    let (mut harness, process) = Harness::with_process();
    harness.wait(3 * SECOND);
    let with_details = Vec::from_iter(harness.seen.look_ups.iter().map(|it| it.with_details));
    assert_eq!(with_details, [false, true, false, false]);
    assert!(harness.seen.look_ups.iter().all(|it| it.image == process.image));
}

#[test]
fn a_trees_members_come_oldest_first() {
    let (mut harness, parent) = Harness::with_process();
    let child = harness.fork(parent);
    let grandchild = harness.vfork(child);
    harness.launch(OTHER_TREE, HeapMode::Exact);
    let pids = Vec::from_iter(harness.engine.members(TREE).iter().map(|it| it.pid));
    assert_eq!(pids, [parent.pid, child.pid, grandchild.pid]);
    assert_eq!(harness.engine.tree_size(TREE), 3);
}

//! The books against a model that does everything the slow and obvious way.

use std::collections::BTreeMap;

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

#[derive(Clone, Copy, Debug)]
enum Event {
    Allocate {
        stack: u8,
        address: u64,
        size: u64,
    },
    Free {
        address: u64,
    },
    Fail {
        stack: u8,
    },
    BeginResize {
        address: u64,
    },
    EndResize {
        released: bool,
    },
    EndThread,
    /// The accounts of the stacks from 2 up are merged into that of this one.
    Merge {
        into: u8,
    },
}

struct MergeInto(u8);

impl MergePlan<u8> for MergeInto {
    fn applies_to(&self, _: usize) -> bool {
        true
    }

    fn targets(&mut self, stacks: &[(&u8, u64)]) -> Vec<Option<u8>> {
        stacks.iter().map(|&(&stack, _)| (stack >= 2).then_some(self.0)).collect()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Live,
    ResizedBy(u32),
    Freed,
    Temporary,
}

#[derive(Clone)]
struct Allocation {
    stack: u8,
    address: u64,
    size: u64,
    /// `None` once its thread has ended, since the id can be used again.
    thread: Option<u32>,
    fate: Fate,
}

impl Allocation {
    fn is_live(&self) -> bool {
        matches!(self.fate, Fate::Live | Fate::ResizedBy(_))
    }
}

#[derive(Default)]
struct Model {
    history: Vec<Allocation>,
    at_peak: Vec<Allocation>,
    failures: Vec<u8>,
    resizing: Vec<u32>,
    unknown_frees: u64,
    /// By thread: the address that it is resizing, and the one that it has freed since it last allocated.
    addresses: BTreeMap<u32, (u64, u64)>,
}

fn amount<'a>(allocations: impl Iterator<Item = &'a Allocation>) -> Amount {
    let sizes: Vec<u64> = allocations.map(|allocation| allocation.size).collect();
    Amount { bytes: sizes.iter().sum(), count: sizes.len() as u64 }
}

impl Model {
    fn live_at(&self, address: u64) -> Option<usize> {
        self.history.iter().position(|old| old.address == address && old.fate == Fate::Live)
    }

    fn release(&mut self, thread: u32, address: u64, index: Option<usize>) {
        let again = std::mem::replace(&mut self.addresses.entry(thread).or_default().1, address) == address;
        let Some(index) = index else { return self.unknown_frees += u64::from(!again) };
        let since = self.history[index + 1..].iter().filter(|later| later.thread == Some(thread)).count();
        let temporary = self.history[index].thread == Some(thread) && since <= 1;
        self.history[index].fate = if temporary { Fate::Temporary } else { Fate::Freed };
    }

    fn apply(&mut self, thread: u32, event: Event) {
        match event {
            Event::Allocate { stack, address, size } => {
                if let Some(old) = self.live_at(address) {
                    self.history[old].fate = Fate::Freed;
                }
                self.addresses.entry(thread).or_default().1 = 0;
                self.history.push(Allocation {
                    stack,
                    address,
                    size,
                    thread: Some(thread),
                    fate: Fate::Live,
                });
                let live: Vec<_> = self.history.iter().filter(|old| old.is_live()).cloned().collect();
                if amount(live.iter()).bytes >= amount(self.at_peak.iter()).bytes {
                    self.at_peak = live;
                }
            }
            Event::Free { address } => self.release(thread, address, self.live_at(address)),
            Event::Fail { stack } => self.failures.push(stack),
            Event::BeginResize { address } => {
                self.apply(thread, Event::EndResize { released: true });
                self.resizing.push(thread);
                self.addresses.entry(thread).or_default().0 = address;
                if let Some(old) = self.live_at(address) {
                    self.history[old].fate = Fate::ResizedBy(thread);
                }
            }
            Event::EndResize { released } if self.resizing.contains(&thread) => {
                self.resizing.retain(|&other| other != thread);
                let index = self.history.iter().position(|old| old.fate == Fate::ResizedBy(thread));
                if released {
                    self.release(thread, self.addresses[&thread].0, index);
                } else if let Some(index) = index {
                    let taken = self.live_at(self.history[index].address).is_some();
                    self.history[index].fate = if taken { Fate::Freed } else { Fate::Live };
                }
            }
            Event::EndResize { .. } => {}
            Event::Merge { into } => {
                let stacks = self.history.iter_mut().chain(&mut self.at_peak).map(|old| &mut old.stack);
                stacks.chain(&mut self.failures).filter(|stack| **stack >= 2).for_each(|stack| *stack = into);
            }
            Event::EndThread => {
                self.apply(thread, Event::EndResize { released: false });
                self.addresses.remove(&thread);
                self.history
                    .iter_mut()
                    .filter(|old| old.thread == Some(thread))
                    .for_each(|old| old.thread = None);
            }
        }
    }

    fn counters(&self, chosen: impl Fn(u8) -> bool) -> Counters {
        let all = || self.history.iter().filter(|old| chosen(old.stack));
        Counters {
            live: amount(all().filter(|old| old.is_live())),
            peak: amount(self.at_peak.iter().filter(|old| chosen(old.stack))),
            allocated: amount(all()),
            temporary: amount(all().filter(|old| old.fate == Fate::Temporary)),
            failed: self.failures.iter().filter(|&&stack| chosen(stack)).count() as u64,
        }
    }
}

fn apply(books: &mut Books<u8>, at: At, event: Event) {
    match event {
        Event::Allocate { stack, address, size } => books.allocate(at, &stack, address, size),
        Event::Free { address } => books.free(at, address),
        Event::Fail { stack } => books.fail(&stack),
        Event::BeginResize { address } => books.begin_resize(at, address),
        Event::EndResize { released } => books.end_resize(at, released),
        Event::EndThread => books.end_thread(at),
        Event::Merge { into } => books.merge(&mut MergeInto(into)),
    }
}

fn event() -> impl Strategy<Value = Event> {
    let stack = 0..5u8;
    let address = 1..12u64;
    prop_oneof![
        8 => (stack.clone(), address.clone(), 0..6u64)
            .prop_map(|(stack, address, size)| Event::Allocate { stack, address, size }),
        6 => address.clone().prop_map(|address| Event::Free { address }),
        1 => stack.clone().prop_map(|into| Event::Merge { into }),
        1 => stack.prop_map(|stack| Event::Fail { stack }),
        2 => address.prop_map(|address| Event::BeginResize { address }),
        2 => any::<bool>().prop_map(|released| Event::EndResize { released }),
        1 => Just(Event::EndThread),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(400)
    })]

    #[test]
    fn the_books_agree_with_the_model_after_every_event(events in prop::collection::vec((0..3u32, event()), 0..120)) {
        let mut books = Books::default();
        let mut model = Model::default();
        for (step, (thread, event)) in events.into_iter().enumerate() {
            apply(&mut books, At { time: step as u64 * 3_000_000, thread }, event);
            model.apply(thread, event);

            let statement = books.accounts.statement();
            prop_assert_eq!(statement.total, model.counters(|_| true));
            prop_assert_eq!(statement.unknown_frees, model.unknown_frees);
            let highest = statement.timeline.points().iter().map(|point| point.max).max();
            prop_assert_eq!(highest.unwrap_or(0), statement.total.peak.bytes);
            let accounts: BTreeMap<_, _> = statement.accounts.iter().map(|account| (account.stack, account)).collect();
            for stack in 0..5 {
                let counters = accounts.get(&stack).map(|account| account.counters()).unwrap_or_default();
                prop_assert_eq!(counters, model.counters(|other| other == stack));
                let last = accounts.get(&stack).and_then(|account| account.figures(&mut Figures::default()).timeline.points().last().copied());
                prop_assert_eq!(last.map_or(0, |point| point.end), counters.live.bytes);
            }
        }
    }
}

#[test]
fn an_address_reused_during_a_resize_stays_with_its_new_owner() {
    let one = At { time: 0, thread: 1 };
    let two = At { time: 0, thread: 2 };
    let mut books = Books::default();
    books.allocate(one, &"old", 0x10, 100);
    books.begin_resize(one, 0x10);
    books.allocate(two, &"other", 0x10, 7);
    books.end_resize(one, true);
    books.allocate(one, &"grown", 0x20, 200);
    let live: Vec<_> =
        books.accounts.statement().accounts.iter().map(|a| (a.stack, a.counters().live.bytes)).collect();
    assert_eq!(live, [("old", 0), ("other", 7), ("grown", 200)]);
}

const SECOND: u64 = 1_000_000_000;

#[test]
fn the_age_of_live_bytes_is_weighted_by_size() {
    let at = |seconds| At { time: seconds * SECOND, thread: 1 };
    let mut books = Books::default();
    for (seconds, address, size) in [(100, 1, 500), (110, 2, 100), (130, 3, 300)] {
        books.allocate(at(seconds), &(), address, size);
    }
    books.free(at(135), 1);
    let statement = books.accounts.statement();
    let age = statement.age(statement.accounts[0].figures(&mut Figures::default()), 140 * SECOND);
    assert!(age.unwrap().abs_diff(15 * SECOND) < SECOND / 50);
}

#[test]
fn samples_are_unbiased_in_bytes_and_blocks_and_leave_nothing_when_freed() {
    let at = At { time: 0, thread: 1 };
    let mut books = Books::default();
    // Two in three of 30,000 blocks of 1,000 bytes.
    (1..=20_000).for_each(|address| books.allocate_sample(at, &(), address, 1000, 1500));
    let live = books.accounts.total().live;
    assert!(live.bytes == 30_000_000 && live.count.abs_diff(30_000) < 300, "{live:?}");
    (1..=20_000).for_each(|address| books.free(at, address));
    assert_eq!(books.accounts.total().live, Amount::default());
}

#[test]
fn shedding_keeps_the_totals_and_whatever_was_live_at_the_peak() {
    let at = At { time: 0, thread: 1 };
    let mut books = Books::default();
    books.allocate(at, &"peak", 1, 100);
    books.free(at, 1);
    books.allocate(at, &"live", 1, 10);
    for stack in ["idle", "idle too"] {
        books.allocate(at, &stack, 2, 3);
        books.free(at, 2);
    }
    assert_eq!([books.accounts.shed(&"rest"), books.accounts.shed(&"rest")], [true, false]);
    books.allocate(at, &"new", 3, 1);
    let accounts = books.accounts.statement().accounts;
    let found: BTreeMap<_, _> = accounts.iter().map(|it| (it.stack, it.counters().allocated.bytes)).collect();
    assert_eq!(found, [("peak", 100), ("live", 10), ("rest", 6), ("new", 1)].into());
}

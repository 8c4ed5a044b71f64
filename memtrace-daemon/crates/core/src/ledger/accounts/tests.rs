//! The moments and samples against a model that remembers every change.

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::*;
use crate::SECOND;

const STACKS: usize = 6;

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn each_moment_is_as_the_books_then_were(changes in vec((0..28u32, 0..STACKS, 0..26u32, any::<bool>()), 1..5000)) {
        let mut accounts = Accounts::default();
        let mut blocks = Vec::new();
        let mut history = Vec::<(u64, [u64; STACKS])>::new();
        let mut live = [0; STACKS];
        let mut time = 0;
        for (wait, stack, size, frees) in changes {
            time += 1 << wait;
            if frees && !blocks.is_empty() {
                let (stack, charge, bytes) = blocks.swap_remove(size as usize % blocks.len());
                accounts.subtract(time, charge, Amount { bytes, count: 1 }, false);
                live[stack as usize] -= bytes;
            } else {
                let bytes = 1 << size;
                blocks.push((stack as u8, accounts.add(time, &stack, None, Amount { bytes, count: 1 }), bytes));
                live[stack] += bytes;
            }
            history.push((time, live));
        }

        let statement = accounts.statement();
        let mut first = 0;
        for (index, moment) in statement.moments.iter().enumerate() {
            let at = history.binary_search_by_key(&moment.from, |it| it.0).unwrap();
            prop_assert_eq!(moment.until, history.get(at + 1).map(|it| it.0));
            prop_assert_eq!(moment.total.live.bytes, history[at].1.iter().sum::<u64>());
            for (_, between) in &history[first..=at] {
                prop_assert!((moment.low..=moment.high).contains(&between.iter().sum::<u64>()));
            }
            first = at + 1;
            for account in &statement.accounts {
                let mut spare = Figures::default();
                let samples = Vec::from_iter(account.figures(&mut spare).samples(&statement.moments));
                let known = samples.iter().rfind(|it| it.0 <= index).map_or(0, |it| it.1.live.bytes);
                let truth = history[at].1[account.stack];
                prop_assert!(known == truth || known.max(truth) < 16 << 10, "{known} for {truth}");
            }
        }
        prop_assert!(statement.moments.len() <= 1026);
        prop_assert!(statement.moments.iter().any(|it| it.total.live.bytes == statement.total.peak.bytes));
    }
}

#[test]
fn the_past_of_a_long_and_busy_trace_stays_small_and_keeps_the_large_stacks() {
    let mut accounts = Accounts::default();
    let mut blocks = vec![None; 2000];
    for step in 0..1_000_000u64 {
        let stack = (step * step / 7 + step) % 2000;
        let amount = Amount { bytes: if stack < 10 { 8 << 20 } else { 32 << 10 }, count: 1 };
        match blocks[stack as usize].take() {
            Some(charge) => accounts.subtract(step * SECOND, charge, amount, false),
            None => blocks[stack as usize] = Some(accounts.add(step * SECOND, &stack, None, amount)),
        }
    }
    assert!(accounts.moments.weight() + accounts.sampler.weight() < 2 << 20);
    assert!(accounts.iter().filter(|it| it.stack < 10).all(Account::has_samples));
    assert!(accounts.iter().any(|it| !it.has_samples()));
}

//! Sharing out ranges of rules among the pages in which the kernel keeps them.

use std::{cmp::Reverse, ops::Range};

use memtrace_common::{
    PAGE_SIZE,
    arch::Rule,
    page_rules::{MAX_RANGES, PageRules, page_key},
};

const PAGE: u64 = PAGE_SIZE as u64;

/// Each page of a file that `ranges` touch. They must be in order, and not empty. `is_evaluator` says whether an
/// offset is in a Python evaluator.
///
/// A page with too many keeps the longest. The short ones are the steps of prologues and epilogues, which make no calls.
pub fn rule_pages(
    file_key: u64,
    is_evaluator: impl Fn(u64) -> bool,
    ranges: impl IntoIterator<Item = (Range<u64>, Rule)>,
) -> Vec<PageRules> {
    let mut pieces = Vec::new();
    for (Range { mut start, end }, rule) in ranges {
        let rule = Rule { runs_python: is_evaluator(start), ..rule };
        if rule.runs_python != is_evaluator(end - 1) {
            continue;
        }
        while start < end {
            let next = (start | (PAGE - 1)).saturating_add(1).min(end);
            pieces.push((start..next, rule));
            start = next;
        }
    }
    let page = |pieces: &mut [(Range<u64>, Rule)]| {
        let kept = pieces.len().min(MAX_RANGES);
        if kept < pieces.len() {
            pieces.select_nth_unstable_by_key(kept, |(range, _)| Reverse(range.end - range.start));
            pieces[..kept].sort_unstable_by_key(|(range, _)| range.start);
        }
        PageRules::new(page_key(file_key, pieces[0].0.start), pieces[..kept].iter().cloned())
    };
    pieces.chunk_by_mut(|(one, _), (next, _)| one.start / PAGE == next.start / PAGE).map(page).collect()
}

#[cfg(test)]
mod tests {
    use memtrace_common::arch::base;

    use super::*;

    const BODY: Rule = Rule::new(base::SP, 32);
    const PUSH: Rule = Rule::new(base::SP, 16);

    #[test]
    fn a_long_function_is_in_each_of_its_pages() {
        let pages = rule_pages(7, |_| false, [(4000..4001, PUSH), (4001..9000, BODY)]);
        assert_eq!(
            Vec::from_iter(pages.iter().map(|page| page.key)),
            [0, PAGE, 2 * PAGE].map(|at| page_key(7, at))
        );
        let find = |offset: u64| pages[(offset / PAGE) as usize].find(offset).map(Rule::from_bits);
        assert_eq!([3999, 4000, 9000].map(find), [None, Some(PUSH), None]);
        assert_eq!([4001, 4095, 4096, 8192, 8999].map(find), [Some(BODY); 5]);
    }

    #[test]
    fn a_range_is_all_in_the_evaluator_or_all_outside_it() {
        let pages =
            rule_pages(7, |offset| offset < 150, [(0..100, BODY), (100..200, BODY), (200..300, BODY)]);
        let runs_python = |offset| pages[0].find(offset).map(|bits| Rule::from_bits(bits).runs_python);
        assert_eq!([50, 120, 250].map(runs_python), [Some(true), None, Some(false)]);
    }

    #[test]
    fn a_crowded_page_keeps_its_longest_ranges() {
        let starts = (0..PAGE).step_by(64);
        let pages = rule_pages(
            7,
            |_| false,
            starts.clone().flat_map(|at| [(at..at + 2, PUSH), (at + 2..at + 60, BODY)]),
        );
        let find = |offset| pages[0].find(offset).map(Rule::from_bits);
        assert!(starts.into_iter().all(|at| find(at).is_none() && find(at + 30) == Some(BODY)));
    }
}

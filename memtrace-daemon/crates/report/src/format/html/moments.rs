//! What the page needs for the figures of a window.

use memtrace_proto::{Counters, Domain, Sample};
use serde_json::{Value, json};

use super::series::microseconds;
use crate::model::past::has_moments;

/// `Level` in js/types.d.ts.
fn level(counters: Option<Counters>) -> [u64; 6] {
    let it = counters.unwrap_or_default();
    [
        it.live_bytes,
        it.live_count,
        it.allocated_bytes,
        it.allocated_count,
        it.temporary_bytes,
        it.temporary_count,
    ]
}

/// `Moments` in js/types.d.ts.
pub fn moments(domain: &Domain) -> Option<Value> {
    let all = || domain.moments.iter();
    (!domain.moments.is_empty()).then(|| {
        json!({
            "areBounds": !has_moments(domain),
            "from": Value::from_iter(all().map(|it| microseconds(it.from_ns))),
            "until": Value::from_iter(all().filter_map(|it| it.until_ns).map(microseconds)),
            "high": Value::from_iter(all().map(|it| it.high_bytes)),
            "low": Value::from_iter(all().map(|it| it.low_bytes)),
            "levels": Value::from_iter(all().flat_map(|it| level(it.counters))),
        })
    })
}

/// For each sample, its moment and then its level. It is empty if they are all zero.
pub fn samples(samples: &[Sample]) -> Vec<u64> {
    let from_first_use = samples.iter().skip_while(|it| level(it.counters) == [0; 6]);
    from_first_use.flat_map(|it| [it.moment.into()].into_iter().chain(level(it.counters))).collect()
}

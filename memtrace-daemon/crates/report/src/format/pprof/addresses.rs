//! An address for each location of a profile.
//!
//! A profile holds many processes, so their own addresses would clash. But Grafana Alloy tells stacks apart by their
//! addresses alone, and subtracts one scrape from the next. So each module is given a range that depends only on which it is.

use std::hash::{DefaultHasher, Hash, Hasher};

use memtrace_proto::Frame;

/// The size of a module's range. Its lower half has the module's own offsets, and the upper one the frames with none.
pub const RANGE: u64 = 1 << 41;

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Where the range of the frame's module begins. Some readers take addresses as signed, so the top bit is clear.
pub fn start(frame: &Frame) -> u64 {
    (hash((&frame.module, &frame.build_id)) % ((1 << 63) / RANGE - 1) + 1) * RANGE
}

/// `frames` has the functions that were inlined at one call, and then their caller.
pub fn of(frames: &[&Frame]) -> u64 {
    const HALF: u64 = RANGE / 2;
    let first = frames[0];
    let made_up = || {
        HALF + hash(Vec::from_iter(frames.iter().map(|it| (&it.function, &it.file, it.line, it.offset))))
            % HALF
    };
    start(first) + first.offset.filter(|&it| it < HALF && first.module.is_some()).unwrap_or_else(made_up)
}

//! An index is loaded for four seconds, and then only read.
//! Label: healthy
//! Part: held out

use std::{collections::BTreeMap, hint::black_box, thread, time::Duration};

fn main() {
    let mut index = BTreeMap::new();
    for shard in 0..400 {
        index.insert(shard, vec![1u8; 200_000]);
        thread::sleep(Duration::from_millis(10));
    }
    for query in 0..1200 {
        black_box(index[&(query % 400)].clone());
        thread::sleep(Duration::from_millis(5));
    }
}

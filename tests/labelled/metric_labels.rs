//! A table of metrics has a request's id in its key, so it keeps doubling.
//! Label: leak
//! Part: tuning

use std::{collections::HashMap, hint::black_box, thread, time::Duration};

fn main() {
    let routes: Vec<_> = (0..300).map(|_| vec![1u8; 50_000]).collect();
    let mut metrics = HashMap::new();
    for request in 0..2200u64 {
        black_box(routes[request as usize % 300].clone());
        for label in 0..40 {
            metrics.insert((request, label), [0u64; 16]); // LEAK
        }
        thread::sleep(Duration::from_millis(5));
    }
}

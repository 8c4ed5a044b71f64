//! A configuration of varying size is reloaded every second, and the old one is dropped.
//! Label: healthy
//! Part: tuning

use std::{hint::black_box, sync::Arc, thread, time::Duration};

fn load(version: usize) -> Arc<Vec<Vec<u8>>> {
    Arc::new((0..300 + version * 7 % 20).map(|_| vec![1; 60_000]).collect())
}

fn main() {
    let mut config = load(0);
    for request in 1..2000 {
        if request % 200 == 0 {
            config = load(request / 200);
        }
        black_box(config[request % 300].clone());
        thread::sleep(Duration::from_millis(5));
    }
}

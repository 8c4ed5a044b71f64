//! A queue that backs up in each burst and drains between them. The trace ends in a burst.
//! Label: healthy
//! Part: held out

use std::{collections::VecDeque, thread, time::Duration};

fn main() {
    let mut queue = VecDeque::new();
    for tick in 0..2090 {
        let arrivals = if tick % 600 < 300 { 3 } else { 0 };
        queue.extend((0..arrivals).map(|_| vec![1u8; 20_000]));
        queue.pop_front();
        queue.pop_front();
        thread::sleep(Duration::from_millis(5));
    }
    std::process::exit(0);
}

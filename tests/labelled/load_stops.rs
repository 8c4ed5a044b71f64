//! A server leaks while it has load, which ends well before the trace does.
//! Label: leak
//! Part: tuning

use std::{collections::VecDeque, hint::black_box, thread, time::Duration};

fn main() {
    let mut recent = VecDeque::new();
    for request in 0..1000 {
        recent.push_back(vec![1u8; 40_000]);
        if recent.len() > 200 {
            recent.pop_front();
        }
        let name = request.to_string().repeat(2000); // LEAK
        black_box(name.leak());
        thread::sleep(Duration::from_millis(5));
    }
    thread::sleep(Duration::from_secs(6));
    std::process::exit(0);
}

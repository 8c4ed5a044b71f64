//! A channel with no bound, whose consumer keeps up with only half of the messages.
//! Label: leak
//! Part: tuning

use std::{sync::mpsc, thread, time::Duration};

fn main() {
    let (sender, receiver) = mpsc::channel::<Vec<u8>>();
    thread::spawn(move || receiver.iter().for_each(|_| thread::sleep(Duration::from_millis(10))));
    let mut batch = Vec::new();
    for number in 0..2000 {
        batch.push(vec![2u8; 30_000]);
        if number % 200 == 0 {
            batch.clear();
        }
        let message = vec![1; 16_000]; // LEAK
        sender.send(message).unwrap();
        thread::sleep(Duration::from_millis(5));
    }
}

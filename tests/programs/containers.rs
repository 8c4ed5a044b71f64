//! Keeps memory through the standard library's containers, none of which is inlined without optimization.

use std::{collections::HashMap, mem};

fn add_name(names: &mut Vec<String>) {
    names.push("x".repeat(100));
}

fn add_order(orders: &mut HashMap<u32, Vec<u32>>, n: u32) {
    orders.entry(n).or_default().resize(100, 0);
}

fn main() {
    let (mut names, mut orders) = Default::default();
    for n in 0..1000 {
        add_name(&mut names);
        add_order(&mut orders, n);
    }
    mem::forget((names, orders));
}

//! Keeps one block of 777,001 bytes, from grab (inlined) < fill_cache < serve < main.

use std::hint::black_box;

unsafe extern "C" {
    safe fn malloc(size: usize) -> *mut u8;
}

#[inline(always)]
fn grab(size: usize) -> *mut u8 {
    malloc(size)
}

#[inline(never)]
fn fill_cache() {
    black_box(grab(777_001));
}

#[inline(never)]
fn serve() {
    fill_cache();
    black_box(());
}

fn main() {
    serve();
    black_box(());
}

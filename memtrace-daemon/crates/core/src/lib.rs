//! memtraced's books and decisions. This crate has no I/O, clock or thread.
//!
//! The [`Engine`](engine::Engine) takes the kernel's [records](memtrace_common::record) and other [events](event), and returns
//! [effects](effect) such as "open this file" or "teach the kernel this unwind rule". The daemon carries them out, and
//! their results come back as events. So a test is a list of made-up events, and needs no privilege.

pub mod domain;
pub mod effect;
pub mod engine;
pub mod event;
pub mod file;
pub mod heap_mode;
mod ids;
mod index;
pub mod ledger;
pub mod process;
pub mod question;
mod record;
pub mod stack;
pub mod text;
mod unwind;

pub use self::{
    heap_mode::HeapMode,
    ids::{FileId, ImageId, TreeId},
};

/// Times are nanoseconds of `CLOCK_MONOTONIC`, as in the kernel's records.
pub const SECOND: u64 = 1_000_000_000;

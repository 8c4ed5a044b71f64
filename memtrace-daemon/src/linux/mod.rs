//! The daemon's use of Linux: clocks, threads, `/proc`, and the files of traced processes.
//!
//! A traced process chooses the file systems that it runs from, and one of those can stop answering. So whatever touches
//! its files or its memory runs on the [`pool`], which gives up on work that has stalled.

pub mod cgroup;
pub mod clock;
pub mod exit;
pub mod file;
pub mod health;
pub mod maps;
pub mod memory;
pub mod pods;
pub mod pool;
pub mod process;
pub mod share;
pub mod shrink_guard;
pub mod worker;

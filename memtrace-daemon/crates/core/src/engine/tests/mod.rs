//! Tests of the whole engine from made-up records and events. [`harness`] plays the kernel and the daemon.

mod coverage;
mod cuda;
mod files;
mod harness;
mod heap;
mod incidents;
mod lifecycle;
mod loss;
mod model;
mod paging;
mod parking;
mod pressure;
mod python;
mod queries;
mod recorder;
mod stacks;
mod torch;
mod trees;
mod unwinding;

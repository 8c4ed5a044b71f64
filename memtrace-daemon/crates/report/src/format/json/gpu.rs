//! A process's GPUs, and PyTorch's pool on one.

use memtrace_proto as proto;
use serde::Serialize;

use crate::model::gpu::{context_and_unseen, library_name};

#[derive(Serialize)]
pub struct Gpu<'a> {
    device: Option<&'a str>,
    index: Option<u32>,
    uuid: Option<&'a str>,
    counted_bytes: Option<u64>,
    driver_bytes: Option<u64>,
    context_and_unseen_bytes: Option<u64>,
    outside: Vec<LibraryShare<'a>>,
}

#[derive(Serialize)]
struct LibraryShare<'a> {
    library: &'a str,
    module: Option<&'a str>,
    bytes: u64,
}

impl<'a> From<&'a proto::Gpu> for Gpu<'a> {
    fn from(gpu: &'a proto::Gpu) -> Self {
        let share = |it: &'a proto::LibraryShare| LibraryShare {
            library: library_name(it),
            module: it.module.as_deref(),
            bytes: it.bytes,
        };
        Self {
            device: gpu.device.as_deref(),
            index: gpu.index,
            uuid: gpu.uuid.as_deref(),
            counted_bytes: gpu.counted_bytes,
            driver_bytes: gpu.driver_bytes,
            context_and_unseen_bytes: context_and_unseen(gpu),
            outside: gpu.outside.iter().map(share).collect(),
        }
    }
}

#[derive(Serialize)]
pub struct Pool {
    reported_bytes: u64,
    unseen_bytes: u64,
    unseen_reserved_bytes: u64,
    free_bytes: u64,
    largest_free_bytes: Option<u64>,
    private_pool_bytes: Option<u64>,
    outside_bytes: Option<u64>,
    dropped_events: u64,
}

impl From<proto::Pool> for Pool {
    fn from(pool: proto::Pool) -> Self {
        Self {
            reported_bytes: pool.reported_bytes,
            unseen_bytes: pool.unseen_bytes,
            unseen_reserved_bytes: pool.unseen_reserved_bytes,
            free_bytes: pool.free_bytes,
            largest_free_bytes: pool.largest_free_bytes,
            private_pool_bytes: pool.private_pool_bytes,
            outside_bytes: pool.outside_bytes,
            dropped_events: pool.dropped_events,
        }
    }
}

//! Giving native frames their names, when a snapshot is asked for or their file is about to be closed.

mod names;
mod perf_map;
mod perf_maps;
mod reader;

pub use self::{names::Names, perf_map::JitNames, perf_maps::PerfMaps, reader::bare_frame};

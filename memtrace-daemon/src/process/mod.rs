//! The followed processes: their tree, the code that they have mapped, and the files that it came from.

mod coverage;
mod ended;
mod file;
mod files;
pub mod gap;
mod heap;
mod image;
mod mappings;
mod outside_heap;
mod perf_map;
pub mod place;
pub mod python;
pub mod running;
pub mod text;

pub use self::{
    coverage::{Allocators, Coverage, Part, UsedFile},
    ended::{Ended, Folded},
    file::{FileId, Generation, MappedFile, crowds_its_disk, open_regular, room_beside, stamp},
    files::{Files, Sighting},
    heap::HeapMode,
    image::{End, Identity, Image, ImageId, Summary, TreeId},
    mappings::{Mapping, Mappings},
    outside_heap::OutsideHeap,
    perf_map::PerfMap,
};

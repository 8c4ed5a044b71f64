//! The followed processes: their tree, the code that they have mapped, and the files that it came from.

mod ended;
mod file;
pub mod gap;
mod heap;
mod image;
mod mappings;
mod perf_map;
pub mod place;
pub mod python;
pub mod running;
pub mod text;

pub use self::{
    ended::{Ended, Folded},
    file::{FileId, Files, MappedFile, Part, Probed, Probing, open_regular, stamp},
    heap::HeapMode,
    image::{End, Identity, Image, ImageId, Summary, TreeId},
    mappings::{Mapping, Mappings},
    perf_map::PerfMap,
};

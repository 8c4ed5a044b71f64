//! The followed processes: their tree, the code that they have mapped, and the files that it came from.

mod ended;
mod file;
pub mod gap;
mod image;
mod mappings;
pub mod python;
pub mod running;
pub mod text;

pub use self::{
    ended::{Ended, Folded},
    file::{FileId, Files, Holds, MappedFile, Probing, open_regular, stamp},
    image::{End, Identity, Image, ImageId, Summary, TreeId},
    mappings::{Mapping, Mappings},
};

//! The daemon's side of the memory that it shares with the recorders of `--fast`.
//!
//! A process can write anything into its own part, at any moment. So words are copied out before they are looked at, and
//! whatever they say only ever reaches that process's books.

mod bulletin;
mod connection;
mod last_stack;
mod reader;
mod streams;
mod table;

pub use self::{
    bulletin::Bulletin,
    connection::Connection,
    reader::RecorderRings,
    streams::{Chunk, Streams},
    table::Recorders,
};

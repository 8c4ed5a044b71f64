//! Frames as the page shows them.

use memtrace_proto::Frame;
use serde::{Serialize, Serializer};

use super::escape::page_text;
use crate::model::{
    frame::{self, is_python, is_runtime},
    own::Rank,
};

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Native,
    Inlined,
    Python,
    /// Not code, but a remark on frames that are missing.
    Remark,
}

/// A frame without its address, so that all the calls on one line of source are the same.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Line {
    pub kind: Kind,
    function: String,
    /// Short, such as `cache.c:7`.
    location: String,
    file: String,
    module: String,
    /// Whether it only allocates for its caller.
    pub is_runtime: bool,
    pub rank: Rank,
}

impl Line {
    pub fn of(frame: &Frame, rank: Rank) -> Self {
        let native = if frame.inlined { Kind::Inlined } else { Kind::Native };
        let or_empty = |text: Option<&str>| page_text(text.unwrap_or_default());
        Self {
            kind: if is_python(frame) { Kind::Python } else { native },
            function: page_text(&frame::function(frame)),
            location: or_empty(frame::location(frame).as_deref()),
            file: or_empty(frame.file.as_deref()),
            module: or_empty(frame.module.as_deref()),
            is_runtime: is_runtime(frame),
            rank,
        }
    }

    pub fn remark(text: &str) -> Self {
        Self {
            kind: Kind::Remark,
            function: page_text(text),
            location: String::new(),
            file: String::new(),
            module: String::new(),
            is_runtime: false,
            rank: Rank::Runtime,
        }
    }
}

/// As a list, since keys would be repeated for each of many thousand frames.
impl Serialize for Line {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { kind, function, location, file, module, is_runtime, rank } = self;
        (kind, function, location, file, module, is_runtime, *rank as u8).serialize(serializer)
    }
}

//! Who an image is, and how it ends.

use std::sync::Arc;

use super::ObjectAllocator;
use crate::{HeapMode, ImageId, TreeId};

/// Who an image is.
#[derive(Clone, Debug)]
pub struct Identity {
    pub id: ImageId,
    /// The image that forked it, or that it replaced.
    pub parent: Option<ImageId>,
    pub tree: TreeId,
    /// How its heap is traced now.
    pub heap: HeapMode,
    /// Its real user id.
    pub uid: Option<u32>,
    /// The user, if any, who could debug it without being root, and so may see it.
    pub owner: Option<u32>,
    pub cgroup: Option<Arc<str>>,
    pub oom_killed: bool,
    pub pid: u32,
    pub parent_pid: u32,
    pub command: Arc<[String]>,
    /// The title that it has given itself, if any.
    pub title: Option<String>,
    pub started: u64,
    /// The image for which its perf events were opened, if not for the whole tree: itself, or an ancestor from which it
    /// has inherited them. They are closed when the last image that needs them has ended.
    pub events_of: Option<ImageId>,
    /// Whether it began with a fork, and so has its parent's command.
    pub forked: bool,
    /// Where the Python interpreter of this image, or else of its nearest ancestor with one, keeps its objects.
    pub objects: Option<ObjectAllocator>,
}

impl Identity {
    /// That of a process of which nothing more is known.
    pub fn new(id: ImageId, tree: TreeId, heap: HeapMode, pid: u32, started: u64) -> Self {
        Self {
            id,
            parent: None,
            tree,
            heap,
            uid: None,
            owner: None,
            cgroup: None,
            oom_killed: false,
            pid,
            parent_pid: 0,
            command: Arc::default(),
            title: None,
            started,
            events_of: None,
            forked: false,
            objects: None,
        }
    }
}

/// Why an image is no longer traced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// With this status, as `wait` gives it, unless the record was lost.
    Exit(Option<u32>),
    Exec,
    Unfollow,
}

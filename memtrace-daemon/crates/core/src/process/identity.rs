//! Who an image is, and how it ends.

use std::sync::Arc;

use super::ObjectAllocator;
use crate::{HeapMode, ImageId, TreeId};

/// Who an image is.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The image itself.
    pub id: ImageId,
    /// The image that forked it, or that it replaced.
    pub parent: Option<ImageId>,
    /// The tree that it is in now.
    pub tree: TreeId,
    /// How its heap is traced now.
    pub heap: HeapMode,
    /// Its real user id.
    pub uid: Option<u32>,
    /// The user, if any, who could debug it without being root, and so may see it.
    pub owner: Option<u32>,
    /// The path of its cgroup, as it was last looked up.
    pub cgroup: Option<Arc<str>>,
    /// Whether the kernel has killed it for lack of memory.
    pub oom_killed: bool,
    /// Its process, which may run other images before and after it.
    pub pid: u32,
    /// The process that forked that one.
    pub parent_pid: u32,
    /// The arguments that it was started with.
    pub command: Arc<[String]>,
    /// The title that it has given itself, if any.
    pub title: Option<String>,
    /// When it was forked, was started by an exec, or was found running.
    pub started: u64,
    /// The image for which its perf events were opened, if not for the whole tree: itself, or an ancestor from which it
    /// has inherited them. They are closed when the last image that needs them has ended.
    pub events_of: Option<ImageId>,
    /// Whether it began with a fork, and so has its parent's command.
    pub forked: bool,
    /// Whether it comes from a command that this daemon has launched with the recorder.
    pub is_fast: bool,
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
            is_fast: false,
            objects: None,
        }
    }
}

/// Why an image is no longer traced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// With this status, as `wait` gives it, unless the record was lost.
    Exit(Option<u32>),
    /// Its process has gone on to another program.
    Exec,
    /// It may still be running, but is no longer followed.
    Unfollow,
}

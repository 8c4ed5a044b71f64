//! What a client can ask to have followed, and why that can be refused.

use std::{ffi::OsString, io, time::Duration};

use memtrace_core::HeapMode;

use crate::linux::worker::Stopped;

/// Each tree takes descriptors and a place in the kernel's maps.
pub(super) const MAX_TREES_OF_A_USER: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum FollowError {
    #[error("there is no process {0}. Check the pid with ps")]
    NoSuchProcess(u32),
    #[error("{0} is a thread of process {1}. Follow {1} instead")]
    Thread(u32, u32),
    #[error("process {0} runs no program: it is a kernel thread, or has exited")]
    NoProgram(u32),
    #[error("process {0} is memtraced itself")]
    Ourselves(u32),
    #[error("process {0} is not followed. `memtracectl status` lists those that are")]
    NotFollowed(u32),
    #[error("process {0} is followed as part of the tree of {1}. Unfollow {1} instead")]
    NotRoot(u32, u32),
    #[error("process {0} is followed because of --all or --follow-cgroup. Restart memtraced to change that")]
    Chosen(u32),
    #[error(
        "only root may do that to process {0}: it is another user's, has more rights than you, or is followed for somebody else"
    )]
    NotYours(u32),
    #[error(
        "you are following {MAX_TREES_OF_A_USER} trees, which is the most for one user. Unfollow one first"
    )]
    TooMany,
    #[error("can't trace process {0}: {1}")]
    Refused(u32, io::Error),
    #[error("{0:#}")]
    NoRecorder(anyhow::Error),
    #[error(transparent)]
    Stopped(#[from] Stopped),
}

/// How a tree is to be followed.
#[derive(Default)]
pub struct Order {
    pub heap: Option<HeapMode>,
    pub duration: Option<Duration>,
    /// The command, if the process has done nothing yet but wait to exec it.
    pub launching: Vec<OsString>,
    /// Whether that command is to have the recorder.
    pub fast: bool,
    /// The user who asks, unless that is root.
    pub requester: Option<u32>,
}

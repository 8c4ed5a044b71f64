//! `--fast`: putting the recorder's library where a command can load it, and answering the processes that connect.

mod library;
mod listener;

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::Context;
use memtrace_proto::Recorder;

use self::listener::Listener;
use crate::{bpf::Maps, linux::health::Health};

/// Does nothing until a command first needs it.
pub struct Fast {
    maps: Arc<Maps>,
    health: Health,
    listener: Mutex<Option<Listener>>,
}

impl Fast {
    pub fn new(maps: Arc<Maps>, health: Health) -> Self {
        Self { maps, health, listener: Mutex::default() }
    }

    /// Returns the library's file, and what a command needs in order to use it.
    pub fn prepare(&self) -> anyhow::Result<(PathBuf, Recorder)> {
        let mut listener = self.listener.lock().unwrap_or_else(PoisonError::into_inner);
        let library = library::install()?;
        let listener = match &mut *listener {
            Some(listener) => listener,
            none => none.insert(
                Listener::start(self.maps.clone(), &self.health)
                    .context("can't make the socket for --fast")?,
            ),
        };
        Ok((library.file, Recorder { preload: library.preload, socket: listener.path.clone() }))
    }

    /// Removes the socket.
    pub fn close(&self) {
        self.listener.lock().unwrap_or_else(PoisonError::into_inner).take();
    }
}

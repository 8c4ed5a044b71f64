//! Which processes have a recorder that is connected.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};

use hashbrown::HashMap;

use super::{Bulletin, Connection, RecorderRings};

pub struct Recorders {
    pub bulletin: Arc<Bulletin>,
    by_pid: Mutex<HashMap<u32, Arc<Connection>>>,
    to_drain: mpsc::Sender<Arc<Connection>>,
}

impl Recorders {
    /// Also returns the drain's end.
    pub fn new(bulletin: Bulletin) -> (Self, RecorderRings) {
        let bulletin = Arc::new(bulletin);
        let (to_drain, new) = mpsc::channel();
        (
            Self { bulletin: bulletin.clone(), by_pid: Mutex::default(), to_drain },
            RecorderRings::new(bulletin, new),
        )
    }

    /// Whoever reads a process's mode from the kernel and passes it on holds this meanwhile, so the latest mode wins.
    pub fn lock(&self) -> MutexGuard<'_, HashMap<u32, Arc<Connection>>> {
        self.by_pid.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has its rings emptied, until it is closed. This must come before the process can write to them.
    pub fn start_draining(&self, connection: Arc<Connection>) {
        // If the drain has gone, the recorder finds that the heartbeat has stopped.
        let _ = self.to_drain.send(connection);
    }
}

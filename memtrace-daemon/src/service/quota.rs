//! Limits on what one peer may use at a time, so that it can't starve the others.
//!
//! A peer is a user on the Unix socket, or an address on a TCP port.

use std::{
    hash::Hash,
    sync::{Arc, Weak},
};

use hashbrown::HashMap;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tonic::Status;

use crate::linux::worker::Stopped;

/// Root and the socket's group don't count against this or the next.
const MAX_CONNECTIONS_PER_LISTENER: usize = 512;
const MAX_CONNECTIONS_PER_PEER: usize = 64;

/// Besides what the outbox accounts for, each open reply has a piece or two in its connection's buffers.
const MAX_REPLIES_PER_PEER: usize = 8;

/// Shared by all the connections of one peer.
pub struct Quota {
    connections: Arc<Semaphore>,
    replies: Arc<Semaphore>,
    /// Held during blocking work, so that a peer's many requests take only one thread.
    thread: Arc<Mutex<()>>,
}

impl Default for Quota {
    fn default() -> Self {
        Self {
            connections: Semaphore::new(MAX_CONNECTIONS_PER_PEER).into(),
            replies: Semaphore::new(MAX_REPLIES_PER_PEER).into(),
            thread: Arc::default(),
        }
    }
}

impl Quota {
    /// Waits until the peer may have another open reply. It counts until the permit is dropped.
    pub async fn reply_permit(&self) -> Result<OwnedSemaphorePermit, Stopped> {
        self.replies.clone().acquire_owned().await.map_err(|_| Stopped)
    }

    /// Runs `work` on a thread where it may block, after the peer's earlier work. If the client leaves, the work
    /// still goes on, and the peer's next request still waits for it.
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let guard = self.thread.clone().lock_owned().await;
        let work = move || {
            let _guard = guard;
            work()
        };
        tokio::task::spawn_blocking(work).await.map_err(|_| Stopped)?
    }
}

/// Counts a connection against its peer's limit and its listener's, until it is dropped.
pub struct ConnectionPermit {
    _of_peer: OwnedSemaphorePermit,
    _of_listener: OwnedSemaphorePermit,
}

/// The peers that are connected to one listener.
pub struct Peers<K> {
    quotas: HashMap<K, Weak<Quota>>,
    connections: Arc<Semaphore>,
}

impl<K: Hash + Eq> Peers<K> {
    pub fn new() -> Self {
        Self { quotas: HashMap::new(), connections: Semaphore::new(MAX_CONNECTIONS_PER_LISTENER).into() }
    }

    /// `None` if the peer or the listener has too many connections.
    pub fn admit(&mut self, peer: K) -> Option<(Arc<Quota>, ConnectionPermit)> {
        self.quotas.retain(|_, quota| quota.strong_count() > 0);
        let quota = self.quotas.get(&peer).and_then(Weak::upgrade).unwrap_or_default();
        self.quotas.insert(peer, Arc::downgrade(&quota));
        let permit = ConnectionPermit {
            _of_peer: quota.connections.clone().try_acquire_owned().ok()?,
            _of_listener: self.connections.clone().try_acquire_owned().ok()?,
        };
        Some((quota, permit))
    }
}

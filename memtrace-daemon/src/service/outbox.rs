//! Bounding the memory that replies take while they wait to be read.
//!
//! An outbox makes one reply at a time, and only while those that it holds are within its budget. Otherwise the
//! next client waits, and replies that nobody is reading are thrown away to make room.

use std::{
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use prost::Message;
use tokio::sync::{self, OwnedSemaphorePermit};
use tokio_stream::Stream;
use tonic::Status;

use super::access::{Caller, Rights};
use crate::linux::worker::Stopped;

/// A reply that has not been read from for this long may be thrown away.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// About how much larger a message is in memory than encoded.
const EXPANSION: usize = 4;

/// A reply's pieces, each with the memory that is freed once it is sent.
type Source<T> = Box<dyn Iterator<Item = (T, usize)> + Send>;

/// The part of a reply that its client has yet to read.
pub struct Unread<T> {
    /// `None` once they have been thrown away.
    pieces: Option<Source<T>>,
    /// An estimate of the memory that the pieces take.
    size: usize,
    last_read: Instant,
}

impl<T: Message + 'static> Unread<T> {
    /// Pieces that are made as they are read, from something that takes `size` bytes until the last has been.
    pub fn lazy(pieces: impl Iterator<Item = T> + Send + 'static, size: usize) -> Self {
        Self { pieces: Some(Box::new(pieces.map(|piece| (piece, 0)))), size, last_read: Instant::now() }
    }
}

impl<T: Message + 'static> From<Vec<T>> for Unread<T> {
    fn from(pieces: Vec<T>) -> Self {
        let sizes = Vec::from_iter(pieces.iter().map(memory_size));
        let size = sizes.iter().sum();
        Self { pieces: Some(Box::new(pieces.into_iter().zip(sizes))), size, last_read: Instant::now() }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Lets an outbox hold replies of different types.
trait HeldReply: Send + Sync {
    fn size(&self) -> usize;
    fn discard_if_idle(&self, idle_timeout: Duration);
}

impl<T: Send> HeldReply for Mutex<Unread<T>> {
    fn size(&self) -> usize {
        lock(self).size
    }

    fn discard_if_idle(&self, idle_timeout: Duration) {
        let mut unread = lock(self);
        if unread.size > 0 && unread.last_read.elapsed() >= idle_timeout {
            unread.pieces = None;
            unread.size = 0;
        }
    }
}

/// A reply's pieces, as a stream.
pub struct Pieces<T> {
    unread: Arc<Mutex<Unread<T>>>,
    _permit: OwnedSemaphorePermit,
}

impl<T: Message> Stream for Pieces<T> {
    type Item = Result<T, Status>;

    fn poll_next(self: Pin<&mut Self>, _: &mut Context) -> Poll<Option<Self::Item>> {
        let mut unread = lock(&self.unread);
        let Some(piece) = unread.pieces.as_mut().map(Iterator::next) else {
            let why = "the reply was dropped, because it was not being read and other clients were waiting";
            return Poll::Ready(Some(Err(Status::resource_exhausted(why))));
        };
        unread.size -= piece.as_ref().map_or(unread.size, |&(_, size)| size);
        unread.last_read = Instant::now();
        Poll::Ready(piece.map(|(piece, _)| Ok(piece)))
    }
}

/// About how much memory a message takes.
pub fn memory_size(piece: &impl Message) -> usize {
    piece.encoded_len() * EXPANSION
}

/// Cuts a reply that is plain bytes into pieces.
pub fn chunks(bytes: &[u8]) -> Vec<Vec<u8>> {
    bytes.chunks(1 << 20).map(Vec::from).collect()
}

struct Outbox {
    /// In bytes.
    budget: usize,
    /// Locked while a reply is being made.
    held: Arc<sync::Mutex<Vec<Weak<dyn HeldReply>>>>,
}

/// One for each kind of caller, so that neither users nor scrapers can keep root waiting.
pub struct Outboxes {
    privileged: Outbox,
    users: Outbox,
    scrapers: Outbox,
    idle_timeout: Duration,
}

impl Outboxes {
    pub fn new(max_memory: u64) -> Self {
        let outbox = |budget| Outbox { budget: budget as usize, held: Arc::default() };
        Self {
            privileged: outbox(max_memory / 8),
            users: outbox(max_memory / 32),
            scrapers: outbox(max_memory / 64),
            idle_timeout: IDLE_TIMEOUT,
        }
    }

    /// Waits until the caller's outbox has room, and then runs `make` on a thread where it may block.
    pub async fn send<T: Message + 'static, R: Into<Unread<T>>>(
        &self,
        caller: &Caller,
        make: impl FnOnce() -> Result<R, Status> + Send + 'static,
    ) -> Result<Pieces<T>, Status> {
        let outbox = match caller.rights {
            Rights::Full => &self.privileged,
            Rights::User(_) => &self.users,
            Rights::Scraper(_) | Rights::Unauthenticated => &self.scrapers,
        };
        let permit = caller.quota.reply_permit().await?;
        let mut held = outbox.held.clone().lock_owned().await;
        held.retain(|reply| reply.strong_count() > 0);
        while held.iter().filter_map(Weak::upgrade).map(|reply| reply.size()).sum::<usize>() > outbox.budget {
            tokio::time::sleep(Duration::from_millis(10)).await;
            held.iter().filter_map(Weak::upgrade).for_each(|reply| reply.discard_if_idle(self.idle_timeout));
        }
        // This goes on even if the client leaves, and the outbox stays locked until it is done.
        let make = move || {
            let unread = Arc::new(Mutex::new(make()?.into()));
            held.push(Arc::downgrade(&unread) as _);
            Ok(Pieces { unread, _permit: permit })
        };
        tokio::task::spawn_blocking(make).await.map_err(|_| Stopped)?
    }
}

#[cfg(test)]
mod tests {
    use tokio_stream::StreamExt;

    use super::*;

    async fn ask(outboxes: &Outboxes, caller: &Caller) -> Pieces<Vec<u8>> {
        outboxes.send(caller, || Ok(chunks(&vec![1; 2 << 20]))).await.unwrap()
    }

    async fn waits(reply: impl Future) -> bool {
        tokio::time::timeout(Duration::from_millis(50), reply).await.is_err()
    }

    fn caller(rights: Rights) -> Caller {
        Caller { rights, pid: None, quota: Arc::default() }
    }

    #[tokio::test]
    async fn a_full_outbox_waits_for_readers_and_drops_what_is_not_read() {
        let mut outboxes = Outboxes { idle_timeout: Duration::MAX, ..Outboxes::new(64 << 20) };
        let one = caller(Rights::User(1));
        let other = caller(Rights::User(2));
        let mut first = ask(&outboxes, &one).await;
        assert!(waits(ask(&outboxes, &other)).await);
        ask(&outboxes, &caller(Rights::Full)).await;
        assert!(first.next().await.unwrap().is_ok() && first.next().await.unwrap().is_ok());

        let mut stalled = ask(&outboxes, &other).await;
        outboxes.idle_timeout = Duration::ZERO;
        ask(&outboxes, &one).await;
        assert_eq!(stalled.next().await.unwrap().unwrap_err().code(), tonic::Code::ResourceExhausted);
        assert!(first.next().await.is_none());
    }

    #[tokio::test]
    async fn a_user_with_eight_open_replies_only_holds_up_that_user() {
        let outboxes = Outboxes::new(u64::MAX);
        let greedy = caller(Rights::User(1));
        let mut open = Vec::new();
        for _ in 0..8 {
            open.push(ask(&outboxes, &greedy).await);
        }
        assert!(waits(ask(&outboxes, &greedy)).await);
        ask(&outboxes, &caller(Rights::User(2))).await;
        open.pop();
        ask(&outboxes, &greedy).await;
    }
}

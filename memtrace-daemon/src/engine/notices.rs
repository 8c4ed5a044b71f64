//! Telling the world what has happened to a process, and taking the books at the moment when memory runs out.

use memtrace_proto::event::Kind;
use memtrace_report::units::bytes;

use super::{Capture, Closing, Engine, Query};
use crate::{
    clock::{self, SECOND},
    memory::Rss,
    process::{End, Identity, Image, ImageId},
};

/// A resident set has to grow by this much, and by a quarter, to be worth an event.
const MIN_GROWTH: u64 = 64 << 20;

/// A program can catch any number of errors. Its books keep the latest.
const BETWEEN_GPU_ERRORS: u64 = 60 * SECOND;

pub struct Notice {
    pub kind: Kind,
    pub time: u64,
    pub identity: Identity,
    pub end: Option<(End, u64)>,
    pub rss: Option<u64>,
    pub detail: String,
}

/// None of its methods may wait.
pub trait Listener: Send {
    /// Whether anybody wants notices that come with no books.
    fn is_listening(&self) -> bool;
    fn tell(&self, notice: Notice);
    /// Whether the last capture has been dealt with.
    fn is_ready(&self) -> bool;
    fn wants_books(&self) -> bool;
    fn tell_incidents(&self, notices: Vec<Notice>, capture: Option<Capture>);
    fn close(&self, closing: Closing);
}

/// The notices that wait for their capture. When a whole cgroup is killed, they share one.
#[derive(Default)]
pub struct Incidents(Vec<Notice>);

fn notice(image: &Image, kind: Kind, time: u64, detail: String) -> Notice {
    let rss = image.memory.rss.last.map(|rss| rss.total());
    Notice { kind, time, identity: image.identity.clone(), end: None, rss, detail }
}

impl Engine {
    pub(super) fn announce_start(&self, image: &Image) {
        if !image.stand_in && self.listener.is_listening() {
            self.listener.tell(notice(image, Kind::Started, image.identity.started, "it has started".into()));
        }
    }

    pub(super) fn announce_end(&self, image: &Image, end: End, time: u64) {
        if self.listener.is_listening() {
            let detail = match end {
                End::Exit(_) => "it has exited",
                End::Exec => "it has replaced its program",
                End::Unfollow => "it is no longer followed",
            };
            self.listener
                .tell(Notice { end: Some((end, time)), ..notice(image, Kind::Ended, time, detail.into()) });
        }
    }

    pub(super) fn note_rss(&mut self, id: ImageId, time: u64, rss: Rss) {
        let Some(image) = self.running.get_mut(&id) else { return };
        image.memory.rss.record(time, rss);
        let now = rss.total();
        let floor = image.rss_floor.min(rss.total());
        let has_grown = now - floor >= MIN_GROWTH.max(floor / 4);
        image.rss_floor = if has_grown { now } else { floor };
        if has_grown && self.listener.is_listening() {
            let detail = format!("its resident set has grown from {} to {}", bytes(floor), bytes(now));
            self.listener.tell(notice(image, Kind::Growth, time, detail));
        }
        let Some(threshold) = self.settings.rss_threshold else { return };
        // One that hovers there is announced once.
        let above = now >= if image.above_threshold { threshold - threshold / 10 } else { threshold };
        if !std::mem::replace(&mut image.above_threshold, above) && above {
            self.incident(
                id,
                Kind::RssThreshold,
                time,
                format!("its resident set has passed {}", bytes(threshold)),
            );
        }
    }

    pub(super) fn note_oom_kill(&mut self, id: ImageId, time: u64) {
        if self
            .running
            .get_mut(&id)
            .is_some_and(|image| !std::mem::replace(&mut image.identity.oom_killed, true))
        {
            self.incident(id, Kind::OomKill, time, "the kernel has killed it for lack of memory".into());
        }
    }

    /// If the image's last record has found no room on a GPU.
    pub(super) fn note_gpu_error(&mut self, id: ImageId, time: u64) {
        let Some(image) = self.running.get_mut(&id) else { return };
        let Some((domain, size)) = image.memory.ran_out.take() else { return };
        let device = domain.device().unwrap_or("a GPU".into());
        let detail = format!("{device} had no room for {}", bytes(size));
        if image.ran_out_at.is_none_or(|last| time >= last + BETWEEN_GPU_ERRORS) {
            image.ran_out_at = Some(time);
            self.incident(id, Kind::CudaOutOfMemory, time, detail);
        } else if self.listener.is_listening() {
            self.listener.tell(notice(image, Kind::CudaOutOfMemory, time, detail));
        }
    }

    fn incident(&mut self, id: ImageId, kind: Kind, time: u64, detail: String) {
        self.incidents.0.extend(self.running.get(&id).map(|image| notice(image, kind, time, detail)));
        self.report_incidents(false);
    }

    /// Unless it is `urgent`, this waits while the last capture is being saved.
    pub fn report_incidents(&mut self, urgent: bool) {
        if !self.incidents.0.is_empty() && (urgent || self.listener.is_ready()) {
            let capture = self.listener.wants_books().then(|| self.books_at(&Query::default(), clock::now()));
            self.listener.tell_incidents(std::mem::take(&mut self.incidents.0), capture);
        }
    }
}

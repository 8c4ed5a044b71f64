//! Deciding which changes to a process are worth an event, and which are incidents, at which the books are saved.

use hashbrown::HashMap;

use crate::{
    ImageId, SECOND,
    domain::Rss,
    effect::{Effect, Effects, Happening, Notice},
    process::Image,
};

/// A resident set has to grow by this much, and by a quarter, to be worth an event.
const MIN_GROWTH: u64 = 64 << 20;

/// A program can catch any number of errors, so only one in this time is an incident. Its books keep the latest.
const BETWEEN_GPU_INCIDENTS: u64 = 60 * SECOND;

/// What has been announced of one image.
#[derive(Default)]
struct Announced {
    /// Its resident set's lowest point since it was last announced to have grown.
    lowest_rss: Option<u64>,
    is_above_threshold: bool,
    last_gpu_incident: Option<u64>,
}

pub fn notice(image: &Image, what: Happening, time: u64) -> Notice {
    Notice { what, time, identity: image.identity.clone(), rss: image.memory.rss.last.map(|rss| rss.total()) }
}

pub struct Alerts {
    /// `--snapshot-at-rss`.
    rss_threshold: Option<u64>,
    images: HashMap<ImageId, Announced>,
    /// The incidents that wait for a copy of the books. When a whole cgroup is killed, they share one.
    incidents: Vec<Notice>,
    /// How many copies the daemon has yet to save.
    unsaved: usize,
}

impl Alerts {
    pub fn new(rss_threshold: Option<u64>) -> Self {
        Self { rss_threshold, images: HashMap::new(), incidents: Vec::new(), unsaved: 0 }
    }

    /// The child of a process that is above the threshold starts above it, which is no news.
    pub fn note_fork(&mut self, parent: ImageId, child: ImageId) {
        if self.images.get(&parent).is_some_and(|it| it.is_above_threshold) {
            self.images.entry(child).or_default().is_above_threshold = true;
        }
    }

    pub fn note_rss(&mut self, image: &mut Image, time: u64, rss: Rss, effects: &mut Effects) {
        image.memory.rss.record(time, rss);
        let announced = self.images.entry(image.identity.id).or_default();
        let size = rss.total();
        let lowest = announced.lowest_rss.map_or(size, |lowest| lowest.min(size));
        let has_grown = size - lowest >= MIN_GROWTH.max(lowest / 4);
        announced.lowest_rss = Some(if has_grown { size } else { lowest });
        if has_grown {
            effects.push(Effect::Notify(notice(image, Happening::Grown { from: lowest, to: size }, time)));
        }
        let Some(threshold) = self.rss_threshold else { return };
        // It has to fall a tenth below to be announced again, or one that hovers there would be all the time.
        let was_above = announced.is_above_threshold;
        announced.is_above_threshold = size >= if was_above { threshold - threshold / 10 } else { threshold };
        if announced.is_above_threshold && !was_above {
            self.incidents.push(notice(image, Happening::PassedThreshold(threshold), time));
        }
    }

    pub fn note_oom_kill(&mut self, image: &mut Image, time: u64) {
        if !std::mem::replace(&mut image.identity.oom_killed, true) {
            self.incidents.push(notice(image, Happening::OomKilled, time));
        }
    }

    /// Announces it if the image's last record has found no room on a GPU.
    pub fn check_gpu(&mut self, image: &mut Image, time: u64, effects: &mut Effects) {
        let Some((domain, size)) = image.memory.out_of_memory.take() else { return };
        let notice = notice(image, Happening::GpuOutOfMemory(domain, size), time);
        let last = &mut self.images.entry(image.identity.id).or_default().last_gpu_incident;
        if last.is_none_or(|last| time >= last + BETWEEN_GPU_INCIDENTS) {
            *last = Some(time);
            self.incidents.push(notice);
        } else {
            effects.push(Effect::Notify(notice));
        }
    }

    /// Whether there are incidents, and the last ones have been saved. Only one copy of the books waits at a time.
    pub fn has_due_incidents(&self) -> bool {
        !self.incidents.is_empty() && self.unsaved == 0
    }

    pub fn take_incidents(&mut self) -> Option<Vec<Notice>> {
        let incidents = Some(std::mem::take(&mut self.incidents)).filter(|all| !all.is_empty())?;
        self.unsaved += 1;
        Some(incidents)
    }

    pub fn note_saved(&mut self) {
        self.unsaved = self.unsaved.saturating_sub(1);
    }

    pub fn sweep(&mut self, is_running: impl Fn(ImageId) -> bool) {
        self.images.retain(|&id, _| is_running(id));
    }
}

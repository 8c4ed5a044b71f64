//! Finding the forks, execs and exits whose records were lost, by comparing our processes with the kernel's.
//!
//! Records that are still on their way explain most differences. So a difference only counts if it is still there once
//! the books have passed the moment at which it was found.

use super::processes::Processes;
use crate::{
    ImageId, TreeId,
    effect::{Effect, Effects, Need},
    event::Audited,
};

/// Where we and the kernel disagreed at one moment.
struct Differences {
    time: u64,
    /// Running here and not there.
    gone: Vec<ImageId>,
    /// Running there and not here.
    unknown: Vec<(u32, ImageId, TreeId)>,
}

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    Comparing,
    Waiting(Differences),
    Confirming(Differences),
}

#[derive(Default)]
pub struct Audit {
    stage: Stage,
    /// How many events had been lost when the last audit began.
    losses: u64,
}

impl Audit {
    /// Starts an audit if more events have been lost, or takes the one that is under way a step further.
    pub fn advance(&mut self, complete_until: u64, processes: &Processes, effects: &mut Effects) {
        let losses = processes.losses.dropped + processes.losses.skipped;
        let mut compare = |unknown: &[(u32, ImageId, TreeId)]| {
            let ours = processes.running.values().filter(|image| image.ended.is_none());
            let ours = ours.map(|image| (image.identity.pid, image.identity.id));
            effects.push(Effect::Audit(
                ours.chain(unknown.iter().map(|&(pid, image, _)| (pid, image))).collect(),
            ));
        };
        self.stage = match std::mem::take(&mut self.stage) {
            Stage::Idle if losses != self.losses => {
                self.losses = losses;
                compare(&[]);
                Stage::Comparing
            }
            Stage::Waiting(differences) if differences.time < complete_until => {
                compare(&differences.unknown);
                Stage::Confirming(differences)
            }
            stage => stage,
        };
    }

    /// Takes the result of a comparison. Returns the images whose end was lost, each with a time by which it had ended.
    pub fn take_result(
        &mut self,
        Audited { gone, mut followed }: Audited,
        now: u64,
        processes: &Processes,
        effects: &mut Effects,
    ) -> Vec<(ImageId, u64)> {
        let is_known = |image: &ImageId| processes.running.contains_key(image);
        let Stage::Confirming(first) = std::mem::take(&mut self.stage) else {
            followed.retain(|(_, image, _)| !is_known(image));
            self.stage = Stage::Waiting(Differences { time: now, gone, unknown: followed });
            return Vec::new();
        };
        // These go out before the others are closed, which could make a tree look empty.
        for (pid, image, tree) in first.unknown {
            if !is_known(&image) && !gone.contains(&image) {
                effects.need(tree, Need::Recover { image, pid });
            }
        }
        let ended = first.gone.into_iter().filter(|image| is_known(image) && gone.contains(image));
        ended.map(|image| (image, first.time)).collect()
    }
}

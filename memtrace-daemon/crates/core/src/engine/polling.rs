//! Deciding when to look a process up in `/proc`, for what no record tells.

use std::collections::VecDeque;

use super::processes::Processes;
use crate::{
    ImageId, SECOND,
    effect::{Effect, Effects, LookUp},
    process::Identity,
};

/// Servers give their workers titles just after the fork. A worker's is read once at this age, so that it is
/// known even if the worker is gone by the next snapshot.
const TITLE_AGE: u64 = SECOND / 4;

/// Records tell of most changes to a resident set. For the rest, this many processes are looked up each second.
const POLLS_PER_SECOND: usize = 40;

#[derive(Default)]
pub struct Polling {
    /// The images whose titles have not been read, oldest first, and when each started.
    young: VecDeque<(u64, ImageId)>,
    /// The images whose resident sets have yet to be read in this round.
    unpolled: Vec<ImageId>,
}

fn look_up(image: ImageId, with_details: bool, processes: &Processes) -> Option<Effect> {
    let pid = processes.running.get(&image)?.identity.pid;
    Some(Effect::LookUp(LookUp { image, pid, with_details }))
}

impl Polling {
    pub fn note_start(&mut self, identity: &Identity) {
        self.young.push_back((identity.started, identity.id));
    }

    pub fn read_titles(&mut self, time: u64, processes: &Processes, effects: &mut Effects) {
        while let Some((_, image)) = self.young.pop_front_if(|(started, _)| *started + TITLE_AGE < time) {
            effects.0.extend(look_up(image, true, processes));
        }
    }

    /// To be called once a second.
    pub fn read_resident_sets(&mut self, processes: &Processes, effects: &mut Effects) {
        if self.unpolled.is_empty() {
            self.unpolled.extend(processes.visible().map(|image| image.identity.id));
        }
        let turn = self.unpolled.drain(self.unpolled.len().saturating_sub(POLLS_PER_SECOND)..);
        effects.0.extend(turn.filter_map(|image| look_up(image, false, processes)));
    }
}

//! What the engine does from time to time, with no record to prompt it.

use std::collections::VecDeque;

use super::{Engine, Need, Request, pressure::GRACE};
use crate::{
    clock::{self, SECOND},
    process::{End, Identity, ImageId, TreeId, gap::Gap, place, running},
};

/// Servers give their workers titles just after the fork. A worker's is read once at this age, so that it is
/// known even if the worker is gone by the next snapshot.
const TITLE_AGE: u64 = SECOND / 4;

/// A program that compiles Python all the time defines new ids all the time.
const MAX_DEFINITIONS: u64 = 250_000;

/// Records tell of most changes to a resident set. For the rest, this many processes are looked up each second.
const POLLS: usize = 40;

#[derive(Default)]
pub struct Upkeep {
    /// The images that have yet to be looked up in this turn.
    unpolled: Vec<ImageId>,
    /// The images whose titles have not been read, oldest first.
    young: VecDeque<(u64, ImageId)>,
    last_round: u64,
    next_sweep: u64,
    /// When the kernel was last told to send its definitions again, until the older ones have been dropped.
    pub resent: Option<u64>,
    /// How many events the kernel had lost at the last audit.
    lost_at_audit: u64,
    audit: Option<Audit>,
}

/// Where the engine and the kernel disagreed at one moment. Records that are on their way explain most of it.
struct Audit {
    time: u64,
    /// Running here and not there.
    gone: Vec<ImageId>,
    /// Running there and not here.
    unknown: Vec<(u32, ImageId, TreeId)>,
}

impl Upkeep {
    pub fn note_start(&mut self, identity: &Identity) {
        self.young.push_back((identity.started, identity.id));
    }
}

impl Engine {
    /// Reads what only `/proc` tells, and a process can change. If it has exec'd or exited meanwhile, that may be
    /// another program's.
    pub(super) fn look_up(&mut self, id: ImageId) {
        let Some(identity) = self.running.get_mut(&id).map(|image| &mut image.identity) else { return };
        let pid = identity.pid;
        // A process can stop being its user's to debug, as ssh-agent does.
        let owner = identity.owner.filter(|&owner| running::owner(pid) == Some(owner));
        let command = running::command(pid);
        let cgroup = place::cgroup(pid);
        let uid = running::uid(pid);
        if let Some(now) = command.filter(|_| self.maps.is_running(pid, id.0)) {
            let now = now.join(" ");
            let before = identity.command.join(" ");
            identity.label = if now.trim_end() == before.trim_end() { String::new() } else { now };
            (identity.cgroup, identity.uid, identity.owner) = (cgroup.map(Into::into), uid, owner);
        }
        self.poll_rss(id);
    }

    fn poll_rss(&mut self, id: ImageId) {
        let Some(pid) = self.running.get(&id).filter(|image| !image.stand_in).map(|it| it.identity.pid)
        else {
            return;
        };
        if let Some(rss) = running::rss(pid).filter(|_| self.maps.is_running(pid, id.0)) {
            self.note_rss(id, clock::now(), rss);
        }
    }

    /// `time` is the moment up to which the books are complete.
    pub(super) fn keep_up(&mut self, time: u64) {
        while let Some((_, id)) = self.upkeep.young.pop_front_if(|(started, _)| *started + TITLE_AGE < time) {
            self.look_up(id);
        }
        self.report_incidents(false);
        self.close_idle_files(time);
        self.watch_memory(time);
        if time < self.upkeep.last_round + SECOND {
            return;
        }
        self.upkeep.last_round = time;
        (self.request)(Request::Tick);
        if self.upkeep.unpolled.is_empty() {
            self.upkeep.unpolled.extend(self.running.keys());
        }
        let turn = self.upkeep.unpolled.split_off(self.upkeep.unpolled.len().saturating_sub(POLLS));
        turn.into_iter().for_each(|id| self.poll_rss(id));
        if time >= self.upkeep.next_sweep {
            self.upkeep.next_sweep = clock::now() + 10 * SECOND;
            match self.upkeep.resent {
                Some(resent) if time > resent + GRACE => self.forget_definitions(),
                None if self.unwinder.definitions > MAX_DEFINITIONS => self.resend_definitions(),
                _ => {}
            }
            self.running
                .values_mut()
                .for_each(|image| image.forget_unloaded(|file| self.unwinder.has_frames(file)));
            self.files.sweep();
            self.unwinder.sweep();
            self.unwinder.forget_files(|file| self.files.is_kept(file));
            self.unfollowed.retain(|_, when| time < *when + 10 * SECOND);
        }
        if let Some(audit) = self.upkeep.audit.take_if(|audit| audit.time < time) {
            self.settle(audit);
        }
        let lost = self.maps.lost() + self.skipped_runs;
        if self.upkeep.audit.is_none() && lost != self.upkeep.lost_at_audit {
            self.upkeep.lost_at_audit = lost;
            self.upkeep.audit = Some(self.audit());
        }
    }

    /// After a loss, looks for forks, execs and exits that we have missed.
    fn audit(&self) -> Audit {
        let ours = self.running.values().filter(|image| image.ended.is_none()).map(|image| &image.identity);
        let gone =
            ours.filter(|it| !self.maps.is_running(it.pid, it.id.0)).map(|identity| identity.id).collect();
        let theirs =
            self.maps.processes().into_iter().map(|(pid, it)| (pid, ImageId(it.image), TreeId(it.tree)));
        let unknown = theirs.filter(|(_, id, _)| !self.running.contains_key(id)).collect();
        Audit { time: clock::now(), gone, unknown }
    }

    fn settle(&mut self, audit: Audit) {
        // Before the others are closed, which could make a tree look empty.
        for (pid, id, tree) in audit.unknown {
            if !self.running.contains_key(&id) && self.maps.is_running(pid, id.0) {
                self.ask(tree, Need::Introduction(pid, id));
            }
        }
        for id in audit.gone {
            if self.running.get(&id).is_some_and(|image| !self.maps.is_running(image.identity.pid, id.0)) {
                self.note(id, Gap::LostLifecycle);
                self.close(id, End::Exit(None), audit.time);
            }
        }
    }
}

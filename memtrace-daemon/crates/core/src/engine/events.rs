//! What each event does: the ticks of the clock, and the results of effects.

use std::sync::Arc;

use hashbrown::HashMap;

use super::{Engine, Query, pressure::Progress};
use crate::{
    ImageId, SECOND,
    effect::{Effect, Relief},
    event::{Details, Event, LookedUp},
    file::{MappedFile, Mapping},
    process::{End, Gap, ObjectAllocator, Role},
    question::{Answer, Question, Ticket},
};

/// The longest that a record is parked. The daemon gives up on each single read sooner, but a process can need any number.
const MAX_PARKED: u64 = 10 * SECOND;

impl Engine {
    /// Takes an event.
    pub fn handle(&mut self, event: Event) {
        match event {
            Event::Tick { complete_until, names_weight } => self.tick(complete_until, names_weight),
            Event::Answer(ticket, answer) => self.take_answer(ticket, answer),
            Event::StopWaiting => self.give_up(self.parking.awaited_since(self.now)),
            Event::Losses { total, by_image } => {
                self.processes.losses.dropped = total;
                self.processes.losses.by_image = by_image;
            }
            Event::SkippedRuns(runs) => self.processes.note_skipped_runs(runs, self.now),
            Event::Inspected(file, part, allocators) => file.set_allocators(part, allocators),
            Event::FilesInTheWay(files) => {
                // No file has lingered long enough by time 0, so only these are closed.
                self.files.close_idle(0, &files, &mut self.unwinder, &mut self.effects)
            }
            Event::LookedUp(found) => self.take_look_up(found),
            Event::Audited(result) => {
                for (id, time) in
                    self.upkeep.audit.take_result(result, self.now, &self.processes, &mut self.effects)
                {
                    self.processes.add_gap(id, Gap::LostLifecycle);
                    self.close(id, End::Exit(None), time);
                }
            }
            Event::Evicted(id) => {
                let Some(pid) = self.processes.running.get(&id).map(|image| image.identity.pid) else {
                    return;
                };
                self.upkeep.pressure.count(Relief::Unfollow { pid }, &mut self.effects);
                self.stop_following(id, Gap::UnfollowedForMemory);
            }
            Event::IncidentsSaved => self.alerts.note_saved(),
        }
        self.report_due_incidents();
    }

    fn tick(&mut self, delivered_until: u64, names_weight: usize) {
        self.give_up_overdue();
        let complete_until =
            self.parking.incomplete_from(None).map_or(delivered_until, |held| held.min(delivered_until));
        let progress = Progress {
            now: self.now,
            delivered_until,
            complete_until,
            events: self.tally.events,
            names_weight,
        };
        self.upkeep.run(
            progress,
            &self.parking,
            &mut self.processes,
            &mut self.files,
            &mut self.unwinder,
            &mut self.effects,
        );
        self.late_orders.sweep(complete_until, |id| self.parking.queue_of(id).is_some());
        self.alerts.sweep(|id| self.processes.running.contains_key(&id));
    }

    /// Does without the answers for which a record has been parked for [`MAX_PARKED`].
    pub(super) fn give_up_overdue(&mut self) {
        let overdue = self.parking.awaited_since(self.now.saturating_sub(MAX_PARKED));
        self.parking.has_overdue = !overdue.is_empty();
        self.give_up(overdue);
    }

    /// Goes on as if these questions could not be answered.
    pub(super) fn give_up(&mut self, questions: HashMap<Ticket, Question>) {
        for (ticket, question) in questions {
            self.take_answer(ticket, question.unanswered());
        }
    }

    fn take_answer(&mut self, ticket: Ticket, answer: Answer) {
        let is_first = self.parking.answered(ticket);
        match answer {
            Answer::File(mapping, info) if is_first || info.is_some() => {
                let was_open = self.files.table.find_open(mapping.stamp, mapping.inode).is_some();
                let file = self.files.opened(&mapping, info, self.now);
                if !was_open && self.files.table.is_open(file.id) {
                    self.revisit(&file);
                }
                if is_first {
                    self.map_file(&mapping, file);
                }
            }
            Answer::Table(file, read)
                if is_first || (read.is_some() && self.files.table.is_open(file.id)) =>
            {
                self.unwinder.rules.set_table(&file, read, self.now, &mut self.effects);
            }
            Answer::Constant(constant, text) => self.unwinder.set_constant(constant, text),
            Answer::PythonMalloc(id, Some(setting)) => {
                if let Some(identity) = self.processes.running.get_mut(&id).map(|image| &mut image.identity) {
                    identity.objects = Some(ObjectAllocator::chosen_by(&setting, &identity.command));
                }
            }
            Answer::Mappings(id, Some(found)) => self.add_found_mappings(id, found),
            Answer::Mappings(id, None) if is_first => self.processes.add_gap(id, Gap::MappingMissed),
            Answer::File(..) | Answer::Table(..) | Answer::PythonMalloc(..) | Answer::Mappings(..) => {}
        }
    }

    /// Catches up with a file that has just been opened, for the processes that mapped it when it could not be.
    fn revisit(&mut self, file: &Arc<MappedFile>) {
        self.unwinder.rules.retry(file.id, &mut self.effects);
        if !self.files.users.is_used(file.id) {
            return;
        }
        let mut earlier: Vec<(ImageId, Mapping, u64)> = Vec::new();
        for (&id, image) in &self.processes.running {
            if let Some(time) = image.code.file(file.id).and_then(|used| used.last_mapped) {
                earlier
                    .extend(image.code.mappings.of_file(file.id).map(|mapping| (id, mapping.clone(), time)));
            }
        }
        earlier.into_iter().for_each(|(id, mapping, time)| self.map(id, mapping, time));
    }

    fn take_look_up(&mut self, LookedUp { image, time, rss, details }: LookedUp) {
        let Some(image) = self.processes.running.get_mut(&image) else { return };
        if let Some(Details { command, cgroup, uid, owner }) = details {
            let identity = &mut image.identity;
            let command = command.join(" ");
            identity.title = (command.trim_end() != identity.command.join(" ").trim_end()).then_some(command);
            identity.cgroup = cgroup;
            identity.uid = uid;
            // A process can stop being its user's to debug, as ssh-agent does, but never becomes another's.
            identity.owner = identity.owner.filter(|&before| owner == Some(before));
        }
        // Parked records have older figures, and the allocations that would explain an incident.
        let is_parked = self.parking.queue_of(image.identity.id).is_some();
        if let Some(rss) = rss.filter(|_| image.role == Role::Program && !is_parked) {
            self.alerts.note_rss(image, time, rss, &mut self.effects);
        }
    }

    #[inline]
    pub(super) fn report_due_incidents(&mut self) {
        if self.alerts.has_due_incidents() {
            self.report_incidents();
        }
    }

    /// Passes on the incidents that wait, even if the last ones are still being saved.
    pub fn report_incidents(&mut self) {
        if let Some(notices) = self.alerts.take_incidents() {
            let capture = self.settings.saves_incidents.then(|| self.capture(&Query::default()));
            self.effects.push(Effect::Incidents(notices, capture));
        }
    }
}

//! Having the pool answer the engine's questions.

use std::sync::Arc;

use memtrace_core::{
    event::Event,
    question::{Answer, Question, Ticket},
};

use super::replies::{Replies, Reply};
use crate::{
    bpf::Maps,
    files::{self, OpenFiles},
    linux::{
        pool::{self, Group, Item, Priority, Subject},
        process,
    },
    unwind,
};

/// Starts the read. Its answer goes to `replies`, and is an empty one if it stalls.
pub fn ask(ticket: Ticket, question: Question, files: &OpenFiles, maps: &Arc<Maps>, replies: &Replies) {
    let files = files.clone();
    let maps = maps.clone();
    let replies = replies.clone();
    let answer = {
        let replies = replies.clone();
        move |answer| replies.tell(Event::Answer(ticket, answer))
    };
    match question {
        Question::File(mapping) => {
            let subject =
                Subject { group: Group::Opening(mapping.tree, mapping.uid), item: Item::File(mapping.inode) };
            let wanted = mapping.clone();
            let done = move |open: Result<_, _>| {
                replies.send(Reply::File(ticket, mapping.clone(), open.ok().flatten()))
            };
            pool::post(subject, Priority::Urgent, move || files.open_mapped(&wanted), done);
        }
        Question::Table(file) => match files.get(&file) {
            Some(open) => {
                let wanted = file.clone();
                let own = open.clone();
                let debug_frame = move || files.debug_sources.debug_frame(&wanted, &own);
                open.post(
                    |contents, info| unwind::read_table(contents, info, debug_frame),
                    move |read| answer(Answer::Table(file.clone(), read.ok())),
                )
            }
            None => answer(Answer::Table(file, None)),
        },
        Question::Constant(file, constant) => match files.get(&file) {
            Some(open) => open.post(
                move |contents, info| unwind::python::read_constant(contents, info, constant),
                move |text| answer(Answer::Constant(constant, text.ok().flatten())),
            ),
            None => answer(Answer::Constant(constant, None)),
        },
        // In this and the next, what was read is another program's if the process has moved on meanwhile.
        Question::PythonMalloc { image, pid } => {
            let read =
                move || process::variable(pid, "PYTHONMALLOC").filter(|_| maps.is_running(pid, image.0));
            let done = move |value: Result<_, _>| answer(Answer::PythonMalloc(image, value.ok().flatten()));
            pool::post(process::subject(pid), Priority::Urgent, read, done);
        }
        Question::Mappings { image, pid } => {
            let read = move || files::mapped_by(&files, pid).filter(|_| maps.is_running(pid, image.0));
            let done =
                move |found: Result<_, _>| replies.send(Reply::Mappings(ticket, image, found.ok().flatten()));
            pool::post(process::subject(pid), Priority::Urgent, read, done);
        }
    }
}

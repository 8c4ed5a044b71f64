//! Teaching the kernel the unwind rules of a command's files before the command starts.
//!
//! A loop at a call site that has no rule fills a ring with copies of its stack in about ten milliseconds. On a busy
//! machine the daemon can be kept from a CPU for longer than that.

use std::{path::PathBuf, sync::mpsc};

use super::Membership;
use crate::{
    linux::pool::{self, Group, Item, Priority, Subject},
    unwind,
};

/// The command waits for this, so only so many files are opened, and so many bytes of code taught.
const MAX_FILES: usize = 32;
const MAX_CODE: u64 = 8 << 20;

/// Teaches the smallest of the files on the pool. The result waits until that is done or has stalled.
pub fn begin(members: &Membership, paths: Vec<PathBuf>, group: Group) -> impl FnOnce() + use<> {
    let files = members.files.clone();
    let maps = members.maps.clone();
    let subject = Subject { group, item: Item::of_paths(&paths) };
    let has_work = !paths.is_empty();
    let teach = move || {
        let opened = paths.iter().take(MAX_FILES).filter_map(|path| files.open_path(path));
        let mut by_size = Vec::from_iter(opened.map(|open| {
            let lens = open.info.segments.code().map(|(code, _)| code.end - code.start);
            (lens.fold(0, u64::saturating_add), open)
        }));
        by_size.sort_by_key(|&(len, _)| len);
        let mut room = MAX_CODE;
        for (len, open) in by_size {
            let Some(left) = room.checked_sub(len) else { break };
            room = left;
            open.read(unwind::all_rules)
                .unwrap_or_default()
                .iter()
                .for_each(|page| maps.add_page_rules(page));
        }
    };
    let (done, is_done) = mpsc::channel();
    if has_work {
        pool::post(subject, Priority::Normal, teach, move |_| _ = done.send(()));
    }
    move || _ = is_done.recv()
}

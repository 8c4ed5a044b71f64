//! How much a text report shows.

use std::rc::Rc;

use memtrace_proto::Snapshot;

use crate::{
    display::paint::Paint,
    model::{domain::is_of_pages, own::OwnCode, view::View},
    transform::{group::Group, selection::Selection},
};

/// A report's options and limits.
#[derive(Clone)]
pub struct Layout {
    pub paint: Paint,
    pub view: View,
    pub group: Group,
    /// Whether `--match` or `--exclude` has dropped stacks.
    pub has_pattern: bool,
    pub max_processes: usize,
    /// Whether wrappers and small helpers share one line.
    pub folds_minor: bool,
    pub max_gaps: usize,
    /// For each domain.
    pub max_stacks: usize,
    /// For `resident` and `mapped`, when the heap is shown too and so they matter less.
    pub max_stacks_of_pages: usize,
    /// A stack with under this share of its domain is left out, unless it is the largest.
    pub min_percent: u64,
    /// For each stack. `None` shows whole stacks, and long names in full.
    pub max_frames: Option<usize>,
    /// Decides which frames a shortened stack keeps.
    pub own: Rc<OwnCode>,
}

impl Layout {
    pub fn new(selection: &Selection, snapshot: &Snapshot) -> Self {
        Self {
            paint: selection.paint,
            view: selection.view(),
            group: selection.group_by,
            has_pattern: selection.has_pattern(),
            max_processes: 30,
            folds_minor: selection.pid.is_empty(),
            max_gaps: 20,
            max_stacks: selection.top.unwrap_or(10),
            max_stacks_of_pages: selection.top.unwrap_or(3),
            min_percent: 0,
            max_frames: (!selection.whole_stacks).then_some(16),
            own: OwnCode::of(snapshot, &selection.own).into(),
        }
    }

    pub fn max_stacks_in(&self, domain: &str, heap_is_shown: bool) -> usize {
        if heap_is_shown && is_of_pages(domain) { self.max_stacks_of_pages } else { self.max_stacks }
    }
}

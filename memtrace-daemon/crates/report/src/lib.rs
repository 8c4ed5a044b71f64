//! Turns memtrace's snapshots into reports. It needs no root, no daemon and none of the traced binaries.
//!
//! A [`Snapshot`](memtrace_proto::Snapshot) comes from a file or from the daemon's gRPC service. A [`Selection`]
//! narrows it, and [`write()`] puts it in a [`Format`]:
//!
//! ```
//! use memtrace_report::{Format, Group, Selection};
//!
//! # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../tests/formats/v1.memtrace");
//! let mut snapshot = memtrace_proto::file::read(path.as_ref())?;
//! let selection = Selection { group_by: Group::Function, top: Some(3), ..Selection::default() };
//! selection.apply(&mut snapshot, Format::Text)?;
//!
//! let mut report = Vec::new();
//! memtrace_report::write(snapshot, Format::Text, &selection, &mut report)?;
//! assert!(String::from_utf8(report)?.contains("open_session"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! `examples/largest.rs` reads the stacks itself, with the helpers in [`domain`], [`frame`] and [`process`].
//! [`merge()`] joins several snapshots, [`Diff`] compares two, and [`leaks`] finds the stacks that keep growing.
//!
//! # Untrusted input
//!
//! Names come from the traced processes, so pass them through [`printable`] on their way to a terminal. Every function
//! here follows a snapshot's indexes without checking them, and may panic unless the snapshot has passed
//! [`Snapshot::validate`](memtrace_proto::Snapshot::validate). [`memtrace_proto::file::read`] sees to that.
//!
//! # Layout
//!
//! Each folder uses only those above it.
//!
//! | Folder | Job |
//! | --- | --- |
//! | `display` | Numbers, tables and colours for people, with no knowledge of snapshots |
//! | `model` | Questions about a snapshot's processes, domains and frames, and sums of their figures |
//! | `transform` | From snapshots to a smaller snapshot, a diff, a list of leaks or a verdict |
//! | `format` | Writing those out, with a file or a folder for each format |

mod display;
mod format;
mod model;
mod transform;

pub use self::{
    display::{escape::printable, paint::Paint, table, units, when},
    format::{DiffFormat, Format, event, json, text, write, write_diff},
    model::{
        domain::{self, domain_rank, is_of_pages},
        frame::{self, base_name},
        gpu::library_name,
        installed,
        own::{OwnCode, Rank},
        process, timeline,
        view::{Amount, View},
    },
    transform::{
        check::check,
        diff::{Diff, LineNumbers},
        error::Error,
        findings,
        fold::Frames,
        group::Group,
        leaks,
        merge::merge,
        needs::Needs,
        selection::Selection,
        window::{Times, apply_window},
    },
};

//! What a process's resident set consists of.

use std::io::{self, Write};

use memtrace_proto::{Footprint, Process, process::State};

use crate::{
    display::{
        escape::printable,
        paint::Paint,
        table,
        units::{bytes, mark_estimate},
    },
    model::process::pid_label,
};

/// The title of a column, and what it means. The parts sum to the resident set.
const PARTS: [(&str, &str); 7] = [
    ("LIVE HEAP", "live heap"),
    ("UNTOUCHED", "or more of the live heap is on no page that it was seen to touch"),
    ("ALLOCATOR", "or more is held by the allocator and not in use: free chunks, headers and padding"),
    ("OTHER PRIVATE", "other private pages: stacks, data, copied pages and other allocators' arenas"),
    ("SHARED", "shared memory"),
    ("FILES", "pages of files"),
    ("UNEXPLAINED", "unexplained: older than the attach or the fork, or the error of sampling"),
];

/// The figures for [`PARTS`]. Those of the heap are missing if it is not traced.
fn parts(it: &Footprint) -> [Option<String>; 7] {
    let estimate =
        |sign: &str, size: u64| if size == 0 { bytes(0) } else { format!("~{sign}{}", bytes(size)) };
    let with_heap = |figure: String| it.heap_live_bytes.map(|_| figure);
    [
        it.heap_live_bytes.map(|live| mark_estimate(!it.heap_is_exact, bytes(live))),
        with_heap(estimate("-", it.heap_untouched_bytes)),
        with_heap(estimate("", it.allocator_unused_bytes)),
        Some(estimate("", it.other_private_bytes)),
        Some(bytes(it.shared_bytes)),
        Some(bytes(it.file_bytes)),
        Some(estimate(if it.unexplained_bytes < 0 { "-" } else { "" }, it.unexplained_bytes.unsigned_abs())),
    ]
}

/// A row for each process.
pub fn write_table(processes: &[&Process], paint: Paint, out: &mut dyn Write) -> io::Result<()> {
    let mut rows = vec![paint.header(&[&["PID", "RSS", "PSS"], &PARTS.map(|(title, _)| title)[..]].concat())];
    for (process, it) in processes.iter().filter_map(|process| Some((process, process.footprint?))) {
        let first = [
            Some(printable(&pid_label(process)).into_owned()),
            Some(bytes(it.rss_bytes)),
            it.pss_bytes.map(bytes),
        ];
        rows.push(first.into_iter().chain(parts(&it)).map(|cell| cell.unwrap_or("-".into())).collect());
    }
    if rows.len() == 1 {
        return Ok(());
    }
    writeln!(out, "\n{} (~ marks an estimate; --pid explains the parts)", paint.bold("What is resident"))?;
    table::write(out, 0, ">>>>>>>>>>", &rows)
}

/// For a report on one process: its user and cgroup, and then the parts with their meanings.
pub fn write_one(process: &Process, paint: Paint, out: &mut dyn Write) -> io::Result<()> {
    let uid = process.uid.map(|uid| uid.to_string()).unwrap_or_default();
    let facts = [
        ("uid", &uid),
        ("unit", &process.unit),
        ("container", &process.container_id),
        ("cgroup", &process.cgroup),
    ];
    let known = facts.iter().filter(|(_, value)| !value.is_empty());
    let facts: Vec<_> = known.map(|(name, value)| format!("{name} {}", printable(value))).collect();
    if !facts.is_empty() {
        writeln!(out, "{}", paint.dim(&facts.join(", ")))?;
    }
    let Some(it) = process.footprint else { return Ok(()) };
    let title = if process.state() == State::Running {
        "What is resident"
    } else {
        "What was resident when it was last seen"
    };
    writeln!(out, "\n{} (~ marks an estimate)", paint.bold(title))?;
    let row = |figure: String, meaning: &str| vec![figure, meaning.into()];
    let parts =
        parts(&it).into_iter().zip(PARTS).filter_map(|(figure, (_, meaning))| Some(row(figure?, meaning)));
    let rows = parts
        .chain([row(paint.bold(&bytes(it.rss_bytes)), &paint.bold("RSS"))])
        .chain(it.pss_bytes.map(|pss| row(bytes(pss), "PSS, which divides each shared page among its users")))
        .chain(it.swapped_bytes.filter(|&it| it > 0).map(|it| row(bytes(it), "in swap, and so not in RSS")));
    table::write(out, 2, "><", &Vec::from_iter(rows))
}

//! Prints the ten lines of code that hold the most heap memory in a snapshot file.
//!
//! ```sh
//! cargo run -p memtrace-report --example largest tests/formats/v1.memtrace
//! ```

use std::{env, error::Error, path::PathBuf};

use memtrace_report::{Format, Group, Selection, View, frame, printable, process, units};

fn main() -> Result<(), Box<dyn Error>> {
    let path = PathBuf::from(env::args_os().nth(1).ok_or("give the path of a snapshot file")?);
    let mut snapshot = memtrace_proto::file::read(&path)?;

    // This leaves one usage for each process and line, largest first. Its stack is just that line.
    let selection = Selection { domain: Some("heap".into()), group_by: Group::Line, ..Selection::default() };
    selection.apply(&mut snapshot, Format::Text)?;

    for usage in snapshot.usages.iter().take(10) {
        let Some(&index) = snapshot.stacks[usage.stack as usize].frames.first() else { continue };
        let frame = &snapshot.frames[index as usize];
        let line = format!(
            "{:>9}  pid {}  {}  {}",
            units::bytes(View::Live.of(usage.counters).bytes),
            process::pid_label(&snapshot.processes[usage.process as usize]),
            frame::function(frame),
            frame::location(frame).unwrap_or_default(),
        );
        println!("{}", printable(&line));
    }
    Ok(())
}

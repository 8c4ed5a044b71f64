//! Seeing a traced command to its end, for memtraced and for `memtracectl run`.

use std::{
    io::{self, Write},
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
    time::{Duration, Instant},
};

use memtrace_proto::{Packed, file};
use memtrace_report::{Format, Selection, text::write_packed_summary, units::count};
use nix::unistd::Pid;
use tracing::{error, info};

use super::{output::Output, signals::Signals};

/// Parses the value of `--linger`. "forever" is the longest duration.
pub fn parse_linger(text: &str) -> Result<Duration, String> {
    if text == "forever" {
        return Ok(Duration::MAX);
    }
    humantime::parse_duration(text).map_err(|_| "give a duration such as 30s or 5m, or \"forever\"".into())
}

/// Waits for the command and then, up to `limit`, for the rest of its tree. Returns the command's status, and the
/// result of the second wait, which fails if `tree_size` does.
pub fn wait(
    command: Pid,
    signals: &Signals,
    limit: Duration,
    tree_size: impl FnMut() -> anyhow::Result<usize>,
) -> (ExitStatus, anyhow::Result<()>) {
    let (status, asked_to_end) = signals.wait_for(command);
    // After a Ctrl-C the user expects a prompt, so the rest of the tree gets only a moment.
    let limit = if asked_to_end { limit.min(Duration::from_millis(200)) } else { limit };
    (status, linger(tree_size, signals, limit))
}

/// The command's own status, except that a success becomes exit code 1 if the trace was not saved.
pub fn final_status(status: ExitStatus, saved: bool) -> ExitStatus {
    // A wait status has the exit code in its second byte.
    if status.success() && !saved { ExitStatus::from_raw(1 << 8) } else { status }
}

/// Waits for what the command has left running, such as a daemon or a helper that is about to exit.
fn linger(
    mut tree_size: impl FnMut() -> anyhow::Result<usize>,
    signals: &Signals,
    limit: Duration,
) -> anyhow::Result<()> {
    let start = Instant::now();
    let mut has_logged = false;
    while let left @ 1.. = tree_size()?
        && start.elapsed() < limit
    {
        if !has_logged && start.elapsed() > Duration::from_millis(500) {
            let until = match limit {
                Duration::MAX => "until Ctrl-C".into(),
                _ => format!("for up to {} (see --linger)", humantime::format_duration(limit)),
            };
            info!(
                "the command has left {} running; tracing on {until}",
                count(left as u64, "process", "processes")
            );
            has_logged = true;
        }
        if signals.asked_to_end(if has_logged { 100u8 } else { 10 }.into()) {
            break;
        }
    }
    Ok(())
}

/// Prints the summary and writes the file. Returns false if the file is not where it was asked for.
pub fn conclude(snapshot: &Packed, with_summary: bool, output: Option<&Output>, format: Format) -> bool {
    if with_summary {
        let mut summary = Vec::new();
        // Standard error may be closed by now, which must not cost the file.
        let _ = write_packed_summary(snapshot, &mut summary).and_then(|()| io::stderr().write_all(&summary));
    }
    let Some(output) = output else {
        info!("for every stack, run with --output FILE and then `memtracectl report FILE`");
        return true;
    };
    let save = |output: &Output, format| {
        let path = output.path().display();
        if format == Format::Snapshot {
            output.write(|out| file::write_packed(snapshot, out))?;
            info!("wrote {path}; read it with `memtracectl report {path}`");
        } else {
            let mut snapshot = snapshot.unpack();
            let selection = Selection::default();
            selection.apply(&mut snapshot, format)?;
            output.write(|out| memtrace_report::write(snapshot, format, &selection, out))?;
            info!("wrote {path}");
        }
        anyhow::Ok(())
    };
    let Err(error) = save(output, format) else { return true };
    error!("{error}");
    // The trace may have taken all night, so save it in the temporary folder rather than lose it.
    let spare =
        tempfile::Builder::new().prefix("memtrace-").suffix(".memtrace").disable_cleanup(true).tempfile();
    if let Err(error) =
        spare.map_err(Into::into).and_then(|spare| save(&Output::check(spare.path())?, Format::Snapshot))
    {
        error!("{error}");
    }
    false
}

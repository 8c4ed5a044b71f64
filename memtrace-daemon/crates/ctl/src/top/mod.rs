//! `top`: taking over the terminal, and feeding it snapshots and keys.

mod analysis;
mod process_pane;
mod row_pane;
mod rows;
mod screen;
mod signals;
mod stack_pane;
mod state;
#[cfg(test)]
mod tests;
mod widgets;

use std::{
    io::{self, IsTerminal},
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use memtrace_report::Paint;
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event},
};

use self::{
    analysis::{Analysis, Analyzer},
    signals::HeldSignals,
    state::{Feed, State},
};
use crate::{
    args::{Address, Top},
    client::Client,
    progress::Progress,
    source::Source,
};

/// How long to wait for a key before looking for a new snapshot or a signal.
const POLL: Duration = Duration::from_millis(100);

/// Takes snapshots on another thread until the receiver is dropped. Large ones come less often, so that the daemon
/// spends at most a fifth of its time on them.
fn poll_daemon(
    daemon: Address,
    pids: Vec<u32>,
    interval: Duration,
    mut analyzer: Analyzer,
) -> Receiver<anyhow::Result<Analysis>> {
    let (sender, receiver) = mpsc::sync_channel(0);
    let mut pause = interval;
    thread::spawn(move || {
        loop {
            thread::sleep(pause);
            let asked = Instant::now();
            let snapshot = Client::connect(&daemon).and_then(|mut client| client.snapshot(&pids));
            pause = interval.max(asked.elapsed() * 4);
            if sender.send(snapshot.and_then(|snapshot| analyzer.analyze(snapshot))).is_err() {
                return;
            }
        }
    });
    receiver
}

pub fn run(daemon: &Address, Top { files, interval, selection, debug_files }: Top) -> anyhow::Result<()> {
    if !io::stdout().is_terminal() {
        bail!("top needs a terminal. For a pipe or a file, use `snapshot` or `report` with --group-by line");
    }
    let progress = Progress::start();
    let mut analyzer = Analyzer::new(&selection);
    let analysis = analyzer.analyze(Source::files_or_daemon(&files, daemon).load(
        &selection,
        &debug_files,
        &progress,
    )?)?;
    drop(progress);

    let signals = HeldSignals::hold()?;
    let updates =
        files.is_empty().then(|| poll_daemon(daemon.clone(), selection.pid.clone(), interval, analyzer));
    let state = State::new(analysis, &selection, if updates.is_some() { Feed::Live } else { Feed::Saved });
    let shown = ratatui::try_init().and_then(|terminal| show(terminal, state, updates, &signals));
    let _ = ratatui::try_restore();
    shown.context("can't use the terminal")?;
    signals.release()
}

/// Redraws after each key and each snapshot. Returns when the user quits, or a signal comes.
fn show(
    mut terminal: DefaultTerminal,
    mut state: State,
    updates: Option<Receiver<anyhow::Result<Analysis>>>,
    signals: &HeldSignals,
) -> io::Result<()> {
    let paint = Paint::for_stream(&io::stdout());
    loop {
        terminal.draw(|it| screen::draw(it, &mut state, paint))?;
        loop {
            if signals.has_come() {
                return Ok(());
            }
            if let Some(analysis) =
                updates.as_ref().filter(|_| state.feed == Feed::Live).and_then(|it| it.try_recv().ok())
            {
                state.update(analysis);
                break;
            }
            if event::poll(POLL)? {
                if matches!(event::read()?, Event::Key(key) if state.press(key).is_break()) {
                    return Ok(());
                }
                break;
            }
        }
    }
}

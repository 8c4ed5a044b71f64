//! `memtracectl top`: the terminal, and where its snapshots come from.

mod books;
mod processes;
mod rows;
mod screen;
mod state;

use std::{
    io::{self, IsTerminal},
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use nix::sys::{
    signal::{SigSet, Signal},
    signalfd::{SfdFlags, SignalFd},
};
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event},
};

use self::{
    books::{Books, Keeper},
    state::State,
};
use super::{
    args::{Address, Top},
    client::Client,
    progress::Progress,
    reports::load,
};
use memtrace_report::Paint;

/// How long a key, a snapshot or a signal may wait.
const POLL: Duration = Duration::from_millis(100);

/// Takes snapshots for as long as they are received. Large ones come less often, so that the daemon spends at most
/// a fifth of its time on them.
fn watch(
    daemon: Address,
    pids: Vec<u32>,
    interval: Duration,
    mut keeper: Keeper,
) -> Receiver<anyhow::Result<Books>> {
    let (sender, receiver) = mpsc::sync_channel(0);
    let mut pause = interval;
    thread::spawn(move || {
        loop {
            thread::sleep(pause);
            let asked = Instant::now();
            let snapshot = Client::connect(&daemon).and_then(|mut client| client.snapshot(&pids));
            pause = interval.max(asked.elapsed() * 4);
            if sender.send(snapshot.and_then(|snapshot| keeper.open(snapshot))).is_err() {
                return;
            }
        }
    });
    receiver
}

pub fn run(daemon: &Address, Top { files, interval, selection }: Top) -> anyhow::Result<()> {
    if !io::stdout().is_terminal() {
        bail!("top needs a terminal. For a pipe or a file, use `snapshot` or `report` with --group-by line");
    }
    let progress = Progress::start();
    let mut keeper = Keeper::new(&selection);
    let books = keeper.open(load(daemon, &files, &selection.pid, &progress)?)?;
    drop(progress);

    // They wait until the terminal is as it was, and then have their usual effect.
    let ending = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGQUIT]);
    ending.thread_block()?;
    let signals = SignalFd::with_flags(&ending, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let updates = files.is_empty().then(|| watch(daemon.clone(), selection.pid.clone(), interval, keeper));
    let state = State::new(books, &selection, updates.is_some());
    let shown = ratatui::try_init().and_then(|terminal| show(terminal, state, updates, &signals));
    let _ = ratatui::try_restore();
    if let Some(signal) = shown.context("can't use the terminal")? {
        ending.thread_unblock()?;
        nix::sys::signal::raise(signal)?;
    }
    Ok(())
}

/// Returns the signal that ended it, if a key didn't.
fn show(
    mut terminal: DefaultTerminal,
    mut state: State,
    updates: Option<Receiver<anyhow::Result<Books>>>,
    signals: &SignalFd,
) -> io::Result<Option<Signal>> {
    let paint = Paint::for_stream(&io::stdout());
    loop {
        terminal.draw(|frame| screen::draw(frame, &mut state, paint))?;
        loop {
            if let Some(signal) = signals.read_signal()? {
                return Ok(Signal::try_from(signal.ssi_signo as i32).ok());
            }
            if let Some(books) = updates.as_ref().filter(|_| !state.paused).and_then(|it| it.try_recv().ok())
            {
                state.renew(books);
                break;
            }
            if event::poll(POLL)? {
                if matches!(event::read()?, Event::Key(key) if !state.press(key)) {
                    return Ok(None);
                }
                break;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use memtrace_proto::Snapshot;
    use ratatui::{Terminal, backend::TestBackend, crossterm::event::KeyCode};

    use super::*;
    use memtrace_proto::sample::{hostile, sample};
    use memtrace_report::{Group, Selection, printable};

    fn start(snapshot: Snapshot) -> (State, Keeper) {
        let selection = Selection { group_by: Group::Line, ..Selection::default() };
        let mut keeper = Keeper::new(&selection);
        (State::new(keeper.open(snapshot).unwrap(), &selection, false), keeper)
    }

    fn screen_after(state: &mut State, keys: &str, (width, height): (u16, u16)) -> String {
        for key in keys.chars() {
            assert!(state.press(if key == '\n' { KeyCode::Enter } else { KeyCode::Char(key) }.into()));
        }
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| screen::draw(frame, state, Paint::default())).unwrap();
        let text: String = terminal.backend().buffer().content.iter().map(|cell| cell.symbol()).collect();
        text.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn keys_change_the_process_the_view_and_open_a_stack() {
        let (mut state, _) = start(sample());
        let mut after = |keys| screen_after(&mut state, keys, (130, 30));
        assert!(after("").contains("2.00 MiB 67% 1"));
        assert!(after("\n").contains("insert cache.c:30"));
        assert!(after("\nv").contains("4.00 MiB 67% 2"));
        let first = after("p");
        assert!(
            first.contains("2.00 KiB 100%")
                && first.contains("already running")
                && !first.contains("grow cache")
        );
        let filtered = after("a/LIBZ\n");
        assert!(filtered.contains("libz.so+0x1234") && filtered.contains("1 line matching LIBZ"));
    }

    #[test]
    fn growth_is_measured_between_snapshots() {
        let (mut state, mut keeper) = start(sample());
        let mut later = sample();
        for swing in [5 << 20, 3 << 20] {
            later.info.as_mut().unwrap().taken_ns += 3_000_000_000;
            later.usages[0].counters.as_mut().unwrap().live_bytes += 512;
            later.usages[2].counters.as_mut().unwrap().live_bytes = swing;
            state.renew(keeper.open(later.clone()));
        }
        assert!(screen_after(&mut state, "s", (130, 30)).contains("growth over the last 6.0s"));
        let rows = Vec::from_iter(state.rows.iter().map(|row| (row.bytes, row.growth)));
        assert_eq!(rows, [(2048, 10_240.0), (3 << 20, 0.0), (1 << 20, 0.0)]);
        assert!(
            screen_after(&mut state, "e", (130, 30)).contains("e shows 1 that ended")
                && state.rows.len() == 1
        );
    }

    #[test]
    fn hostile_names_stay_text_on_a_screen_of_any_size() {
        for snapshot in [hostile(), Snapshot::default()] {
            let is_empty = snapshot.processes.is_empty();
            let (mut state, _) = start(snapshot);
            for keys in ["", "\n", "\np", "g", "g", "g", "d", "?"] {
                let screen = screen_after(&mut state, keys, (250, 40));
                assert!(
                    printable(&screen) == screen && (is_empty || screen.contains(r"\u{1b}[2J\nb")),
                    "{screen}"
                );
                for size in [(0, 0), (1, 1), (20, 6), (80, 3), (3, 24)] {
                    screen_after(&mut state, "", size);
                }
            }
        }
    }
}

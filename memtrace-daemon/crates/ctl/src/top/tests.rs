//! Keys and snapshots go in, and the text on the screen is checked.

use memtrace_proto::{
    Snapshot,
    sample::{hostile, sample},
};
use memtrace_report::{Group, Selection, printable};
use ratatui::{Terminal, backend::TestBackend, crossterm::event::KeyCode};

use super::*;

fn start(snapshot: Snapshot) -> (State, Analyzer) {
    let selection = Selection { group_by: Group::Line, ..Selection::default() };
    let mut analyzer = Analyzer::new(&selection);
    (State::new(analyzer.analyze(snapshot).unwrap(), &selection, Feed::Saved), analyzer)
}

fn screen_after(state: &mut State, keys: &str, (width, height): (u16, u16)) -> String {
    for key in keys.chars() {
        assert!(
            state.press(if key == '\n' { KeyCode::Enter } else { KeyCode::Char(key) }.into()).is_continue()
        );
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
        first.contains("2.00 KiB 100%") && first.contains("already running") && !first.contains("grow cache")
    );
    let filtered = after("a/LIBZ\n");
    assert!(filtered.contains("libz.so+0x1234") && filtered.contains("1 line matching LIBZ"));
}

#[test]
fn growth_is_measured_between_snapshots() {
    let (mut state, mut analyzer) = start(sample());
    let mut later = sample();
    for swing in [5 << 20, 3 << 20] {
        later.info.as_mut().unwrap().taken_ns += 3_000_000_000;
        later.usages[0].counters.as_mut().unwrap().live_bytes += 512;
        later.usages[2].counters.as_mut().unwrap().live_bytes = swing;
        state.update(analyzer.analyze(later.clone()));
    }
    assert!(screen_after(&mut state, "s", (130, 30)).contains("growth over the last 6.0s"));
    let rows = Vec::from_iter(state.rows.iter().map(|row| (row.amount.bytes, row.growth.bytes_per_minute)));
    assert_eq!(rows, [(2048, 10_240.0), (3 << 20, 0.0), (1 << 20, 0.0)]);
    assert!(
        screen_after(&mut state, "e", (130, 30)).contains("e shows 1 that ended") && state.rows.len() == 1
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

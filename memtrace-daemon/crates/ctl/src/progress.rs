//! A spinner on standard error that says what a slow command is doing.

use std::{
    io::{self, IsTerminal, Write},
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread::{self, JoinHandle},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use memtrace_report::printable;

/// A command that ends sooner than this shows no spinner.
const DELAY: Duration = Duration::from_millis(300);
const TICK: Duration = Duration::from_millis(100);

/// A line on standard error, which is gone once this is dropped.
pub struct Progress {
    bar: ProgressBar,
    /// `None` if standard error is not a terminal.
    ticker: Option<Ticker>,
}

/// The thread that redraws the spinner.
struct Ticker {
    /// Dropping it ends the thread.
    stop: Sender<()>,
    thread: JoinHandle<()>,
}

impl Progress {
    pub fn start() -> Self {
        let style = ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}");
        let bar =
            ProgressBar::hidden().with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
        let ticker = io::stderr().is_terminal().then(|| {
            let (stop, stopped) = mpsc::channel();
            let bar = bar.clone();
            let tick = move || {
                if stopped.recv_timeout(DELAY) == Err(RecvTimeoutError::Timeout) {
                    bar.set_draw_target(ProgressDrawTarget::stderr());
                    while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                        bar.tick();
                    }
                    bar.finish_and_clear();
                }
            };
            Ticker { stop, thread: thread::spawn(tick) }
        });
        Self { bar, ticker }
    }

    pub fn stage(&self, what: &str) {
        self.bar.set_message(printable(what).into_owned());
    }

    /// Prints a line that stays.
    pub fn say(&self, remark: &str) {
        let _ = self.bar.suspend(|| writeln!(io::stderr(), "memtracectl: {}", printable(remark)));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(Ticker { stop, thread }) = self.ticker.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

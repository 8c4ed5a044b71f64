//! What memtracectl does on a terminal.

use std::{
    fs::File,
    io::{Read, Write},
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Child, Command, ExitStatus},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
};

use nix::{
    pty::{Winsize, openpty},
    sys::{
        signal::{Signal, kill},
        stat::Mode,
    },
    unistd::{Pid, mkfifo, setsid},
};

use crate::support::{Daemon, Sandbox, Server, refused, repository, stdout, text, wait_until};

/// A command on a terminal of its own.
pub struct Terminal {
    child: Child,
    keyboard: File,
    screen: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
}

impl Terminal {
    pub fn run(mut command: Command) -> Self {
        let pty = openpty(&Winsize { ws_row: 40, ws_col: 200, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
        // A copy is closed on exec, so other tests' children don't keep the terminal open.
        let end = || pty.slave.try_clone().unwrap();
        command.stdin(end()).stdout(end()).stderr(end()).env("TERM", "xterm");
        // SAFETY: setsid may be called after a fork. Without it, the command would use the harness's terminal.
        unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) };
        let child = command.spawn().unwrap();
        let keyboard = File::from(pty.master.try_clone().unwrap());
        let screen = Arc::<Mutex<Vec<u8>>>::default();
        let mut output = keyboard.try_clone().unwrap();
        let shared = screen.clone();
        let mut buffer = [0; 4096];
        let reader = thread::spawn(move || {
            while let Ok(len @ 1..) = output.read(&mut buffer) {
                shared.lock().unwrap().extend(&buffer[..len]);
            }
        });
        Self { child, keyboard, screen, reader: Some(reader) }
    }

    pub fn wait_for(&mut self, word: &str) {
        wait_until(&format!("the terminal shows {word}"), || {
            text(&self.screen.lock().unwrap()).contains(word)
        });
    }

    /// Types the keys, and returns all that the command wrote.
    pub fn finish(mut self, keys: &str) -> (String, ExitStatus) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        let status = self.child.wait().unwrap();
        self.reader.take().unwrap().join().unwrap();
        (text(&self.screen.lock().unwrap()), status)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn saved() -> String {
    repository().join("tests/formats/v1.memtrace").to_str().unwrap().into()
}

#[test]
fn only_a_terminal_gets_colour_unless_it_declines() {
    let sandbox = Sandbox::without_root();
    let on_terminal = |no_color| {
        let mut command = sandbox.ctl(&["report", &saved()]);
        command.env("NO_COLOR", no_color);
        Terminal::run(command).finish("").0.replace('\r', "")
    };
    let piped = stdout(&mut sandbox.ctl(&["report", &saved()]));
    let coloured = on_terminal("");
    let plain = regex_lite::Regex::new("\x1b\\[[0-9]+m").unwrap().replace_all(&coloured, "");
    assert!(!piped.contains('\x1b') && coloured != piped && plain.ends_with(&piped), "{coloured}");
    assert!(on_terminal("1").ends_with(&piped));
    refused(&mut sandbox.ctl(&["top", &saved()]), 1, &["needs a terminal"]);
}

#[test]
fn slow_work_shows_its_progress() {
    let sandbox = Sandbox::without_root();
    mkfifo(&sandbox.path("slow"), Mode::S_IRWXU).unwrap();
    let mut terminal = Terminal::run(sandbox.ctl(&["report", "slow"]));
    terminal.wait_for("Reading slow (1 of 1)");
    std::fs::write(sandbox.path("slow"), std::fs::read(saved()).unwrap()).unwrap();
    let (screen, _) = terminal.finish("");
    assert!(
        screen.rfind("Reading slow") < screen.find("example, ") && screen.contains("open_session"),
        "{screen}"
    );
}

#[test]
fn top_follows_a_daemon_and_leaves_the_terminal_as_it_was() {
    let sandbox = need!(Sandbox::new());
    let mut server = Server::start(&sandbox);
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &server.pid]);
    let mut top = Terminal::run(sandbox.ctl(&["top", "--interval=0.1"]));
    top.wait_for("attached_late");
    // Only changed cells are drawn, so the name must land on an empty row.
    top.keyboard.write_all(b"/in_thr\r").unwrap();
    top.wait_for("filter.");
    server.order("a");
    top.wait_for("in_thread");
    drop(daemon);
    top.wait_for("listening");
    kill(Pid::from_raw(top.child.id() as i32), Signal::SIGTERM).unwrap();
    let (screen, status) = top.finish("");
    assert!(status.signal() == Some(libc::SIGTERM) && screen.contains("\x1b[?1049l"), "{status}: {screen:?}");
}

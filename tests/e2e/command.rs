//! A command runs as it would without memtraced.

use std::{
    fs::{self, File},
    io::{Read, Write},
    os::unix::{fs::MetadataExt, process::ExitStatusExt},
    process::Stdio,
};

use nix::sys::signal::Signal;

use crate::support::{Daemon, NOBODY, Sandbox, stdout, succeed, text, wait_until};

#[test]
fn keeps_its_streams_and_exit_status() {
    let sandbox = need!(Sandbox::new());
    fs::write(sandbox.path("input"), "hello").unwrap();
    let mut traced = sandbox.traced(&[], &["sh", "-c", "cat; echo oops >&2; exit 42", "", "two words"]);
    let output = traced.stdin(File::open(sandbox.path("input")).unwrap()).output().unwrap();
    assert_eq!((output.status.code(), text(&output.stdout)), (Some(42), "hello".into()));
    let summary = text(&output.stderr);
    assert!(
        summary.starts_with("oops\n") && summary.contains("exited 42") && summary.contains("Largest stacks")
    );
    let process = sandbox.report().processes.remove(0);
    assert_eq!((process.exit_code, &process.command[3..]), (Some(42), &["".into(), "two words".into()][..]));
}

#[test]
fn a_death_by_signal_is_passed_on() {
    let sandbox = need!(Sandbox::new());
    for signal in [Signal::SIGKILL, Signal::SIGSEGV] {
        let output =
            sandbox.traced(&[], &["sh", "-c", &format!("kill -{} $$", signal as i32)]).output().unwrap();
        assert_eq!(output.status.signal(), Some(signal as i32));
        assert_eq!(sandbox.report().processes[0].exit_signal, Some(signal as u32));
    }
}

#[test]
fn inherits_nothing_of_the_daemons() {
    let sandbox = need!(Sandbox::new());
    let script = "ls /proc/self/fd; ulimit -Sn; nice; grep -E '^Sig(Blk|Ign)' /proc/self/status; env | grep -v ^_= | sort";
    let run = |prefix: &[&str]| {
        let mut outer = sandbox.command("sh");
        stdout(
            outer
                .args(["-c", "ulimit -Sn 500; trap '' HUP PIPE; exec \"$@\"", "sh"])
                .args(prefix)
                .args(["sh", "-c", script]),
        )
    };
    assert_eq!(run(&[env!("CARGO_BIN_EXE_memtraced"), "--"]), run(&[]));
}

#[test]
fn signals_to_the_daemon_reach_the_command() {
    let sandbox = need!(Sandbox::new());
    let script = "trap 'touch got-usr1' USR1; trap 'exit 7' TERM; touch ready; while :; do sleep 0.02; done";
    let daemon = Daemon::spawn(&sandbox, sandbox.traced(&[], &["sh", "-c", script]).stderr(Stdio::null()));
    wait_until("it has its handlers", || sandbox.path("ready").exists());
    daemon.signal(Signal::SIGUSR1);
    wait_until("it has had the signal", || sandbox.path("got-usr1").exists());
    daemon.signal(Signal::SIGTERM);
    assert_eq!(daemon.wait().code(), Some(7));
    assert_eq!(sandbox.report().processes[0].exit_code, Some(7));
}

#[test]
fn owns_the_terminal_and_gets_one_interrupt_for_one_ctrl_c() {
    let sandbox = need!(Sandbox::new());
    let perl = need!(crate::support::tool("perl"));
    let terminal = nix::pty::openpty(None, None).unwrap();
    let script = r#"$| = 1; $SIG{INT} = sub { $n++ }; open TTY, "/dev/tty" or die; print "ready\n";
                    sleep 1 until $n; select undef, undef, undef, 0.3; print "again\n"; exit $n * 10 + <TTY>"#;
    let mut session = sandbox.command("setsid");
    session.args(["--ctty", env!("CARGO_BIN_EXE_memtraced"), "--"]).arg(perl).args(["-e", script]);
    session.stdin(terminal.slave.try_clone().unwrap()).stdout(terminal.slave).stderr(Stdio::null());
    let daemon = Daemon::spawn(&sandbox, &mut session);
    let mut keyboard = File::from(terminal.master);
    for (prompt, keys) in [("ready", "\x03"), ("again", "3\n")] {
        let mut screen = Vec::new();
        while !text(&screen).contains(prompt) {
            let mut byte = [0];
            keyboard.read_exact(&mut byte).unwrap();
            screen.extend(byte);
        }
        keyboard.write_all(keys.as_bytes()).unwrap();
    }
    assert_eq!(daemon.wait().code(), Some(13));
}

#[test]
fn under_sudo_runs_as_the_caller_who_also_owns_the_output() {
    let sandbox = need!(Sandbox::new());
    let sudo = [("SUDO_UID", "65534"), ("SUDO_GID", "65534")];
    let script = format!(
        "id -u; id -G; echo $USER; grep CapEff /proc/self/status; {} leaf 0",
        sandbox.program("children")
    );
    let printed = stdout(sandbox.traced(&[], &["sh", "-c", &script]).envs(sudo));
    assert_eq!(printed, "65534\n65534\nnobody\nCapEff:\t0000000000000000\n");
    assert_eq!(fs::metadata(sandbox.path("out.memtrace")).unwrap().uid(), NOBODY);
    let report = sandbox.report();
    assert_eq!((report.by("marked").live_count, report.gap_kinds()), (10, vec![]));
    assert_eq!(stdout(sandbox.traced(&["--user=root"], &["id", "-u"]).envs(sudo)), "0\n");
}

#[test]
fn what_the_command_leaves_running_is_left_running() {
    let sandbox = need!(Sandbox::new());
    succeed(sandbox.command("mkfifo").arg("fifo"));
    succeed(&mut sandbox.traced(&["--linger=100ms"], &["sh", "-c", "cat fifo > copy 2>/dev/null &"]));
    assert_eq!(sandbox.report().processes.last().unwrap().state, "running");
    fs::write(sandbox.path("fifo"), "alive").unwrap();
    wait_until("it has copied", || fs::read_to_string(sandbox.path("copy")).unwrap() == "alive");
}

#[test]
fn the_trace_is_saved_elsewhere_if_its_folder_has_gone() {
    let sandbox = need!(Sandbox::new());
    fs::create_dir(sandbox.path("doomed")).unwrap();
    let mut daemon = sandbox.memtraced();
    daemon.env("TMPDIR", sandbox.path("")).args(["--output=doomed/out", "--", "rmdir", "doomed"]);
    let output = daemon.output().unwrap();
    let message = text(&output.stderr);
    assert!(output.status.code() == Some(1) && message.contains("can't write doomed/out"), "{message}");
    let saved = message.split_once("wrote ").unwrap().1.split_once(';').unwrap().0;
    assert!(stdout(&mut sandbox.ctl(&["report", saved])).contains("rmdir doomed"));
}

again_with_fast!(
    keeps_its_streams_and_exit_status,
    a_death_by_signal_is_passed_on,
    signals_to_the_daemon_reach_the_command,
    under_sudo_runs_as_the_caller_who_also_owns_the_output,
    what_the_command_leaves_running_is_left_running,
);

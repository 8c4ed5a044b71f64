//! The engine stands still, while the rest of the daemon runs.

use std::{fs, os::unix::net::UnixDatagram, process::Stdio, ptr::null_mut};

use crate::support::{Daemon, Sandbox, stdout, tool, wait_until};

/// One thread of our daemon, stopped as a debugger does it until this is dropped.
struct Stopped(i32);

impl Stopped {
    fn thread(daemon: &Daemon, name: &str) -> Self {
        let mut threads = fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap().flatten();
        let thread =
            threads.find(|it| fs::read_to_string(it.path().join("comm")).is_ok_and(|it| it.trim() == name));
        let tid: i32 = thread.unwrap().file_name().to_str().unwrap().parse().unwrap();
        // SAFETY: none of these calls has an address to use.
        unsafe {
            assert_eq!(libc::ptrace(libc::PTRACE_SEIZE, tid, 0usize, 0usize), 0);
            assert_eq!(libc::ptrace(libc::PTRACE_INTERRUPT, tid, 0usize, 0usize), 0);
            assert_eq!(libc::waitpid(tid, null_mut(), libc::__WALL), tid);
        }
        Self(tid)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        // SAFETY: as above.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0, 0usize, 0usize) };
    }
}

#[test]
fn health_and_the_watchdog_follow_the_engine() {
    let sandbox = need!(Sandbox::new());
    let grpcurl = need!(tool("grpcurl/bin/grpcurl"));
    let systemd = UnixDatagram::bind(sandbox.path("notify")).unwrap();
    systemd.set_nonblocking(true).unwrap();
    let mut command = sandbox.memtraced();
    command
        .env("NOTIFY_SOCKET", sandbox.path("notify"))
        .env("WATCHDOG_USEC", "60000000")
        .stderr(Stdio::null());
    let daemon = Daemon::spawn(&sandbox, &mut command);

    let has_reported = || {
        let mut message = [0; 64];
        let mut found = false;
        while let Ok(len) = systemd.recv(&mut message) {
            found |= message[..len].starts_with(b"WATCHDOG=1");
        }
        found
    };
    let is_serving = || {
        let socket = format!("unix://{}", sandbox.path("socket").display());
        stdout(sandbox.command(&grpcurl).args(["-plaintext", &socket, "grpc.health.v1.Health/Check"]))
            .contains("\"SERVING\"")
    };
    wait_until("it reports to the watchdog", has_reported);
    assert!(is_serving());

    let engine = Stopped::thread(&daemon, "engine");
    wait_until("it says that it isn't serving", || {
        has_reported();
        !is_serving()
    });
    // One report can have been on its way.
    std::thread::sleep(std::time::Duration::from_secs(1));
    has_reported();
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert!(!has_reported());

    drop(engine);
    wait_until("it is back", || has_reported() && is_serving());
}

//! Faults that can only be brought about by acting on the whole machine.

use crate::support::{Daemon, Sandbox, Server};

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn a_reused_pid_is_a_new_process_and_is_followed_only_in_the_tree() {
    let sandbox = need!(Sandbox::in_guest());
    let program = sandbox.program("same_pid");
    let [mut inside, mut outside] = [(); 2].map(|()| Server::spawn(&mut sandbox.command(&program)));
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &inside.pid]);
    // Far beyond those that the other tests are given.
    let pid = 32_000;
    inside.order(&format!("{pid} 100"));
    outside.order(&format!("{pid} 200"));
    inside.order(&format!("{pid} 300"));

    let report = daemon.snapshot();
    let entries = report.processes.iter().filter(|process| process.pid == pid);
    let found: Vec<_> = entries.map(|entry| (entry.exit_code, entry.by("marked").live_bytes)).collect();
    assert_eq!(found, [(Some(0), 100), (Some(0), 300)]);
    assert_eq!((report.processes.len(), report.lost_events), (3, 0));
}

//! A full disk, and snapshot files that claim too much.

use std::fs::{self, File};

use crate::support::{Sandbox, refused, repository, stdout, text};

#[test]
fn a_full_disk_leaves_the_old_file_and_costs_no_trace() {
    let sandbox = need!(Sandbox::new());
    // The mount is in a namespace of its own, and goes with it.
    let script = r#"mkdir disk && mount -t tmpfs -o size=64k none disk && echo old > disk/out.memtrace || exit
                    "$1" --output disk/out.memtrace -- sh -c 'cat /dev/zero > disk/filler 2>/dev/null; true'; echo $?
                    "$2" report memtrace-*.memtrace -o disk/out.memtrace; echo $?
                    cat disk/out.memtrace; ls -A disk"#;
    let mut shell = sandbox.command("unshare");
    shell.args([
        "--mount",
        "sh",
        "-c",
        script,
        "sh",
        env!("CARGO_BIN_EXE_memtraced"),
        env!("CARGO_BIN_EXE_memtracectl"),
    ]);
    let output = shell.env("TMPDIR", sandbox.path("")).output().unwrap();
    let messages = text(&output.stderr);
    assert_eq!(text(&output.stdout), "1\n1\nold\nfiller\nout.memtrace\n", "{messages}");
    assert_eq!(messages.matches("can't write disk/out.memtrace: the disk is full").count(), 2, "{messages}");
    let spare = messages.split_once("wrote ").unwrap().1.split_once(';').unwrap().0;
    assert!(stdout(&mut sandbox.ctl(&["report", spare])).contains("cat /dev/zero"));
}

#[test]
fn an_oversized_file_is_refused_within_little_memory() {
    let sandbox = Sandbox::without_root();
    let whole = fs::read(repository().join("tests/formats/v1.memtrace")).unwrap();
    let report = |file: &str| {
        let mut limited = sandbox.command("prlimit");
        limited.args(["--as=500000000", env!("CARGO_BIN_EXE_memtracectl"), "report", file]);
        limited
    };
    let header = &whole[..12];
    for (start, fault) in [
        (&[header, &[0xff; 8]].concat()[..], "impossibly long"),
        (header, "something follows its end"),
        (&whole, "something follows its end"),
    ] {
        fs::write(sandbox.path("huge"), start).unwrap();
        // A terabyte of zeros, which takes no room.
        File::options().write(true).open(sandbox.path("huge")).unwrap().set_len(1 << 40).unwrap();
        refused(&mut report("huge"), 1, &["can't read huge", fault]);
    }
    refused(&mut report("/dev/zero"), 1, &["not a snapshot"]);
}

//! The packages, and what systemd needs of the daemon.

use std::{
    env::consts::ARCH,
    fs::{self, File},
    os::unix::{fs::MetadataExt, net::UnixDatagram, process::CommandExt},
    path::{Path, PathBuf},
    time::Duration,
};

use super::{busy, line_with, report};
use crate::support::{DEBIAN_ARCH, Daemon, NOBODY, Sandbox, refused, skip, stdout, succeed, tool};

pub fn package(ending: &str) -> Option<PathBuf> {
    let entries = fs::read_dir(Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("dist"));
    let mut files = entries.into_iter().flatten().map(|entry| entry.unwrap().path());
    let found = files.find(|path| path.to_str().unwrap().ends_with(ending));
    found.or_else(|| skip("it needs the packages, which `cargo xtask test` and `cargo xtask dist` build"))
}

#[test]
fn the_unpacked_packages_trace_a_program_with_nothing_from_the_checkout() {
    let sandbox = need!(Sandbox::new());
    let dpkg = need!(tool("dpkg-deb"));
    succeed(
        sandbox
            .command(dpkg)
            .arg("--extract")
            .arg(need!(package(&format!("_{DEBIAN_ARCH}.deb"))))
            .arg("root"),
    );
    succeed(
        sandbox
            .command("tar")
            .args(["--strip-components=1", "-xf"])
            .arg(need!(package(&format!("-{ARCH}-linux.tar.gz")))),
    );
    for file in [
        "bin/memtraced",
        "bin/memtracectl",
        "share/man/man1/memtraced.1.gz",
        "share/man/man1/memtracectl-run.1.gz",
        "share/bash-completion/completions/memtracectl",
        "share/doc/memtrace/LICENSE-MIT",
        "share/doc/memtrace/THIRD-PARTY",
        "share/doc/memtrace/packaging/alerts.yml",
    ] {
        let [ours, theirs] =
            [file, &format!("root/usr/{file}")].map(|it| fs::read(sandbox.path(it)).expect(it));
        assert!(ours.len() > 500 && ours == theirs, "{file}");
    }
    for unit in ["lib/systemd/system/memtraced.service", "root/lib/systemd/system/memtraced.service"] {
        assert!(fs::read_to_string(sandbox.path(unit)).unwrap().contains("Type=notify"));
    }
    let copyright = fs::read_to_string(sandbox.path("root/usr/share/doc/memtrace/copyright")).unwrap();
    assert!(copyright.contains("THIRD-PARTY"), "{copyright}");

    let installed = |name: &str| {
        let mut command = sandbox.command(sandbox.path("root/usr/bin").join(name));
        command.env_clear();
        command
    };
    let libraries = stdout(sandbox.command("ldd").args(["bin/memtraced", "bin/memtracectl"]));
    for line in libraries.lines().filter(|line| line.contains("=>")) {
        assert!(
            ["libc.so", "libm.so", "libgcc_s.so"].iter().any(|name| line.trim().starts_with(name)),
            "{line}"
        );
    }
    let flags = stdout(
        installed("memtraced")
            .args(["--config=root/etc/memtrace/memtraced.toml", "--check-config"])
            .uid(NOBODY),
    );
    assert_eq!(
        flags,
        "--all\n--state-dir=/var/lib/memtrace\n--snapshot-every=10m\n--metrics=127.0.0.1:9763\n"
    );
    sandbox.program("busy");
    fs::write(sandbox.path("orders"), "l\n").unwrap();
    let orders = File::open(sandbox.path("orders")).unwrap();
    succeed(
        installed("memtraced").args(["--socket=socket", "-o", "out.memtrace", "--", "./busy"]).stdin(orders),
    );
    assert_eq!(report(installed("memtracectl").args(["report", "out.memtrace"])).by("leak").live_count, 64);
}

#[test]
fn the_rpm_installs_and_needs_no_newer_glibc_than_rhel_9s() {
    let sandbox = need!(Sandbox::new());
    let program = need!(tool("rpm"));
    let package = need!(package(&format!(".{ARCH}.rpm")));
    let rpm = |arguments: &[&str]| {
        let mut rpm = sandbox.command(&program);
        rpm.arg("--root").arg(sandbox.path("root")).args(["--dbpath=/database"]).args(arguments);
        rpm
    };
    // That root has no C library, and no shell for the scripts.
    succeed(rpm(&["--install", "--nodeps", "--noscripts", "--force-debian"]).arg(package));
    let needs = stdout(&mut rpm(&["--query", "--requires", "memtrace"]));
    let minors = needs
        .split("GLIBC_2.")
        .skip(1)
        .map(|it| it.split(['.', ')']).next().unwrap().parse::<u32>().unwrap());
    assert!(minors.max().is_some_and(|newest| newest <= 34), "{needs}");
    assert_eq!(stdout(&mut rpm(&["--query", "--configfiles", "memtrace"])), "/etc/memtrace/memtraced.toml\n");
    assert!(sandbox.path("root/usr/lib/systemd/system/memtraced.service").is_file());
    succeed(
        sandbox
            .command(sandbox.path("root/usr/bin/memtraced"))
            .args(["--config=root/etc/memtrace/memtraced.toml", "--check-config"]),
    );
}

#[test]
fn each_layer_of_the_image_is_a_whole_archive_and_this_processors_runs() {
    let sandbox = need!(Sandbox::new());
    succeed(sandbox.command("tar").arg("-xf").arg(need!(package(".oci.tar"))));
    let script = format!(
        "for blob in blobs/sha256/*; do gzip -t $blob 2>/dev/null || continue; mkdir $blob.root; tar -xzf $blob -C $blob.root
         [ ! -d $blob.root/lib/{ARCH}-linux-gnu ] || chroot $blob.root /usr/bin/memtraced --version; done"
    );
    assert!(stdout(sandbox.command("sh").args(["-ec", &script])).starts_with("memtraced "));
}

#[test]
fn it_tells_systemd_when_it_is_ready_and_logs_with_priorities() {
    let sandbox = need!(Sandbox::new());
    let mut server = busy(&sandbox);
    let manager = UnixDatagram::bind(sandbox.path("notify")).unwrap();
    manager.set_read_timeout(Some(Duration::from_mins(5))).unwrap();
    let next = || {
        let mut message = [0; 64];
        let size = manager.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..size]).trim().to_owned()
    };
    let journal = File::create(sandbox.path("log")).unwrap();
    let stream = journal.metadata().map(|it| format!("{}:{}", it.dev(), it.ino())).unwrap();
    let mut command = sandbox.memtraced();
    command.env("NOTIFY_SOCKET", sandbox.path("notify")).env("JOURNAL_STREAM", stream).stderr(journal);
    let daemon = Daemon::spawn(&sandbox, command.args(["--follow-pid", &server.pid]));
    assert_eq!([next(), server.order("")], ["READY=1", "trapped"]);
    assert!(line_with(&sandbox, "log", "listening").starts_with("<6>following 1 process"));
    drop(daemon);
    assert_eq!(next(), "STOPPING=1");

    for (config, why) in [
        ("listen = '9764'", "--tls-cert"),
        ("listen = '9764'\ninsecure = true\ntoken-file = 'missing'", "missing"),
        ("state-dir = 'config.toml/state'", "not a folder"),
        ("only-name = 'python'", "config.toml"),
    ] {
        fs::write(sandbox.path("config.toml"), config).unwrap();
        refused(sandbox.memtraced().args(["--config=config.toml", "--check-config"]), 2, &[why]);
    }
    fs::write(sandbox.path("config.toml"), "heap = 'off'\nstatedir = 'state'\n").unwrap();
    refused(sandbox.memtraced().arg("--config=config.toml"), 2, &["line 2", r#"Did you mean "state-dir"?"#]);
}

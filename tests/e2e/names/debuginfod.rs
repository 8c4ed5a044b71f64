//! debuginfod, against elfutils' server and against servers that misbehave.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    thread,
};

use super::{NO_NAMES, assert_lacking, assert_whole, builds::assert_cpp_is_named, package, process, run};
use crate::support::{Daemon, Report, Sandbox, Server, refused, stdout, succeed, text, tool, wait_until};

/// Has a command use only this server, and a cache of the sandbox's.
fn with_server<'a>(command: &'a mut Command, url: &str, cache: &str) -> &'a mut Command {
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.to_string_lossy().to_lowercase().ends_with("_proxy"))
    {
        command.env_remove(name);
    }
    command.env("DEBUGINFOD_URLS", url).env("DEBUGINFOD_CACHE_PATH", cache)
}

/// Names the sandbox's snapshot afterwards. Returns the report, and what was said beside it.
fn name_afterwards(sandbox: &Sandbox, url: &str, cache: &str, limits: &[(&str, &str)]) -> (Report, String) {
    let mut ctl = sandbox.ctl(&["report", "out.memtrace", "--format=json", "--debuginfod"]);
    let output = succeed(with_server(&mut ctl, url, cache).envs(limits.iter().copied()));
    (Report::parse(&text(&output.stdout)), text(&output.stderr))
}

struct Killed(Child);

impl Drop for Killed {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn the_daemon_and_the_client_fetch_from_elfutils_server_and_keep_what_they_got() {
    let sandbox = need!(Sandbox::new());
    let server = need!(tool("debuginfod/usr/bin/debuginfod"));
    need!(tool("dwz"));
    need!(tool("ip"));
    let script = r#"
        chain app; by_id app served; chain unknown -s
        for name in shared twin; do cc -O1 -g -Wl,--defsym=is_$name=1 $P/scopes.cpp -o $name; done
        dwz -m served/common.debug -M /nowhere/common.debug shared twin; by_id shared served"#;
    package(&sandbox, script);
    // The first program's file is closed by the time of the snapshot.
    let command = ["sh", "-ec", "./app; sleep 1; ./unknown; ./shared"];
    let url = "http://127.0.0.1:8002";
    let check = |report: &Report| {
        assert_whole(report, "app");
        assert_cpp_is_named(report, "shared");
    };
    let test = || {
        // This server listens on every address. So the thread and its children get a network that has only loopback.
        // SAFETY: the flag changes nothing about the process's memory or descriptors.
        unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }.unwrap();
        run(&sandbox, "ip link set lo up");
        let mut start = sandbox.command(server);
        start.args(["--port=8002", "--database=:memory:", "-F", "served"]).env_remove("DEBUGINFOD_URLS");
        let server = Killed(start.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        wait_until("the server has found the three files", || {
            let metrics =
                sandbox.command("curl").args(["-s", "--noproxy", "*", &format!("{url}/metrics")]).output();
            text(&metrics.unwrap().stdout).contains("found_debuginfo_total{source=\"files\"} 3")
        });

        succeed(with_server(&mut sandbox.traced(&["--debuginfod"], &command), url, "daemon-cache"));
        check(&sandbox.report());
        assert_lacking(&sandbox.report(), "unknown", NO_NAMES, "no server has it");

        succeed(with_server(&mut sandbox.traced(&[], &command), url, "unasked-cache"));
        assert_lacking(&sandbox.report(), "app", NO_NAMES, "--debuginfod");
        assert!(!sandbox.path("unasked-cache").exists());
        let (report, said) = name_afterwards(&sandbox, url, "cache", &[]);
        check(&report);
        assert!(said.contains("unknown") && said.contains("no server has it"), "{said}");

        drop(server);
        let (report, said) = name_afterwards(&sandbox, url, "cache", &[]);
        check(&report);
        assert!(said.contains("can't be reached"), "{said}");
    };
    thread::scope(|scope| drop(scope.spawn(test)));
}

/// A server on loopback that gives each request to `answer`, for as long as the tests run.
fn serve(answer: impl Fn(TcpStream) + Clone + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            let answer = answer.clone();
            thread::spawn(move || answer(stream));
        }
    });
    url
}

/// One that sends this, and then nothing until the client has gone.
fn serve_bytes(head: &str, body: &[u8]) -> String {
    let bytes = [format!("HTTP/1.1 {head}\r\nConnection: close\r\n\r\n").as_bytes(), body].concat();
    serve(move |mut stream| {
        drop(stream.write_all(&bytes).and_then(|()| std::io::copy(&mut stream, &mut std::io::sink())))
    })
}

fn serve_silence() -> String {
    serve(|mut stream| drop(std::io::copy(&mut stream, &mut std::io::sink())))
}

#[test]
fn a_server_that_misbehaves_costs_only_the_names() {
    let sandbox = need!(Sandbox::new());
    package(&sandbox, "chain app; cp app right; strip app; chain wrong");
    sandbox.trace(&["./app"]);
    let serve_file = |name: &str| {
        let bytes = fs::read(sandbox.path(name)).unwrap();
        serve_bytes(&format!("200 OK\r\nContent-Length: {}", bytes.len()), &bytes)
    };
    let endless = serve(|mut stream| {
        let _ = stream.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n");
        while stream.write_all(&[0; 4096]).is_ok() {}
    });
    let small = ("DEBUGINFOD_MAXSIZE", "100000");
    let failures = [
        (serve_file("wrong"), small, "something else"),
        (serve_bytes("503 Busy\r\nContent-Length: 0", b""), small, "HTTP 503"),
        (serve_bytes("200 OK\r\nContent-Length: 100001", b""), small, "DEBUGINFOD_MAXSIZE"),
        (endless, small, "DEBUGINFOD_MAXSIZE"),
        (serve_silence(), ("DEBUGINFOD_TIMEOUT", "1"), "not answered in time"),
        (serve_bytes("200 OK\r\nContent-Length: 9", b"half"), ("DEBUGINFOD_MAXTIME", "1"), "run out of time"),
    ];
    for (url, limit, why) in &failures {
        let (report, said) = name_afterwards(&sandbox, url, "cache", &[*limit]);
        assert_lacking(&report, "app", NO_NAMES, "it is stripped");
        assert!(said.contains("for app: ") && said.contains(why), "{why}: {said}");
        assert_eq!(fs::read_dir(sandbox.path("cache")).unwrap().count(), 0, "{why}");
    }
    let urls = format!("{} {} {}", failures[0].0, failures[1].0, serve_file("right"));
    assert_whole(&name_afterwards(&sandbox, &urls, "cache", &[]).0, "app");

    let mut ctl = sandbox.ctl(&["report", "out.memtrace", "--debuginfod"]);
    refused(ctl.env_remove("DEBUGINFOD_URLS"), 1, &["needs DEBUGINFOD_URLS"]);
    refused(sandbox.memtraced().arg("--debuginfod").env("DEBUGINFOD_URLS", "localhost"), 2, &["http://"]);
}

#[test]
fn tracing_goes_on_while_a_server_is_silent() {
    let sandbox = need!(Sandbox::new());
    package(&sandbox, "chain app -s");
    let (asked, requests) = std::sync::mpsc::channel();
    let url = serve(move |stream| drop(asked.send(stream)));
    let mut target = Server::spawn(sandbox.command(sandbox.path("app")).arg("wait"));
    let mut daemon = sandbox.memtraced();
    daemon.args(["--debuginfod", "--follow-pid", &target.pid]).stderr(Stdio::null());
    let daemon = Daemon::spawn(&sandbox, with_server(&mut daemon, &url, "cache"));
    target.order("");
    thread::scope(|scope| {
        let snapshot = scope.spawn(|| daemon.snapshot());
        let request = requests.recv().unwrap();
        target.order("");
        let listing = stdout(&mut sandbox.ctl(&["ps", "--format=json"]));
        let listing: Report = serde_json::from_str(&listing).unwrap();
        assert_eq!(process(&listing, "app").heap().counters.live_bytes, 2 * super::BLOCK);
        drop((request, requests));
        assert_lacking(&snapshot.join().unwrap(), "app", NO_NAMES, "debuginfod ");
    });
}

//! The daemon as a service: who may use it, what it saves, what watches it, and how it is installed.

mod chart;
mod cluster;
mod guest;
mod history;
mod monitoring;
mod network;
mod package;
mod saved;
mod stalled_files;
mod users;

use std::{
    fs::{self, File},
    process::{Child, Command},
};

use serde_json::Value;

use crate::support::{Daemon, Report, Sandbox, Server, stdout, wait_until};

/// A program that runs until this is dropped, and whose output is kept in the sandbox.
struct Background(Child);

impl Background {
    fn start(sandbox: &Sandbox, name: &str, command: &mut Command) -> Self {
        let file = |extension| File::create(sandbox.path(&format!("{name}.{extension}"))).unwrap();
        Self(command.stdout(file("out")).stderr(file("log")).spawn().unwrap())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The first whole line with `words` in one of the sandbox's files, once there is one.
fn line_with(sandbox: &Sandbox, file: &str, words: &str) -> String {
    let mut found = None;
    wait_until(&format!("{file} has {words:?}"), || {
        let text = fs::read_to_string(sandbox.path(file)).unwrap();
        found =
            text.split_inclusive('\n').find(|it| it.ends_with('\n') && it.contains(words)).map(String::from);
        found.is_some()
    });
    found.unwrap()
}

/// The address that a program which was given port 0 has logged.
fn address(sandbox: &Sandbox, file: &str, words: &str) -> String {
    let line = line_with(sandbox, file, words);
    let after = line.split_once("127.0.0.1:").unwrap().1;
    format!("127.0.0.1:{}", after.split(|it: char| !it.is_ascii_digit()).next().unwrap())
}

/// A daemon whose messages go to the file "log".
fn logging<'a>(sandbox: &'a Sandbox, options: &[&str]) -> Daemon<'a> {
    Daemon::spawn(
        sandbox,
        sandbox.memtraced().args(options).stderr(File::create(sandbox.path("log")).unwrap()),
    )
}

/// `memtracectl events` with `options`, once it has subscribed. It writes JSON to NAME.out.
fn watch(sandbox: &Sandbox, name: &str, mut events: Command) -> Background {
    let watcher = Background::start(sandbox, name, events.arg("--format=json"));
    line_with(sandbox, &format!("{name}.log"), "waiting for events");
    watcher
}

fn event(sandbox: &Sandbox, name: &str, kind: &str) -> Value {
    serde_json::from_str(&line_with(sandbox, &format!("{name}.out"), &format!(r#""kind":"{kind}""#))).unwrap()
}

fn json(command: &mut Command) -> Value {
    serde_json::from_str(&stdout(command.arg("--format=json"))).unwrap()
}

fn report(command: &mut Command) -> Report {
    Report::parse(&stdout(command.arg("--format=json")))
}

fn busy(sandbox: &Sandbox) -> Server {
    Server::spawn(&mut sandbox.command(sandbox.program("busy")))
}

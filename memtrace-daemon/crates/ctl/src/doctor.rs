//! `doctor`: what this machine allows, and whether a daemon answers.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use memtrace_proto::{Check, Diagnosis, Status, check::Result as Outcome};
use memtrace_report::{json::write_value, printable, table};
use serde_json::json;

use crate::{
    args::{Address, Listing},
    client::Client,
    destination::print,
};

struct Row {
    result: &'static str,
    name: String,
    detail: String,
}

impl Row {
    fn of_check(check: Check) -> Self {
        let result = match check.result() {
            Outcome::Ok => "ok",
            Outcome::Limited => "limited",
            Outcome::Failed | Outcome::Unspecified => "failed",
        };
        Self { result, name: check.name, detail: check.detail }
    }

    /// That no daemon answers is no failure, since the user may be about to start one.
    fn of_daemon(status: anyhow::Result<Status>) -> Self {
        let (result, detail) = match status {
            Ok(status) => ("ok", format!("memtraced {} is running as pid {}", status.version, status.pid)),
            Err(error) => ("note", error.to_string()),
        };
        Self { result, name: "daemon".into(), detail }
    }
}

/// `diagnose` makes the checks of this machine. A client that has none is only there to reach a daemon.
pub fn run(
    daemon: &Address,
    diagnose: Option<fn() -> Diagnosis>,
    format: Listing,
) -> anyhow::Result<ExitCode> {
    let status = Client::connect(daemon).and_then(|mut client| client.status());
    let checks = diagnose.map(|diagnose| diagnose().checks).unwrap_or_default();
    let has_failed = checks.iter().any(|check| check.result() == Outcome::Failed)
        || (diagnose.is_none() && status.is_err());
    let rows: Vec<_> = checks.into_iter().map(Row::of_check).chain([Row::of_daemon(status)]).collect();
    print(|out| write(&rows, format, out))?;
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn write(rows: &[Row], format: Listing, out: &mut dyn Write) -> io::Result<()> {
    match format {
        Listing::Text => {
            let cells = |row: &Row| {
                [row.result, &row.name, &row.detail].map(|it| printable(it).into_owned()).to_vec()
            };
            table::write(out, 0, "<<<", &Vec::from_iter(rows.iter().map(cells)))
        }
        Listing::Json => {
            let check = |row: &Row| json!({"name": row.name, "result": row.result, "detail": row.detail});
            write_value(&json!({"checks": Vec::from_iter(rows.iter().map(check))}), out)
        }
    }
}

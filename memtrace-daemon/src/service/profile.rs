//! `/debug/pprof/DOMAIN`: what the running processes hold, for a profile store to scrape.

use memtrace_report::{self as report, Format, Selection, domain_rank};
use tonic::Status;

use super::metrics;
use crate::tracer::{Query, Subset, Tracer};

/// `name` is the last part of the request's path, and `query` its query string. A `viewer` sees only their own processes.
pub fn write(tracer: &Tracer, viewer: Option<u32>, name: &str, query: &str) -> Result<Vec<u8>, Status> {
    // Go serves its heap under both names, and scrapers ask for either.
    let domain = if name == "allocs" { "heap" } else { name };
    if domain_rank(domain) == usize::MAX {
        return Err(Status::not_found(
            "the profiles are heap, allocs, resident, mapped, torch, cuda and pinned",
        ));
    }
    let mut pids = Vec::new();
    let mut device = None;
    for (key, value) in form_urlencoded::parse(query.as_bytes()) {
        match &*key {
            "pid" => pids.push(value.parse().map_err(|_| Status::invalid_argument("pid must be a number"))?),
            "device" => device = Some(value.into_owned()),
            "seconds" => {
                return Err(Status::invalid_argument("there are no delta profiles. Leave out seconds"));
            }
            _ => {}
        }
    }
    let mut snapshot = tracer.flat_snapshot(Query { pids, viewer }, Subset::Running)?;
    let processes = &snapshot.processes;
    snapshot.usages.retain(|usage| {
        let process = &processes[usage.process as usize];
        let used = &process.domains[usage.domain as usize];
        used.name == domain
            && (device.is_none() || used.device == device)
            && metrics::is_current(process, used)
    });
    // The usual label is the command line, which can hold secrets.
    snapshot.processes.iter_mut().for_each(|process| process.label = metrics::short_name(process));
    // Selecting a domain that nothing is using would fail, and a scraper should get an empty profile.
    let is_used = !snapshot.usages.is_empty();
    let selection = Selection { domain: is_used.then(|| domain.into()), ..Selection::default() };
    let mut bytes = Vec::new();
    selection.apply(&mut snapshot, Format::Pprof).map_err(|error| Status::internal(error.to_string()))?;
    report::write(snapshot, Format::Pprof, &selection, &mut bytes)?;
    Ok(bytes)
}

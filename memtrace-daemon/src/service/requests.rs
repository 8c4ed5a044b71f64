//! From the fields of a request to the snapshot that it asks for.

use memtrace_core::TreeId;
use memtrace_proto::{CheckLimitsRequest, Packed, Snapshot, Window, file, limits::MaxIncrease};
use memtrace_report::{Selection, apply_window};
use regex_lite::{Regex, RegexBuilder};
use tonic::Status;

use super::saved::SavedSnapshots;
use crate::tracer::{Form, Query, Subset, Tracer};

pub fn subset_of(tree_id: u64) -> Subset {
    if tree_id == 0 { Subset::All } else { Subset::Tree(TreeId(tree_id)) }
}

pub fn narrow(mut snapshot: Snapshot, window: Option<Window>) -> Result<Snapshot, Status> {
    let applied = window.map_or(Ok(()), |window| apply_window(&mut snapshot, window));
    applied.map(|()| snapshot).map_err(|error| Status::out_of_range(error.to_string()))
}

/// The books, or a window of them.
pub fn take(
    tracer: &Tracer,
    form: Form,
    query: Query,
    tree_id: u64,
    window: Option<Window>,
) -> Result<Packed, Status> {
    let snapshot = tracer.snapshot_with(
        Form { is_for_unpacking: window.is_some(), ..form },
        query,
        subset_of(tree_id),
    )?;
    Ok(if window.is_some() { narrow(snapshot.unpack(), window)?.into() } else { snapshot })
}

/// A saved snapshot, or a window of it.
pub fn read_saved(
    tracer: &Tracer,
    saved: &dyn SavedSnapshots,
    name: &str,
    window: Option<Window>,
) -> Result<Packed, Status> {
    let missing =
        || Status::not_found(format!("no snapshot is saved as {name:?}. `memtracectl saved` lists them"));
    let snapshot = file::read_packed(&saved.find(name).ok_or_else(missing)?)
        .map_err(|error| Status::data_loss(error.to_string()))?;
    Ok(if window.is_some() { narrow(unpack_saved(tracer, &snapshot)?, window)?.into() } else { snapshot })
}

pub fn unpack_saved(tracer: &Tracer, snapshot: &Packed) -> Result<Snapshot, Status> {
    if snapshot.unpacked_size() > tracer.flat_room() {
        return Err(Status::resource_exhausted(
            "that saved snapshot is too large to work on within --max-memory. Fetch it whole, or use memtracectl",
        ));
    }
    Ok(snapshot.unpack())
}

/// Compiles a caller's patterns. Each is tried on every frame, so their number and size are limited.
pub fn patterns(field: &str, patterns: &[String]) -> Result<Vec<Regex>, Status> {
    if patterns.len() > 16 || patterns.iter().any(|it| it.len() > 256) {
        return Err(Status::invalid_argument(format!(
            "`{field}` takes at most 16 patterns, of 256 bytes each"
        )));
    }
    let compile = |pattern: &String| {
        let compiled = RegexBuilder::new(pattern).size_limit(16 << 10).build();
        compiled.map_err(|error| Status::invalid_argument(format!("`{field}` has {pattern:?}: {error}")))
    };
    patterns.iter().map(compile).collect()
}

/// One of the values of an option of memtracectl's, or `None` for an empty field.
pub fn choice<T: clap::ValueEnum>(field: &str, text: &str) -> Result<Option<T>, Status> {
    let chosen = (!text.is_empty()).then(|| T::from_str(text, true)).transpose();
    chosen.map_err(|_| {
        Status::invalid_argument(format!("`{field}` can't be {text:?}. `memtracectl help` has the values"))
    })
}

pub fn selection_of(request: &CheckLimitsRequest) -> Result<Selection, Status> {
    if let Some(MaxIncrease::MaxIncreasePercent(percent)) = request.limits.and_then(|it| it.max_increase)
        && !(0.0..f64::INFINITY).contains(&percent)
    {
        return Err(Status::invalid_argument("`max_increase_percent` must be a number, and 0 or more"));
    }
    let given = |text: &String| (!text.is_empty()).then(|| text.clone());
    Ok(Selection {
        domain: given(&request.domain),
        device: given(&request.device),
        matching: patterns("match", given(&request.r#match).as_slice())?.pop(),
        exclude: patterns("exclude", given(&request.exclude).as_slice())?.pop(),
        own: patterns("own", &request.own)?,
        view: choice("view", &request.view)?,
        pid: request.pids.clone(),
        ..Selection::default()
    })
}

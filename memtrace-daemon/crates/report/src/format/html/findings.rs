//! The findings that the page opens with.

use memtrace_proto::{Finding, Snapshot};
use regex_lite::Regex;
use serde_json::{Value, json};

use super::{domains::Domains, escape::page_text, frames::Line};
use crate::{
    model::{domain::DomainKey, own::OwnCode},
    transform::{
        fold::{FrameClass, keep_visible},
        selection::Selection,
    },
};

fn all(snapshot: &Snapshot) -> impl Iterator<Item = &Finding> {
    snapshot.info.iter().flat_map(|info| &info.findings).flat_map(|it| &it.findings)
}

/// Whether any finding is about the process with this id.
pub fn is_named(snapshot: &Snapshot, id: u64) -> bool {
    all(snapshot).flat_map(|finding| &finding.processes).any(|it| it.id == id)
}

pub fn all_clear(snapshot: &Snapshot) -> String {
    let findings = snapshot.info.as_ref().and_then(|info| info.findings.as_ref());
    findings.map(|it| page_text(&it.all_clear)).unwrap_or_default()
}

/// The selection may have left out a finding's processes, domain or stack. So each brings its own frames, and its
/// indexes are only of what the page has.
pub fn findings(snapshot: &Snapshot, domains: &Domains, selection: &Selection) -> Value {
    let describe = |finding: &Finding| {
        let index = |id| snapshot.processes.iter().position(|it| it.id == id);
        let key = finding.domain.as_deref().map(|name| DomainKey { name, device: finding.device.as_deref() });
        let shown = shown_frames(finding, selection);
        json!({
            "kind": page_text(&finding.kind),
            "text": page_text(&finding.text),
            "processes": Value::from_iter(finding.processes.iter().filter_map(|it| index(it.id))),
            "domain": domains.0.iter().position(|&it| Some(it) == key),
            "frames": lines(finding, &shown, snapshot, &selection.own),
            "ownFrame": shown.iter().position(|&at| Some(at) == finding.own_frame),
        })
    };
    all(snapshot).map(describe).collect()
}

/// Which of a finding's frames `--frames` leaves, outermost first. The one that its text names always stays.
fn shown_frames(finding: &Finding, selection: &Selection) -> Vec<u32> {
    let count = finding.frames.len() as u32;
    let mut shown = Vec::from_iter(0..count);
    keep_visible(&mut shown, &Vec::from_iter(finding.frames.iter().map(FrameClass::of)), selection.frames);
    shown.extend(finding.own_frame.filter(|own| *own < count && !shown.contains(own)));
    shown.sort_unstable_by(|a, b| b.cmp(a));
    shown
}

fn lines(finding: &Finding, shown: &[u32], snapshot: &Snapshot, patterns: &[Regex]) -> Vec<Line> {
    let own = OwnCode::new(&finding.frames, &snapshot.processes, patterns);
    shown.iter().map(|&at| Line::of(&finding.frames[at as usize], own.rank(at))).collect()
}

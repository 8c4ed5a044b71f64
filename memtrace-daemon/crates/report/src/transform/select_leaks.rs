//! Applying a selection to the search for leaks.

use memtrace_proto::{Domain, Snapshot, Stack};

use super::{
    error::Error,
    filter::Filter,
    fold::fold,
    group::Group,
    leaks::{Leaks, Lines, Shape, suspects},
    needs::Needs,
    selection::Selection,
};
use crate::model::own::OwnCode;

impl<'a> Leaks<'a> {
    /// Narrows the snapshot to the `selection`, and ranks the lines that keep growing.
    pub fn find(snapshot: &'a mut Snapshot, selection: &Selection) -> Result<Self, Error> {
        let asked = Filter {
            pids: &selection.pid,
            host: selection.host.as_deref(),
            pod: selection.pod.as_deref(),
            domain: selection.domain.as_deref(),
            device: selection.device.as_deref(),
        };
        asked.check(snapshot)?;
        // Who holds the pages of one domain is known from the others, and from frames that are not shown.
        let in_every_domain = Selection { domain: None, device: None, ..selection.clone() };
        in_every_domain.filter(snapshot, Needs { findings: true, ..Needs::NONE })?;
        let own = OwnCode::of(snapshot, &selection.own);
        let group = selection.group_by;
        let lines = match group {
            Group::Stack => Lines::own(snapshot, &own),
            _ => Lines::new(snapshot, &own, group, selection.frames),
        };
        let is_asked = |domain: &Domain| asked.keeps_domain(domain);
        let is_narrowed = asked.domain.is_some() || asked.device.is_some();
        let mut found = suspects(&lines, is_narrowed.then_some(&is_asked));
        let sites = Vec::from_iter(found.iter().map(|it| lines.site(it.usage.stack)));

        // The suspects have their own figures. They need only the stacks and processes, whose indexes stay.
        snapshot.usages.clear();
        asked.apply(snapshot);
        fold(snapshot, selection.frames);
        for (suspect, site) in found.iter_mut().zip(sites).filter(|_| group != Group::Stack) {
            let only = site.map(|_| snapshot.frames.len() as u32);
            snapshot.frames.extend(site.map(|it| group.key(&snapshot.frames[it as usize])));
            suspect.usage.stack = snapshot.stacks.len() as u32;
            snapshot.stacks.push(Stack { frames: only.into_iter().collect(), ..Stack::default() });
        }
        let (steps, growing) = found.into_iter().partition(|it| it.trend.shape == Shape::Step);
        Ok(Self { snapshot, growing, steps })
    }
}

//! Naming and ordering domains: the kinds of memory that are counted apart, such as `heap` and `cuda`.
//!
//! Domains are layers over the same bytes, so their figures must never be added together.

use std::{cmp::Ordering, collections::BTreeSet};

use memtrace_proto::{Domain, Process, Snapshot, Usage};

/// Identifies a domain across processes. Keys sort in the order in which reports show the domains.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DomainKey<'a> {
    /// As in [`Domain::name`].
    pub name: &'a str,
    /// As in [`Domain::device`](Domain#structfield.device).
    pub device: Option<&'a str>,
}

impl<'a> DomainKey<'a> {
    /// The key of one process's domain.
    pub fn of(domain: &'a Domain) -> Self {
        Self { name: &domain.name, device: domain.device.as_deref() }
    }

    /// The key of the domain that a usage belongs to.
    pub fn of_usage(snapshot: &'a Snapshot, usage: &Usage) -> Self {
        Self::of(domain_of(snapshot, usage))
    }

    /// Such as `heap` or `torch on cuda:0`.
    pub fn title(self) -> String {
        match self.device {
            Some(device) => format!("{} on {device}", self.name),
            None if self.name == "cuda" => "cuda on an unknown device".into(),
            None => self.name.into(),
        }
    }

    /// What the domain counts besides bytes: `block`, `page` or `range`.
    pub fn unit(self) -> &'static str {
        match self.name {
            "resident" => "page",
            "mapped" => "range",
            _ => "block",
        }
    }
}

impl Ord for DomainKey<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        // Within one domain, the GPUs come before the CPU.
        let order = |it: &Self| (domain_rank(it.name), it.device == Some("cpu"), it.name, it.device);
        order(self).cmp(&order(other))
    }
}

impl PartialOrd for DomainKey<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Sorts domains' names in the order in which reports show them. A name that this version doesn't know gets
/// `usize::MAX`.
pub fn domain_rank(name: &str) -> usize {
    const ORDER: [&str; 6] = ["heap", "torch", "cuda", "pinned", "resident", "mapped"];
    ORDER.iter().position(|it| *it == name).unwrap_or(usize::MAX)
}

/// Whether the domain counts the kernel's pages, which hold the blocks that the other domains count.
pub fn is_of_pages(name: &str) -> bool {
    matches!(name, "resident" | "mapped")
}

/// The name of the domain to show where there is room for only one.
pub(crate) fn primary_domain<'a>(domains: impl Iterator<Item = &'a Domain>) -> Option<&'a str> {
    domains.map(|domain| &*domain.name).min_by_key(|name| domain_rank(name))
}

/// Each domain that any of the processes has, in order.
pub fn domain_keys(processes: &[Process]) -> Vec<DomainKey<'_>> {
    let keys: BTreeSet<_> = processes.iter().flat_map(|it| &it.domains).map(DomainKey::of).collect();
    keys.into_iter().collect()
}

/// The domain that a usage belongs to.
pub fn domain_of<'a>(snapshot: &'a Snapshot, usage: &Usage) -> &'a Domain {
    &snapshot.processes[usage.process as usize].domains[usage.domain as usize]
}

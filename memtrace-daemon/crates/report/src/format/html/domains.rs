//! The page's list of domains, which its other data refers to by index.

use std::collections::BTreeSet;

use memtrace_proto::{Domain, Snapshot};

use crate::model::domain::DomainKey;

/// Every domain and device that some process has, in the order in which they are shown.
pub struct Domains<'a>(pub Vec<DomainKey<'a>>);

impl<'a> Domains<'a> {
    pub fn of(snapshot: &'a Snapshot) -> Self {
        let of_unlisted = snapshot.info.iter().flat_map(|info| &info.folded_domains);
        let all = snapshot.processes.iter().flat_map(|process| &process.domains).chain(of_unlisted);
        Self(BTreeSet::from_iter(all.map(DomainKey::of)).into_iter().collect())
    }

    pub fn index(&self, domain: &Domain) -> usize {
        self.0.iter().position(|&key| key == DomainKey::of(domain)).unwrap_or_default()
    }
}

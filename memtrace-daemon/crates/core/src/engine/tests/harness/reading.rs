//! Reading a process's figures, as a snapshot would have them.

use std::{collections::BTreeMap, sync::Arc};

use super::{Amount, Domain, File, Gap, Harness, Process, Query};
use crate::{
    domain::DomainSummary,
    ledger::Counters,
    process::Summary,
    stack::{Place, StackRef},
};

impl Harness {
    /// `None` if a snapshot would not have the process.
    pub fn find(&self, process: Process) -> Option<Arc<Summary>> {
        let query = Query { pids: vec![process.pid], viewer: None };
        self.engine.capture(&query).images.into_iter().find(|it| it.identity.id == process.image)
    }

    #[track_caller]
    pub fn summary(&self, process: Process) -> Arc<Summary> {
        self.find(process).expect("the process should be in the books")
    }

    #[track_caller]
    pub fn gaps(&self, process: Process) -> Vec<Gap> {
        self.summary(process).all_gaps()
    }

    /// The domains that have figures.
    pub fn domains(&self, process: Process) -> Vec<Domain> {
        self.summary(process).domains.iter().map(|it| it.domain).collect()
    }

    #[track_caller]
    pub fn domain(&self, process: Process, domain: Domain) -> DomainSummary {
        let summary = self.summary(process);
        summary.domains.iter().find(|it| it.domain == domain).expect("the domain should have figures").clone()
    }

    #[track_caller]
    pub fn total(&self, process: Process, domain: Domain) -> Counters {
        self.domain(process, domain).statement.total
    }

    /// The live bytes of the heap.
    #[track_caller]
    pub fn live(&self, process: Process) -> u64 {
        self.total(process, Domain::Heap).live.bytes
    }

    /// A domain's figures by the addresses of their stacks.
    pub fn by_stack(&self, process: Process, domain: Domain) -> BTreeMap<Vec<u64>, Counters> {
        let summary = self.summary(process);
        let mut by_stack = BTreeMap::<_, Counters>::new();
        for account in self.domain(process, domain).statement.accounts {
            by_stack.entry(addresses(&summary, &account.stack)).or_default().add(&account.counters());
        }
        by_stack
    }

    /// What one stack holds in a domain.
    #[track_caller]
    pub fn held_by(&self, process: Process, domain: Domain, frames: &[u64]) -> Amount {
        self.by_stack(process, domain).get(frames).expect("the stack should have an account").live
    }

    /// The stack of the heap's newest account, and its addresses.
    pub fn newest_stack(&self, process: Process) -> (StackRef, Vec<u64>) {
        let stack = self.domain(process, Domain::Heap).statement.accounts.pop().unwrap().stack;
        let addresses = addresses(&self.summary(process), &stack);
        (stack, addresses)
    }
}

fn addresses(summary: &Summary, stack: &StackRef) -> Vec<u64> {
    let address = |place| match place {
        Place::Anonymous(address) => address,
        Place::File(id, offset) => {
            let used = summary.files.iter().find(|used| used.file.id == id);
            File::named(&used.expect("the summary should keep the files of its frames").file.path).at(offset)
        }
    };
    stack.frames().map(|frame| address(frame.place())).collect()
}

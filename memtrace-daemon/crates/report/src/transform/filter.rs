//! Dropping the processes, domains and stacks that the user did not ask for.

use std::collections::BTreeSet;

use memtrace_proto::{Domain, Process, Snapshot, Usage};
use regex_lite::Regex;

use super::{
    compact::retain_indexed,
    error::{Error, Reason},
};
use crate::model::{
    frame, gpu,
    process::{host, is_in_pod, pod},
};

/// Which processes and domains to keep. An empty or absent field keeps all.
pub struct Filter<'a> {
    pub pids: &'a [u32],
    pub host: Option<&'a str>,
    pub pod: Option<&'a str>,
    pub domain: Option<&'a str>,
    pub device: Option<&'a str>,
}

impl Filter<'_> {
    fn keeps_process(&self, snapshot: &Snapshot, process: &Process) -> bool {
        (self.pids.is_empty() || self.pids.contains(&process.pid))
            && self.host.is_none_or(|name| name == host(snapshot, process))
            && self.pod.is_none_or(|name| is_in_pod(process, name))
    }

    pub fn keeps_domain(&self, domain: &Domain) -> bool {
        self.domain.is_none_or(|name| name == domain.name)
            && (self.device.is_none() || self.device == domain.device.as_deref())
    }

    /// Fails if it asks for something that the snapshot lacks. An empty report for a mistyped name would look like
    /// that of a healthy program.
    pub fn check(&self, snapshot: &Snapshot) -> Result<(), Error> {
        let all = &snapshot.processes;
        if let Some(&pid) = self.pids.iter().find(|&&pid| all.iter().all(|process| process.pid != pid)) {
            return Err(Reason::NoSuchProcess(pid).into());
        }
        if let Some(asked) = self.pod.filter(|asked| !all.iter().any(|it| is_in_pod(it, asked))) {
            let pods: BTreeSet<_> = all.iter().map(pod).filter(|it| !it.is_empty()).collect();
            let found = if pods.is_empty() { "none".into() } else { Vec::from_iter(pods).join(", ") };
            return Err(Reason::NoSuchName { what: "pod", asked: asked.into(), found, hint: "" }.into());
        }
        let domains = || all.iter().flat_map(|process| &process.domains);
        let hosts: BTreeSet<_> = all.iter().map(|process| host(snapshot, process)).collect();
        let names: BTreeSet<_> = domains().map(|domain| &*domain.name).collect();
        let devices: BTreeSet<_> = domains().filter_map(|domain| domain.device.as_deref()).collect();
        for (what, asked, found) in
            [("host", self.host, hosts), ("domain", self.domain, names), ("device", self.device, devices)]
        {
            if let Some(asked) = asked.filter(|asked| !found.contains(asked)) {
                let found = if found.is_empty() { "none".into() } else { Vec::from_iter(found).join(", ") };
                let is_of_gpu = what == "device" || ["torch", "cuda", "pinned"].contains(&asked);
                let hint = if is_of_gpu { gpu::late_attach_hint(snapshot) } else { "" };
                return Err(Reason::NoSuchName { what, asked: asked.into(), found, hint }.into());
            }
        }

        // Each name exists, but they may not occur together.
        let kept = || all.iter().filter(|process| self.keeps_process(snapshot, process));
        if (!self.pids.is_empty() || self.pod.is_some()) && kept().next().is_none() {
            return Err(Reason::NoSuchProcessOnHost.into());
        }
        if (self.domain.is_some() || self.device.is_some())
            && !kept().flat_map(|process| &process.domains).any(|domain| self.keeps_domain(domain))
        {
            return Err(Reason::NoSuchDomainInProcesses.into());
        }
        Ok(())
    }

    /// Drops the other processes and domains, with their usages and details.
    pub fn apply(&self, snapshot: &mut Snapshot) {
        retain(snapshot, |snapshot, it| self.keeps_process(snapshot, it), |it| self.keeps_domain(it));
        let is_of_gpus = self.domain.is_none_or(|name| ["torch", "cuda"].contains(&name));
        for process in &mut snapshot.processes {
            process
                .gpus
                .retain(|it| is_of_gpus && (self.device.is_none() || self.device == it.device.as_deref()));
        }

        // The header sums the ended processes that the daemon no longer lists. They have no pid or host to match.
        let Some(info) = &mut snapshot.info else { return };
        if self.pids.is_empty() && self.host.is_none() && self.pod.is_none() {
            info.folded_domains.retain(|domain| self.keeps_domain(domain));
        } else {
            info.folded_domains.clear();
            info.folded_gaps.clear();
            info.folded_processes = 0;
        }
    }
}

/// Drops the processes that are not wanted, with their usages and details.
pub fn retain_processes(snapshot: &mut Snapshot, keeps: impl Fn(&Snapshot, &Process) -> bool) {
    retain(snapshot, keeps, |_| true);
}

fn retain(
    snapshot: &mut Snapshot,
    keeps_process: impl Fn(&Snapshot, &Process) -> bool,
    keeps_domain: impl Fn(&Domain) -> bool,
) {
    let is_kept: Vec<_> = snapshot.processes.iter().map(|it| keeps_process(snapshot, it)).collect();
    let new_domains: Vec<_> = (snapshot.processes.iter_mut())
        .map(|it| retain_indexed(&mut it.domains, |_, domain| keeps_domain(domain)))
        .collect();
    let new_processes = retain_indexed(&mut snapshot.processes, |index, _| is_kept[index]);
    let reindex = |process: &mut u32, domain: &mut u32| {
        let Some(new_process) = new_processes[*process as usize] else { return false };
        let Some(new_domain) = new_domains[*process as usize][*domain as usize] else { return false };
        *process = new_process;
        *domain = new_domain;
        true
    };
    snapshot.usages.retain_mut(|it| reindex(&mut it.process, &mut it.domain));
    snapshot.details.retain_mut(|it| reindex(&mut it.process, &mut it.domain));
}

/// Keeps the usages whose stack has a frame that matches, and fails if there are none.
pub fn keep_matching(snapshot: &mut Snapshot, pattern: &Regex) -> Result<(), Error> {
    let matches = matcher(snapshot, pattern);
    snapshot.usages.retain(matches);
    if snapshot.usages.is_empty() { Err(Reason::NoMatch(pattern.to_string()).into()) } else { Ok(()) }
}

/// Drops the usages whose stack has a frame that matches.
pub fn drop_matching(snapshot: &mut Snapshot, pattern: &Regex) {
    let matches = matcher(snapshot, pattern);
    snapshot.usages.retain(|usage| !matches(usage));
}

/// Tries the pattern once for each frame, since most frames are in many stacks.
pub fn matcher(snapshot: &Snapshot, pattern: &Regex) -> impl Fn(&Usage) -> bool + use<> {
    let frames: Vec<_> = snapshot.frames.iter().map(|it| frame::matches(it, pattern)).collect();
    let stacks: Vec<_> =
        snapshot.stacks.iter().map(|stack| stack.frames.iter().any(|&it| frames[it as usize])).collect();
    move |usage| stacks[usage.stack as usize]
}

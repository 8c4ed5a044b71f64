//! A process was killed for lack of memory, failed after malloc did, or found a GPU full.

use std::cmp::Reverse;

use memtrace_proto::{Process, process::State};

use super::{
    Finding, Kind,
    holders::{self, Holder, usages_of},
    sentence::{line_and_caller, own_line, who},
};
use crate::{
    display::units::{bytes, count, duration, mark_estimate},
    model::{
        gpu::{OutOfMemory, out_of_memory_errors},
        process::{peak_rss, pid_label},
        view::View,
    },
    transform::digest::Digest,
};

/// A line is named if it held at least one in so many of the bytes.
const NAMED_SHARE: u64 = 5;

pub fn find(digest: &Digest) -> Vec<Finding> {
    [killed(digest), refused(digest), gpu_full(digest)].into_iter().flatten().collect()
}

fn indexed(digest: &Digest) -> impl Iterator<Item = (u32, &Process)> {
    (0..).zip(&digest.snapshot.processes)
}

/// The line with the most live bytes in the process's domain of this name, and that domain.
fn live_holder(digest: &Digest, process: u32, name: &str) -> Option<(Holder, u32)> {
    let domains = &digest.snapshot.processes[process as usize].domains;
    let domain = domains.iter().position(|it| it.name == name && it.stopped_ns.is_none())? as u32;
    let shares = usages_of(digest, process, domain).map(|it| (it.stack, View::Live.of(it.counters).bytes));
    Some((holders::largest(digest, shares)?, domain))
}

/// One finding for all the victims, which tells of the largest.
fn killed(digest: &Digest) -> Option<Finding> {
    let mut victims = Vec::from_iter(indexed(digest).filter(|(_, it)| it.oom_killed));
    victims.sort_by_key(|(_, it)| Reverse(peak_rss(it)));
    let &(index, victim) = victims.first()?;
    let rss = peak_rss(victim).unwrap_or(0);
    let processes = Vec::from_iter(victims.iter().map(|(index, _)| *index));
    let mut text = format!("{} was killed for lack of memory", who(&digest.snapshot, &[index]));
    if victims.len() > 1 {
        text += &format!(", like {},", count(victims.len() as u64 - 1, "other process", "other processes"));
    }
    text += &format!(" at {} resident. ", bytes(rss));

    // A block far larger than the resident set is mostly untouched, and may have nothing to do with the kill.
    let is_named = |(it, _): &(Holder, u32)| it.bytes >= rss / NAMED_SHARE;
    let in_heap = live_holder(digest, index, "heap").filter(is_named).filter(|(it, _)| it.bytes / 2 <= rss);
    let in_pages = live_holder(digest, index, "resident").filter(is_named);
    // Pages that one line has touched far more of than any line has allocated are not the heap's.
    let in_heap = in_heap.filter(|(heap, _)| in_pages.is_none_or(|(pages, _)| pages.bytes / 2 <= heap.bytes));
    text += &match (in_heap, in_pages) {
        (Some((it, domain)), _) => {
            let size = mark_estimate(victim.domains[domain as usize].estimated, bytes(it.bytes));
            format!(
                "{size} was held by {}. Make that line keep less, or raise the limit.",
                line_and_caller(digest, it)
            )
        }
        (None, Some((it, _))) => format!(
            "The pages of ~{} were first touched by {}, which need not be what held them. Check that line, and {}.",
            bytes(it.bytes),
            line_and_caller(digest, it),
            how_to_see_blocks(victim)
        ),
        (None, None) if victim.gaps.iter().any(|gap| gap.kind == "attached_late") => {
            "No line that was traced held much of it. Trace it from its start to see the rest.".into()
        }
        (None, None) => "No one line held much of it. `--view peak --group-by own` lists them all.".into(),
    };
    if let Some(larger) = larger_bystander(digest, victim) {
        let size = bytes(peak_rss(larger).unwrap_or(0));
        text += &format!(" Look at pid {} too, which reached {size}.", pid_label(larger));
    }
    let holder = in_heap.or(in_pages);
    let (stack, domain) = (holder.map(|(it, _)| it.stack), holder.map(|(_, domain)| domain));
    Some(Finding { kind: Kind::OutOfMemory, processes, domain, bytes: rss, text, stack })
}

fn how_to_see_blocks(process: &Process) -> &'static str {
    if process.notes.iter().any(|it| matches!(&*it.kind, "pymalloc" | "mimalloc")) {
        "launch it with --python-objects to see who holds each object"
    } else if process.domains.iter().all(|it| it.name != "heap") {
        "trace it with the heap on to see who holds each block"
    } else {
        "see `--domain resident` for the others"
    }
}

/// The kernel kills the process with the highest score, which need not be the largest.
fn larger_bystander<'a>(digest: &'a Digest, victim: &Process) -> Option<&'a Process> {
    let killed_ns = victim.ended_ns.unwrap_or(u64::MAX);
    let was_running = |it: &&Process| {
        it.host == victim.host && it.started_ns <= killed_ns && it.ended_ns.is_none_or(|end| end >= killed_ns)
    };
    let largest = digest.snapshot.processes.iter().filter(was_running).max_by_key(|it| peak_rss(it))?;
    (peak_rss(largest) > peak_rss(victim)).then_some(largest)
}

/// A call that fails is no news in a program that goes on, since some ask for less until they get it.
fn refused(digest: &Digest) -> Option<Finding> {
    let has_failed = |it: &Process| {
        let is_crash = it.exit_signal.is_some_and(|signal| [SIGABRT, SIGSEGV].contains(&signal));
        it.state() == State::Exited && (is_crash || it.exit_code.is_some_and(|code| code != 0))
    };
    let failures = digest.snapshot.usages.iter().filter_map(|usage| {
        let process = &digest.snapshot.processes[usage.process as usize];
        let failed = usage.counters?.failed_count;
        let is_heap = process.domains[usage.domain as usize].name == "heap";
        (failed > 0 && is_heap && has_failed(process)).then_some((usage, process, failed))
    });
    let (usage, process, failed) =
        failures.min_by_key(|(_, process, failed)| (process.ended_ns, Reverse(*failed)))?;
    let domain = &process.domains[usage.domain as usize];
    let peak = View::Peak.of(domain.counters).bytes;
    let size = |size| View::Peak.mark(domain.estimated, domain.resolution, bytes(size));
    let mut text = format!(
        "{} ended with an error, and malloc had refused {} by {}. Its heap reached {}",
        who(&digest.snapshot, &[usage.process]),
        count(failed, "request", "requests"),
        own_line(digest, usage.stack),
        size(peak)
    );
    let shares =
        usages_of(digest, usage.process, usage.domain).map(|it| (it.stack, View::Peak.of(it.counters).bytes));
    if let Some(holder) = holders::largest(digest, shares).filter(|it| it.bytes >= peak / NAMED_SHARE) {
        text += &format!(", with {} held by {}", size(holder.bytes), own_line(digest, holder.stack));
    }
    text += ". Check the size that was asked for, and limits such as `ulimit -v`.";
    let (processes, domain, stack) = (vec![usage.process], Some(usage.domain), Some(usage.stack));
    Some(Finding { kind: Kind::OutOfMemory, processes, domain, bytes: peak, text, stack })
}

const SIGABRT: u32 = 6;
const SIGSEGV: u32 = 11;

/// The latest error of each process, the earliest of those first: the first to fail tends to be the cause.
pub fn latest_errors(digest: &Digest) -> Vec<OutOfMemory<'_>> {
    let mut errors = Vec::from_iter(out_of_memory_errors(&digest.snapshot));
    errors.sort_by_key(|it| (it.request.process, Reverse(it.request.time_ns)));
    errors.dedup_by_key(|it| it.request.process);
    errors.sort_by_key(|it| it.request.time_ns);
    errors
}

fn gpu_full(digest: &Digest) -> Option<Finding> {
    let errors = latest_errors(digest);
    let OutOfMemory { request, holders } = *errors.first()?;
    let domain = &digest.snapshot.processes[request.process as usize].domains[request.domain as usize];
    let mut text = format!(
        "{} ran out of memory on {} after {}",
        who(&digest.snapshot, &[request.process]),
        domain.device.as_deref().unwrap_or("a GPU"),
        duration(request.time_ns)
    );
    if errors.len() > 1 {
        text += &format!(
            ", and then so did {}",
            count(errors.len() as u64 - 1, "other process", "other processes")
        );
    }
    let asker = request.stack.map_or("it".into(), |stack| own_line(digest, stack));
    text += &format!(
        ": {asker} asked for {} with {} allocated. ",
        bytes(request.size),
        bytes(request.total_allocated)
    );
    let private = request.private_pool_bytes();
    let holder = holders::largest(digest, holders.iter().filter_map(|it| Some((it.stack?, it.size))));
    let is_request_at_fault = request.size > request.total_allocated;
    let holder =
        holder.filter(|it| !is_request_at_fault && it.bytes >= request.total_allocated / NAMED_SHARE);
    let is_unseen = |it: &holders::Holder| digest.snapshot.stacks[it.stack as usize].frames.is_empty();
    let are_pools_at_fault =
        request.private_pool.is_none() && private >= request.size.max(request.total_reserved / 10);
    if are_pools_at_fault {
        text += &format!(
            "Another {} lay unused in private pools (CUDA graphs, MemPool), which the request could not use. Share one \
             pool among the graphs, or delete those that are done with. ",
            bytes(private)
        );
    }
    text += &match holder {
        Some(it) if is_unseen(&it) => format!(
            "{} was allocated before the trace began. Launch the job under memtrace to see by which line.",
            bytes(it.bytes)
        ),
        Some(it) if are_pools_at_fault => {
            format!("{} was held by {}.", bytes(it.bytes), line_and_caller(digest, it))
        }
        Some(it) => format!(
            "{} of that was held by {}. Make that line keep less, or use smaller batches.",
            bytes(it.bytes),
            line_and_caller(digest, it)
        ),
        None if are_pools_at_fault => String::new(),
        None if is_request_at_fault => "Check the size of that request, and what else uses the GPU.".into(),
        None => "No one line held much of it. Use smaller batches, or see the holders in the report.".into(),
    };
    text.truncate(text.trim_end().len());
    Some(Finding {
        kind: Kind::OutOfMemory,
        processes: errors.iter().map(|it| it.request.process).collect(),
        domain: Some(request.domain),
        bytes: request.total_allocated.saturating_add(request.size),
        text,
        stack: holder.map(|it| it.stack).or(request.stack),
    })
}

#[cfg(test)]
mod tests {
    use memtrace_proto::{Detail, Snapshot, detail};

    use super::*;
    use crate::model::made_up::{MIB, SECOND, add_stack, add_usage, job, native, python, timeline};

    fn texts(snapshot: &Snapshot) -> Vec<String> {
        find(&Digest::of(snapshot, &[])).into_iter().map(|it| it.text).collect()
    }

    fn victim(domain: &str, mebibytes: u64) -> Snapshot {
        let mut snapshot = job("python load.py", 3);
        let frames = [native("alloc", "/usr/lib/libnumpy.so"), python("load", "/job/load.py")];
        add_usage(&mut snapshot, domain, &frames, timeline([(mebibytes * MIB, mebibytes * MIB)]));
        snapshot.processes[0].peak_rss_bytes = Some(1000 * MIB);
        snapshot.processes[0].oom_killed = true;
        snapshot
    }

    #[test]
    fn a_kill_names_the_line_that_held_the_memory() {
        assert_eq!(
            texts(&victim("heap", 900)),
            [
                "pid 100 (python load.py) was killed for lack of memory at 0.98 GiB resident. 900 MiB was held by \
              load (load.py:7). Make that line keep less, or raise the limit."
            ]
        );
    }

    #[test]
    fn a_kill_blames_no_small_line_no_untouched_reserve_and_no_first_toucher() {
        assert!(texts(&victim("heap", 100))[0].contains("No one line"));
        assert!(texts(&victim("heap", 8000))[0].contains("No one line"));
        assert!(texts(&victim("resident", 900))[0].contains("need not be what held them"));
    }

    #[test]
    fn a_kill_points_at_a_larger_process_that_was_spared() {
        let mut snapshot = victim("heap", 900);
        snapshot.processes.push(Process { pid: 200, peak_rss_bytes: Some(4096 * MIB), ..Process::default() });
        assert!(texts(&snapshot)[0].ends_with("Look at pid 200 too, which reached 4.00 GiB."));
    }

    #[test]
    fn another_sigkill_is_not_one() {
        let mut snapshot = victim("heap", 900);
        snapshot.processes[0].oom_killed = false;
        snapshot.processes[0].exit_signal = Some(9);
        assert_eq!(texts(&snapshot), [""; 0]);
    }

    #[test]
    fn a_failed_malloc_counts_only_if_the_process_fails_too() {
        let mut snapshot = job("python load.py", 3);
        let usage = add_usage(&mut snapshot, "heap", &[python("load", "/job/load.py")], timeline([(0, 0)]));
        usage.counters.as_mut().unwrap().failed_count = 1;
        snapshot.processes[0].set_state(State::Exited);
        snapshot.processes[0].exit_code = Some(0);
        assert_eq!(texts(&snapshot), [""; 0]);
        snapshot.processes[0].exit_code = Some(1);
        assert!(texts(&snapshot)[0].contains("malloc had refused 1 request by load (load.py:7)"));
    }

    #[test]
    fn a_full_gpu_names_the_holder_unless_the_request_is_absurd() {
        let mut snapshot = job("python train.py", 3);
        add_usage(&mut snapshot, "torch", &[python("keep", "/job/train.py")], timeline([(MIB, MIB)]));
        snapshot.processes[0].domains[0].device = Some("cuda:0".into());
        let stack = Some(add_stack(&mut snapshot, &[python("step", "/job/train.py")]));
        let error = Detail {
            stack,
            size: 20 * MIB,
            total_allocated: 900 * MIB,
            time_ns: SECOND,
            ..Detail::default()
        };
        let holder =
            Detail { kind: detail::Kind::LiveAtError.into(), stack: Some(0), size: 400 * MIB, ..error };
        snapshot.details = vec![Detail { kind: detail::Kind::Error.into(), ..error }, holder, holder];
        assert_eq!(
            texts(&snapshot),
            [
                "pid 100 (python train.py) ran out of memory on cuda:0 after 1.0s: step (train.py:7) asked for 20.0 MiB \
              with 900 MiB allocated. 800 MiB of that was held by keep (train.py:7). Make that line keep less, or use \
              smaller batches."
            ]
        );
        snapshot.details[0].size = 1 << 40;
        assert!(!texts(&snapshot)[0].contains("keep (train.py:7)"));
    }
}

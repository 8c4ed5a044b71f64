//! Making one snapshot of several, such as those of a job's ranks or hosts.

use hashbrown::{HashMap, HashSet};
use memtrace_proto::{Info, Snapshot, Timeline, Window};

use super::{
    compact::dedup_frames,
    error::{Error, Reason},
};
use crate::model::sum::add_domains;

/// Appends `part`'s lists to `whole`'s, and drops its header. Ids are unique only within one trace, so its processes
/// get new ones, from `last_id` + 1 on.
pub fn append(whole: &mut Snapshot, mut part: Snapshot, last_id: &mut u64) {
    let mut ids = HashMap::new();
    let mut renumber = |id: u64| {
        *ids.entry(id).or_insert_with(|| {
            *last_id += 1;
            *last_id
        })
    };
    for process in &mut part.processes {
        process.id = renumber(process.id);
        if process.parent_id != 0 {
            process.parent_id = renumber(process.parent_id);
        }
    }
    let first_process = whole.processes.len() as u32;
    let first_frame = whole.frames.len() as u32;
    let first_stack = whole.stacks.len() as u32;
    part.stacks.iter_mut().flat_map(|stack| &mut stack.frames).for_each(|frame| *frame += first_frame);
    for usage in &mut part.usages {
        usage.process += first_process;
        usage.stack += first_stack;
    }
    for detail in &mut part.details {
        detail.process += first_process;
        detail.stack = detail.stack.map(|stack| stack + first_stack);
    }
    part.info = None;
    whole.append(part);
}

/// Adds `offset_ns` to every time in the snapshot's lists.
fn shift_times(snapshot: &mut Snapshot, offset_ns: u64) {
    let shift = |time: &mut u64| *time = time.saturating_add(offset_ns);
    let shift_all =
        |timeline: &mut Option<Timeline>| timeline.iter_mut().flat_map(|it| &mut it.start_ns).for_each(shift);
    for process in &mut snapshot.processes {
        shift(&mut process.started_ns);
        process.ended_ns.iter_mut().for_each(shift);
        shift_all(&mut process.rss);
        for domain in &mut process.domains {
            shift(&mut domain.peak_ns);
            domain.started_ns.iter_mut().chain(&mut domain.stopped_ns).for_each(shift);
            shift_all(&mut domain.timeline);
            for moment in &mut domain.moments {
                moment.until_ns.iter_mut().chain([&mut moment.from_ns]).for_each(shift);
            }
        }
    }
    snapshot.usages.iter_mut().for_each(|usage| shift_all(&mut usage.timeline));
    // Segments and blocks have no time.
    snapshot.details.iter_mut().filter(|it| it.time_ns != 0).for_each(|it| shift(&mut it.time_ns));
}

/// Makes one snapshot of several, such as those of a job's hosts. Each comes with the name of its file, for errors.
///
/// Times then count from the earliest start, by the hosts' wall clocks. It fails if two parts hold the same process.
pub fn merge(mut parts: Vec<(String, Snapshot)>) -> Result<Snapshot, Error> {
    if parts.len() == 1 {
        return Ok(parts.remove(0).1);
    }
    let infos: Vec<_> = parts.iter().map(|(_, part)| part.info.clone().unwrap_or_default()).collect();
    let started_unix_ns = infos.iter().map(|it| it.started_unix_ns).min().unwrap_or(0);
    let taken = |info: &Info| (info.started_unix_ns - started_unix_ns).saturating_add(info.taken_ns);
    let mut all =
        Info { started_unix_ns, taken_ns: infos.iter().map(taken).max().unwrap_or(0), ..Info::default() };
    if let Some(at) = infos.iter().position(|it| it.window.is_some()) {
        let from =
            |it: &Info| Some((it.started_unix_ns - started_unix_ns).saturating_add(it.window?.from_ns()));
        let starts: Option<Vec<_>> = infos.iter().map(from).collect();
        let from_ns = starts.ok_or_else(|| Reason::WindowAmongWholes(parts[at].0.clone()))?.into_iter().min();
        all.window = infos[at].window.map(|it| Window { from_ns, to_ns: Some(all.taken_ns), ..it });
    }

    let mut whole = Snapshot::default();
    let mut last_id = 0;
    let mut hosts = Vec::new();
    let mut file_with = HashMap::new();
    let mut pids = HashSet::new();
    let mut traces = HashSet::new();
    for (number, ((name, mut part), info)) in (1..).zip(parts.into_iter().zip(&infos)) {
        shift_times(&mut part, info.started_unix_ns - started_unix_ns);
        for process in &mut part.processes {
            if process.host.is_empty() {
                process.host.clone_from(&info.host);
            }
            // The key must recognise a process in a file that was merged before, where its host may have got a #N.
            let machine = process.host.split('#').next().unwrap_or_default().to_owned();
            let key = (machine, process.pid, process.started_ns);
            if let Some((other_number, first)) = file_with.insert(key, (number, name.clone()))
                && other_number != number
            {
                return Err(Reason::ProcessInTwoFiles { first, second: name, pid: process.pid }.into());
            }
            // Its trace ends with its own snapshot, even if other files go on.
            if taken(info) < all.taken_ns {
                process.ended_ns.get_or_insert(taken(info));
            }
        }
        // Two machines can have one name, and one machine reuses its pids. A suffix keeps HOST:PID unique.
        if part.processes.iter().any(|it| pids.contains(&(it.host.clone(), it.pid))) {
            part.processes.iter_mut().for_each(|it| it.host += &format!("#{number}"));
        }
        pids.extend(part.processes.iter().map(|it| (it.host.clone(), it.pid)));
        append(&mut whole, part, &mut last_id);

        if !hosts.contains(&&*info.host) {
            hosts.push(&*info.host);
        }
        all.version.clone_from(&info.version);
        // Each snapshot of one trace repeats that trace's count.
        if traces.insert((&info.host, info.started_unix_ns)) {
            all.lost_events = all.lost_events.saturating_add(info.lost_events);
        }
        all.folded_processes = all.folded_processes.saturating_add(info.folded_processes);
        all.folded_gaps.extend_from_slice(&info.folded_gaps);
        add_domains(&mut all.folded_domains, &info.folded_domains);
    }
    all.host = hosts.join(", ");
    whole.info = Some(all);
    dedup_frames(&mut whole, Clone::clone);
    Ok(whole)
}

#[cfg(test)]
mod tests {
    use memtrace_proto::sample::sample;

    use super::*;

    fn on(host: &str, later: u64) -> (String, Snapshot) {
        let mut snapshot = sample();
        let info = snapshot.info.as_mut().unwrap();
        info.host = host.into();
        info.started_unix_ns += later;
        snapshot.usages[0].timeline =
            Some(Timeline { interval_ns: 1, start_ns: vec![5], max_bytes: vec![9], end_bytes: vec![9] });
        (format!("{host}.memtrace"), snapshot)
    }

    #[test]
    fn windows_stay_windows_and_do_not_mix_with_whole_traces() {
        let part = |host, later| {
            let (name, mut snapshot) = on(host, later);
            snapshot.info.as_mut().unwrap().window = Some(Window { from_ns: Some(60), ..Window::default() });
            (name, snapshot)
        };
        let info = merge(vec![part("a", 5), part("b", 0)]).unwrap().info.unwrap();
        assert_eq!(info.window.unwrap().from_ns, Some(60));
        assert!(
            merge(vec![on("a", 0), part("b", 0)])
                .unwrap_err()
                .to_string()
                .starts_with("b.memtrace was saved")
        );
    }

    #[test]
    fn pids_ids_and_clocks_stay_apart() {
        let merged = merge(vec![on("a", 700), on("b", 0), on("a", 30)]).unwrap();
        merged.validate().unwrap();
        let names: Vec<_> =
            merged.processes.iter().map(|it| (&*it.host, it.pid, it.id, it.parent_id)).collect();
        assert_eq!(names[..4], [("a", 10, 1, 0), ("a", 11, 2, 1), ("b", 10, 3, 0), ("b", 11, 4, 3)]);
        assert_eq!(names[4..], [("a#3", 10, 5, 0), ("a#3", 11, 6, 5)]);
        let timed =
            merged.usages.iter().filter_map(|it| Some((it.process, it.timeline.as_ref()?.start_ns[0])));
        assert_eq!(Vec::from_iter(timed), [(0, 705), (2, 5), (4, 35)]);
        let info = merged.info.unwrap();
        let taken = sample().info.unwrap().taken_ns;
        assert_eq!((&*info.host, info.taken_ns), ("a, b", taken + 700));
        assert_eq!([0, 2].map(|at| merged.processes[at].ended_ns), [None, Some(taken)]);
    }

    #[test]
    fn one_process_is_not_counted_twice() {
        assert!(merge(vec![on("a", 0), on("a", 0)]).unwrap_err().to_string().contains("would count twice"));
    }
}

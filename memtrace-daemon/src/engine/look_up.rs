//! Reading from `/proc` what no record tells of a process.

use std::sync::{Arc, mpsc};

use memtrace_core::{
    effect::LookUp,
    event::{Details, LookedUp},
    process::Identity,
};

use crate::{
    bpf::Maps,
    linux::{
        cgroup, clock,
        pool::{self, Priority},
        process,
    },
};

/// Fills in the identity of a process that is found running.
pub fn identity(bare: Identity) -> Identity {
    let pid = bare.pid;
    Identity {
        parent_pid: process::parent(pid).unwrap_or(0),
        command: process::command(pid).unwrap_or_default().into(),
        uid: process::uid(pid),
        owner: process::owner(pid),
        cgroup: cgroup::of(pid).map(Into::into),
        ..bare
    }
}

fn details(pid: u32) -> Option<Details> {
    let command = process::command(pid)?;
    Some(Details {
        command,
        cgroup: cgroup::of(pid).map(Into::into),
        uid: process::uid(pid),
        owner: process::owner(pid),
    })
}

/// `None` if the process has exec'd or exited meanwhile, since what was read may be another program's.
fn read(maps: &Maps, LookUp { image, pid, .. }: LookUp, details: Option<Details>) -> Option<LookedUp> {
    let rss = process::rss(pid);
    maps.is_running(pid, image.0).then(|| LookedUp { image, time: clock::now(), rss, details })
}

/// Gives `done` the result. If the details stall, it gets the rest without them, and may get them later.
pub(super) fn look_up(
    maps: &Arc<Maps>,
    wanted: LookUp,
    done: impl Fn(Option<LookedUp>) + Send + Sync + 'static,
) {
    if !wanted.with_details {
        return done(read(maps, wanted, None));
    }
    let maps = maps.clone();
    let finish = move |details: Result<_, _>| done(read(&maps, wanted, details.ok().flatten()));
    pool::post(process::subject(wanted.pid), Priority::Normal, move || details(wanted.pid), finish);
}

/// Looks up many processes at once, so that those which stall do so together.
pub fn look_up_all(maps: &Arc<Maps>, wanted: Vec<LookUp>) -> Vec<LookedUp> {
    let start = |wanted| {
        let (reply, result) = mpsc::channel();
        look_up(maps, wanted, move |found| drop(reply.send(found)));
        result
    };
    let results: Vec<_> = wanted.into_iter().map(start).collect();
    results.into_iter().filter_map(|result| result.recv().ok()?).collect()
}

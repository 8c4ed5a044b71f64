//! Getting up-to-date figures out of the engine, without waiting long for anything that has stalled.

use std::{sync::Arc, time::Duration};

use memtrace_core::{
    SECOND,
    engine::Query,
    event::Event,
    process::{Capture, Totals},
};

use super::Subset;
use crate::{
    bpf::Maps,
    engine::{EngineHandle, Wait, look_up_all},
    follow::Follower,
    gpu::torch_totals,
    linux::worker::{Stopped, Worker},
    snapshot::Session,
};

/// How long a snapshot or the exit waits for the follower. Setting probes can take it seconds, and the kernel can hold it
/// up for good. A snapshot that doesn't wait has gaps for the probes that are not on yet.
pub const FOLLOWER_PATIENCE: Duration = Duration::from_secs(20);

/// How long a status or a scrape waits for the follower, and for the engine's parked records.
const SHORT_PATIENCE: u64 = SECOND;
pub const BRIEFLY: Wait = Wait::AtMost(SHORT_PATIENCE);

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("process {0} is not in the trace. `memtracectl ps` lists those that are")]
    NoSuchProcess(u32),
    #[error(transparent)]
    Stopped(#[from] Stopped),
}

/// Collects from the threads that have a part in the books.
#[derive(Clone)]
pub struct Collector {
    pub engine: EngineHandle,
    pub follower: Worker<Follower>,
    pub maps: Arc<Maps>,
    pub session: Arc<Session>,
}

impl Collector {
    /// Gives the follower a moment to finish what it has been asked so far.
    pub fn let_follower_catch_up(&self) {
        self.follower.call_within(Duration::from_nanos(SHORT_PATIENCE), |_| ());
    }

    /// Brings the engine's titles, cgroups and resident sets up to date.
    fn look_up(&self, query: Query) -> Result<(), Stopped> {
        let wanted = self.engine.call(Wait::Nothing, move |engine| engine.look_ups(&query))?;
        look_up_all(&self.maps, wanted)
            .into_iter()
            .for_each(|found| self.engine.tell(Event::LookedUp(found)));
        Ok(())
    }

    /// Gives the engine PyTorch's totals in the processes that may have had no cause to report them.
    pub fn look_up_torch(&self, query: Query) -> Result<(), Stopped> {
        for wanted in self.engine.call(Wait::Nothing, move |engine| engine.torch_look_ups(&query))? {
            let image = wanted.image;
            let totals = torch_totals(wanted);
            if !totals.is_empty() {
                // After the records from before the reading, which its figures include.
                self.engine.call(BRIEFLY, move |engine| engine.take_torch_totals(image, &totals))?;
            }
        }
        Ok(())
    }

    /// A copy of the books that `query` asks for, with all that has happened so far.
    pub fn capture(&self, query: Query, subset: Subset) -> Result<Capture, SnapshotError> {
        let pids = query.pids.clone();
        // What the processes have mapped so far gets its probes first, or would show as not yet probed.
        self.engine.call(Wait::AllTrees, |_| ())?;
        let follower_answers = self.follower.call_within(FOLLOWER_PATIENCE, |_| ()).is_some();
        self.look_up(query.clone())?;
        self.look_up_torch(query.clone())?;
        let mut capture = self.engine.call(Wait::AllTrees, move |engine| engine.capture(&query))?;
        subset.narrow(&mut capture);
        if let Some(&pid) =
            pids.iter().find(|&&pid| capture.images.iter().all(|image| image.identity.pid != pid))
        {
            return Err(SnapshotError::NoSuchProcess(pid));
        }
        // The gaps depend on what the files that have just been mapped turn out to hold, which the engine fills in.
        if follower_answers {
            self.follower.call_within(FOLLOWER_PATIENCE, |_| ());
        }
        self.engine.call(Wait::Nothing, |_| ())?;
        Ok(capture)
    }

    pub fn totals(&self) -> Result<Vec<Totals>, Stopped> {
        self.look_up(Query::default())?;
        self.let_follower_catch_up();
        self.look_up_torch(Query::default())?;
        self.engine.call(BRIEFLY, |engine| engine.totals())
    }
}

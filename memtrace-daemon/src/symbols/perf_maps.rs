//! The perf maps of all processes that have generated code. Each is only touched on the pool.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::Duration,
};

use hashbrown::HashMap;
use memtrace_core::{
    ImageId,
    process::{Gap, JitCode, Summary},
};

use super::perf_map::{JitNames, PerfMap};
use crate::linux::{
    clock,
    pool::{self, Group, Item, Priority, Subject},
    process,
};

type Table = HashMap<ImageId, (Weak<JitCode>, Arc<PerfMap>)>;

#[derive(Clone, Default)]
pub struct PerfMaps(Arc<Mutex<Table>>);

fn subject(code: &JitCode) -> Subject {
    Subject { group: Group::Processes(code.uid.unwrap_or(0)), item: Item::PerfMap(code.image) }
}

impl PerfMaps {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn get(&self, code: &JitCode) -> Option<Arc<PerfMap>> {
        self.table().get(&code.image).map(|(_, map)| map.clone())
    }

    /// Opens the process's `/tmp`, which can't be reached once the process has gone. This doesn't wait.
    pub fn find(&self, code: &Arc<JitCode>) {
        let traced_for = Duration::from_nanos(clock::now().saturating_sub(code.started));
        let map = Arc::new(PerfMap::new(code.pid, process::own_pid(code.pid), code.uid, traced_for));
        let mut table = self.table();
        table.retain(|_, (code, _)| code.strong_count() > 0);
        table.insert(code.image, (Arc::downgrade(code), map.clone()));
        pool::post(subject(code), Priority::Urgent, move || map.locate(), drop);
    }

    /// Keeps the names that an image which has ended needs, and closes its map. This doesn't wait either.
    pub fn close(&self, image: Arc<Summary>) {
        if let Some((code, map)) = image.jit.as_ref().and_then(|code| Some((code, self.get(code)?))) {
            pool::post(subject(code), Priority::Normal, move || map.close(|| image.anonymous_frames()), drop);
        }
    }

    /// What an image's perf map calls these addresses. The error is the image's gap.
    pub fn name_all(&self, code: &JitCode, addresses: BTreeSet<u64>) -> Result<JitNames, Gap> {
        let Some(map) = self.get(code) else { return Ok(JitNames::new()) };
        let name = map.name.clone();
        let named = pool::call(subject(code), move || map.name_all(addresses));
        named.unwrap_or(Err("its file system does not answer")).map_err(|why| Gap::PerfMapRefused(name, why))
    }
}

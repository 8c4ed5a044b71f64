//! Fetching debug files by build id from debuginfod's servers, in the background.

mod cache;
mod client;
mod settings;

use std::{
    collections::VecDeque,
    env,
    path::PathBuf,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use hashbrown::HashMap;

pub use self::settings::SettingsError;
use self::{client::Client, settings::Settings};
use crate::build_id::BuildId;

const MAX_THREADS: usize = 4;

/// How many requests are kept, waiting or done. Traced processes can have any number of build ids.
const MAX_REQUESTS: usize = 4096;

/// How long the outcome of a request stands. After that a failure is tried again, and the cache is looked at again.
const REMEMBERED: Duration = Duration::from_secs(600);

/// How far a request has come.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fetch {
    /// It waits for its turn, or for a server.
    Pending,
    /// The file is in the cache.
    Done,
    /// It is not, for this reason.
    Failed(String),
}

struct Request {
    fetch: Fetch,
    /// When it was made or, once it is over, when it ended.
    since: Instant,
}

#[derive(Default)]
struct State {
    requests: HashMap<BuildId, Request>,
    waiting: VecDeque<BuildId>,
    threads: usize,
}

struct Shared {
    client: Client,
    state: Mutex<State>,
    changed: Condvar,
}

/// A handle to the requests and the cache. It has threads only while there is something to fetch.
#[derive(Clone)]
pub struct Debuginfod(Arc<Shared>);

impl Debuginfod {
    /// As `DEBUGINFOD_URLS` and its relatives say. `cache` is used unless they name another folder.
    pub fn from_environment(cache: Option<PathBuf>) -> Result<Self, SettingsError> {
        let client = Client::new(Settings::read(|name| env::var_os(name), cache)?);
        Ok(Self(Arc::new(Shared { client, state: Mutex::default(), changed: Condvar::new() })))
    }

    /// Where the file is, if it has been fetched. That counts as a use of it.
    pub(crate) fn path_of(&self, id: &BuildId) -> PathBuf {
        self.0.client.cache.open(id);
        self.0.client.cache.path_of(id)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has a file fetched, unless that has been asked lately, and says how far that has come. This doesn't wait.
    pub fn request(&self, id: &BuildId) -> Fetch {
        let mut state = self.state();
        let stands = |it: &Request| it.fetch == Fetch::Pending || it.since.elapsed() < REMEMBERED;
        if let Some(request) = state.requests.get(id).filter(|it| stands(it)) {
            return request.fetch.clone();
        }
        state.requests.retain(|_, request| stands(request));
        if state.requests.len() >= MAX_REQUESTS {
            return Fetch::Failed("too many files have been asked for lately".into());
        }
        if state.threads < MAX_THREADS {
            let this = self.clone();
            match thread::Builder::new().name("debuginfod".into()).spawn(move || this.work()) {
                Ok(_) => state.threads += 1,
                Err(error) if state.threads == 0 => {
                    return Fetch::Failed(format!("no thread can be started: {error}"));
                }
                Err(_) => {}
            }
        }
        state.requests.insert(id.clone(), Request { fetch: Fetch::Pending, since: Instant::now() });
        state.waiting.push_back(id.clone());
        Fetch::Pending
    }

    /// Waits until a request is over. With `patience`, only until that long after it was made, so that a slow server
    /// costs that time once.
    pub fn wait(&self, id: &BuildId, patience: Option<Duration>) {
        let is_pending =
            |state: &mut State| state.requests.get(id).is_some_and(|it| it.fetch == Fetch::Pending);
        let state = self.state();
        match patience.zip(state.requests.get(id)).map(|(all, it)| all.saturating_sub(it.since.elapsed())) {
            Some(left) => drop(self.0.changed.wait_timeout_while(state, left, is_pending)),
            None => drop(self.0.changed.wait_while(state, is_pending)),
        }
    }

    fn work(&self) {
        let mut state = self.state();
        while let Some(id) = state.waiting.pop_front() {
            drop(state);
            let fetch = self.0.client.fetch(&id).map_or_else(Fetch::Failed, |()| Fetch::Done);
            state = self.state();
            state.requests.insert(id, Request { fetch, since: Instant::now() });
            self.0.changed.notify_all();
        }
        state.threads -= 1;
    }
}

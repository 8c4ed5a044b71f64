//! Fetching one debug file, within the limits on time and size.

use std::{
    fs::File,
    io::{self, Read},
    sync::{Arc, Mutex, OnceLock, PoisonError},
    time::{Duration, Instant},
};

use hashbrown::HashMap;
use ureq::{
    Agent,
    tls::{Certificate, RootCerts, TlsConfig},
};

use super::{
    cache::Cache,
    settings::{DEFAULT_MAX_SIZE, Settings},
};
use crate::{build_id::BuildId, elf::Elf, store::Store};

/// How many files of the largest size the cache has room for.
const CACHED_FILES: u64 = 4;

/// How long a server that could not be reached is left alone, so that each file doesn't wait for it again.
const REST: Duration = Duration::from_secs(60);

/// Why a server has given no file.
enum Failure {
    NotThere,
    Unreachable(String),
    Other(String),
}

pub struct Client {
    settings: Settings,
    pub cache: Cache,
    agent: OnceLock<Agent>,
    /// By server: when it could last not be reached, and why.
    resting: Mutex<HashMap<String, (Instant, String)>>,
}

/// What `read` finds in the file, if that is an ELF file.
fn inspect<T>(file: &File, read: impl FnOnce(&Elf) -> Option<T>) -> Option<T> {
    read(&Elf::parse(Store::new(0).map(file)?)?)
}

fn is_file_of(id: &BuildId, file: &File) -> bool {
    inspect(file, |elf| elf.supplement_id()).as_ref() == Some(id)
}

impl Client {
    pub fn new(settings: Settings) -> Self {
        let max_size = settings.max_size.unwrap_or(0).max(DEFAULT_MAX_SIZE).saturating_mul(CACHED_FILES);
        let cache = Cache { folder: settings.cache.clone(), max_size };
        Self { settings, cache, agent: OnceLock::new(), resting: Mutex::default() }
    }

    /// Puts a debug file into the cache, with the dwz file that it needs. The error says why not, for the user.
    pub fn fetch(&self, id: &BuildId) -> Result<(), String> {
        let file = self.fetch_one(id)?;
        if let Some(supplement) = inspect(&file, |elf| elf.supplement_link()?.1) {
            // The file is of use without it, and its reader will say what is missing.
            let _ = self.fetch_one(&supplement);
        }
        Ok(())
    }

    fn fetch_one(&self, id: &BuildId) -> Result<File, String> {
        if let Some(file) = self.cache.open(id).filter(|file| is_file_of(id, file)) {
            return Ok(file);
        }
        let resting = || self.resting.lock().unwrap_or_else(PoisonError::into_inner);
        let mut reason = None;
        for server in &self.settings.servers {
            let earlier = resting().get(server).filter(|(time, _)| time.elapsed() < REST).cloned();
            let why = match earlier
                .map_or_else(|| self.download(server, id), |(_, why)| Err(Failure::Other(why)))
            {
                Ok(file) => return Ok(file),
                Err(Failure::NotThere) => continue,
                Err(Failure::Unreachable(why)) => {
                    resting().insert(server.clone(), (Instant::now(), why.clone()));
                    why
                }
                Err(Failure::Other(why)) => why,
            };
            reason.get_or_insert(why);
        }
        Err(reason.unwrap_or_else(|| "no server has it".into()))
    }

    /// No reason names the server, since its address can hold a password, and reasons end up in snapshots.
    fn download(&self, server: &str, id: &BuildId) -> Result<File, Failure> {
        let response = self.agent().get(format!("{server}/buildid/{id}/debuginfo")).call();
        let body = response.map_err(Self::failure)?.into_body();
        let max_size = self.settings.max_size.unwrap_or(u64::MAX - 1);
        let too_large =
            || Failure::Other(format!("it has more than the {max_size} bytes of DEBUGINFOD_MAXSIZE"));
        if body.content_length().is_some_and(|len| len > max_size) {
            return Err(too_large());
        }
        let of_cache =
            |error| Failure::Other(format!("{} can't be written: {error}", self.cache.folder.display()));
        let mut file = self.cache.begin().map_err(of_cache)?;
        let len = io::copy(&mut body.into_reader().take(max_size.saturating_add(1)), file.as_file_mut());
        let len = len.map_err(|error| match ureq::Error::from(error) {
            ureq::Error::Timeout(_) => Failure::Other(
                "the download has run out of time (DEBUGINFOD_TIMEOUT or DEBUGINFOD_MAXTIME)".into(),
            ),
            error => Failure::Other(format!("the download has failed ({error})")),
        })?;
        if len > max_size {
            Err(too_large())
        } else if is_file_of(id, file.as_file()) {
            self.cache.keep(id, file).map_err(of_cache)
        } else {
            Err(Failure::Other("a server has sent something else than that file".into()))
        }
    }

    fn failure(error: ureq::Error) -> Failure {
        match error {
            ureq::Error::StatusCode(404) => Failure::NotThere,
            ureq::Error::StatusCode(status) => {
                Failure::Other(format!("a server has answered with HTTP {status}"))
            }
            ureq::Error::Timeout(_) => {
                Failure::Unreachable("a server has not answered in time (DEBUGINFOD_TIMEOUT)".into())
            }
            error => Failure::Unreachable(format!("a server can't be reached ({error})")),
        }
    }

    fn agent(&self) -> &Agent {
        self.agent.get_or_init(|| {
            let roots = rustls_native_certs::load_native_certs().certs;
            let roots = Vec::from_iter(roots.iter().map(|it| Certificate::from_der(it).to_owned()));
            #[expect(deprecated, reason = "the post-quantum alternative to ring takes minutes more to build")]
            let tls = TlsConfig::builder()
                .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
                .root_certs(RootCerts::new_with_certs(&roots));
            let Settings { timeout, max_time, .. } = self.settings;
            let config = Agent::config_builder()
                .tls_config(tls.build())
                .user_agent(concat!("memtrace/", env!("CARGO_PKG_VERSION")))
                .timeout_resolve(timeout)
                .timeout_connect(timeout)
                .timeout_per_read(timeout)
                .timeout_global(max_time);
            config.build().new_agent()
        })
    }
}

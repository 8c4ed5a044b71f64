//! The variables that set up debuginfod's clients, as elfutils defines them.

use std::{ffi::OsString, path::PathBuf, time::Duration};

const DEFAULT_TIMEOUT: u64 = 30;
const DEFAULT_MAX_TIME: u64 = 300;
pub const DEFAULT_MAX_SIZE: u64 = 1 << 30;

/// A mistake in the environment.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingsError {
    /// There is no server to ask.
    #[error(
        "--debuginfod needs DEBUGINFOD_URLS, with the addresses of the servers. sudo drops it, unless it is given \
         --preserve-env=DEBUGINFOD_URLS"
    )]
    NoServers,
    /// This word of the list is no server's address.
    #[error("DEBUGINFOD_URLS has {0:?}, which is not an address that starts with http:// or https://")]
    NotAnAddress(String),
    /// This variable, which counts this unit, has something else than a number.
    #[error("{0} must be a whole number of {1}, or 0 for no limit")]
    NotANumber(&'static str, &'static str),
    /// There is no folder for the cache.
    #[error("--debuginfod needs a folder for its cache. Set DEBUGINFOD_CACHE_PATH")]
    NoCache,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Settings {
    /// With no slash at the end.
    pub servers: Vec<String>,
    pub cache: PathBuf,
    /// How long a server may stay silent.
    pub timeout: Option<Duration>,
    /// How long one download may take.
    pub max_time: Option<Duration>,
    pub max_size: Option<u64>,
}

impl Settings {
    pub fn read(
        variable: impl Fn(&str) -> Option<OsString>,
        cache: Option<PathBuf>,
    ) -> Result<Self, SettingsError> {
        let variable = |name| variable(name).filter(|value| !value.is_empty());
        let limit = |name, unit, default| {
            let number = variable(name).map_or(Some(default), |value| value.to_str()?.trim().parse().ok());
            number.map(|it: u64| (it > 0).then_some(it)).ok_or(SettingsError::NotANumber(name, unit))
        };
        let seconds = |name, default| {
            Ok(limit(name, "seconds", default)?.map(|it| Duration::from_secs(it.min(u32::MAX.into()))))
        };
        let server = |word: &str| {
            let address = word.parse::<ureq::http::Uri>().ok().filter(|it| it.host().is_some());
            match address.as_ref().and_then(|it| it.scheme_str()) {
                Some("http" | "https") => Ok(word.trim_end_matches('/').to_owned()),
                _ => Err(SettingsError::NotAnAddress(word.into())),
            }
        };
        let list = variable("DEBUGINFOD_URLS").unwrap_or_default().to_string_lossy().into_owned();
        // Fedora's list has words that choose how elfutils checks signatures.
        let words = list.split_whitespace().filter(|word| !word.starts_with("ima:"));
        let servers = words.map(server).collect::<Result<Vec<_>, _>>()?;
        if servers.is_empty() {
            return Err(SettingsError::NoServers);
        }
        Ok(Self {
            servers,
            cache: variable("DEBUGINFOD_CACHE_PATH")
                .map(Into::into)
                .or(cache)
                .ok_or(SettingsError::NoCache)?,
            timeout: seconds("DEBUGINFOD_TIMEOUT", DEFAULT_TIMEOUT)?,
            max_time: seconds("DEBUGINFOD_MAXTIME", DEFAULT_MAX_TIME)?,
            max_size: limit("DEBUGINFOD_MAXSIZE", "bytes", DEFAULT_MAX_SIZE)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(urls: &str, max_size: &str) -> Result<Settings, SettingsError> {
        let variable = |name: &str| match name {
            "DEBUGINFOD_URLS" => Some(urls.into()),
            "DEBUGINFOD_MAXSIZE" => Some(max_size.into()),
            _ => None,
        };
        Settings::read(variable, Some("cache".into()))
    }

    #[test]
    fn takes_the_lists_that_distributions_set_and_names_a_mistake() {
        let settings = read(" ima:enforcing https://one.test/  http://two.test:8002 ", "0").unwrap();
        assert_eq!(settings.servers, ["https://one.test", "http://two.test:8002"]);
        assert_eq!((settings.max_size, settings.max_time), (None, Some(Duration::from_secs(300))));
        assert_eq!(read(" ", ""), Err(SettingsError::NoServers));
        assert_eq!(read("one.test", ""), Err(SettingsError::NotAnAddress("one.test".into())));
        assert_eq!(
            read("http://one.test", "1G"),
            Err(SettingsError::NotANumber("DEBUGINFOD_MAXSIZE", "bytes"))
        );
    }
}

//! memtraced's command line.

use std::{
    ffi::OsString,
    net::{SocketAddr, ToSocketAddrs},
    path::PathBuf,
    time::Duration,
};

use clap::Parser;
use memtrace_core::HeapMode;
use memtrace_ctl::shared::{command::parse_linger, fast::FastArgs};
use memtrace_proto::DEFAULT_SOCKET;
use nix::unistd::{Gid, Group, Uid, User};

use crate::{
    follow::{Selector, cgroup_path},
    service::{self, SocketAccess, Tls},
};

/// Traces which code, in which process, holds memory.
///
/// With a COMMAND, runs it, traces its whole tree and exits with its status. Otherwise serves memtracectl until it
/// is signalled.
#[derive(Parser)]
#[command(name = "memtraced", version)]
pub struct Args {
    /// Read options from this TOML file, whose keys are their names. The command line wins
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// Print the options that --config adds, and exit; 0 if they are all valid
    #[arg(long, requires = "config")]
    pub check_config: bool,

    /// Follow a running process, its descendants and all that they start (repeatable)
    #[arg(long, value_name = "PID", value_parser = clap::value_parser!(u32).range(1..))]
    pub follow_pid: Vec<u32>,

    /// Follow the processes of a cgroup, such as a container's or a systemd unit's, now and later (repeatable)
    #[arg(long, value_name = "PATH", value_parser = cgroup_path, group = "choice")]
    pub follow_cgroup: Vec<String>,

    /// Follow every process on the machine
    #[arg(long, group = "choice")]
    pub all: bool,

    /// With --all or --follow-cgroup: only programs of this name, and all that they start. * stands for anything (repeatable)
    #[arg(long, value_name = "NAME", requires = "choice")]
    pub only_name: Vec<String>,

    /// With --all or --follow-cgroup: only this user's processes, and all that they start (repeatable)
    #[arg(long, value_name = "USER", value_parser = uid, requires = "choice")]
    pub only_user: Vec<u32>,

    /// Write a snapshot file on exit
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,

    /// The socket that memtracectl and other gRPC clients use
    #[arg(long, value_name = "PATH", env = "MEMTRACE_SOCKET", default_value = DEFAULT_SOCKET)]
    pub socket: PathBuf,

    /// Let this group see and trace any process, as root can. Other users only get their own
    #[arg(long, value_name = "GROUP", value_parser = group)]
    pub socket_group: Option<Gid>,

    /// Let nobody but root and --socket-group connect to the socket
    #[arg(long)]
    pub private_socket: bool,

    /// How the heap is traced [default: exact; with --all, off]
    #[arg(long, value_name = "MODE")]
    pub heap: Option<HeapMode>,

    #[command(flatten)]
    pub fast: FastArgs,

    /// For benchmarks: give malloc probes whose programs do nothing, to measure what the kernel's traps cost
    #[arg(long, hide = true)]
    pub empty_probes: bool,

    /// The mean bytes between sampled allocations
    #[arg(long, value_name = "SIZE", default_value = "512KiB", value_parser = sample_interval)]
    pub sample_interval: u64,

    /// Step a tree's heap down to sampled, and then off, if tracing slows it by more than this
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    pub max_overhead: Option<f64>,

    /// The most memory that the daemon may take besides its rings. Near it, detail is given up
    #[arg(long, value_name = "SIZE", default_value = "2GiB", value_parser = max_memory)]
    pub max_memory: u64,

    /// Treat a resident set of this size like running out of memory: announce it, and save a snapshot
    #[arg(long, value_name = "SIZE", value_parser = threshold)]
    pub snapshot_at_rss: Option<u64>,

    /// Never change a return address on the target's stack. Slower; for programs that switch or unwind stacks
    /// from signal handlers
    #[arg(long)]
    pub safe_returns: bool,

    /// Run COMMAND as this user [default: the user who called sudo]
    #[arg(long, value_name = "USER", value_parser = user, requires = "command")]
    pub user: Option<User>,

    /// How long to go on tracing what COMMAND leaves running: a duration, or "forever"
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse_linger)]
    pub linger: Duration,

    /// How many exited processes to keep, the largest first
    #[arg(long, value_name = "N", default_value_t = 4096)]
    pub keep_exited: usize,

    /// The size of each CPU's ring, rounded up to a power of two [default: 4 to 16 MiB]
    #[arg(long, value_name = "SIZE", value_parser = ring_size)]
    pub ring_size: Option<u32>,

    /// Look for separate debug files here too, before /usr/lib/debug (repeatable)
    #[arg(long, value_name = "DIR", value_parser = folder)]
    pub debug_dir: Vec<PathBuf>,

    /// Fetch the debug files that are missing from the servers in DEBUGINFOD_URLS
    #[arg(long)]
    pub debuginfod: bool,

    /// Log more detail
    #[arg(long, short)]
    pub verbose: bool,

    /// Save a snapshot here whenever a process runs out of memory or passes --snapshot-at-rss
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,

    /// Also keep a history there: the events, and a snapshot this often and at the exit, thinned out with age
    #[arg(long, value_name = "DURATION", value_parser = interval)]
    pub snapshot_every: Option<Duration>,

    /// How many snapshots to keep there, incidents first [default: 32 incidents, and 500 of the history]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub keep_snapshots: Option<u32>,

    /// How much they may take together. The newest incident is always kept
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = size)]
    pub max_state_size: u64,

    #[command(flatten)]
    pub network: Network,

    /// The command to run, and its arguments
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Network")]
pub struct Network {
    /// Serve Prometheus metrics over plain HTTP, at /metrics
    #[arg(long, value_name = "ADDR", value_parser = address)]
    pub metrics: Option<SocketAddr>,

    /// How many processes get metrics of their own, the largest first
    #[arg(long, value_name = "N", default_value_t = 100)]
    pub metrics_processes: usize,

    /// Serve gRPC, pprof and metrics over TCP. Needs TLS, and --tls-client-ca or --token-file
    #[arg(long, value_name = "ADDR", value_parser = address)]
    pub listen: Option<SocketAddr>,

    /// The daemon's certificate and its chain, in PEM
    #[arg(long, value_name = "FILE", requires_all = ["tls_key", "listen"])]
    pub tls_cert: Option<PathBuf>,

    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,

    /// Admit clients with a certificate from one of these authorities. They can trace any process
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_client_ca: Option<PathBuf>,

    /// Admit clients that send this file's contents as a bearer token. They can trace any process
    #[arg(long, value_name = "FILE", requires = "listen")]
    pub token_file: Option<PathBuf>,

    /// Allow --listen without TLS or without credentials. With no credentials, --metrics serves pprof too
    #[arg(long)]
    pub insecure: bool,
}

impl Args {
    pub fn heap_mode(&self) -> HeapMode {
        self.heap.unwrap_or(if self.all { HeapMode::Off } else { HeapMode::Exact })
    }

    pub fn service_settings(&self) -> service::Settings {
        let network = &self.network;
        let tls = network.tls_cert.clone().zip(network.tls_key.clone()).map(|(certificate_chain, key)| Tls {
            certificate_chain,
            key,
            client_authorities: network.tls_client_ca.clone(),
        });
        service::Settings {
            socket_group: self.socket_group,
            socket_access: if self.private_socket {
                SocketAccess::RootAndGroup
            } else {
                SocketAccess::Everybody
            },
            listen: network.listen,
            tls,
            token_file: network.token_file.clone(),
            insecure: network.insecure,
            metrics: network.metrics,
            metrics_processes: network.metrics_processes,
            max_memory: self.max_memory,
        }
    }

    /// Which processes to follow as they appear, if --all or --follow-cgroup is given.
    pub fn selector(&self) -> Option<Selector> {
        let cgroups = self.follow_cgroup.clone();
        let names = self.only_name.clone();
        let users = self.only_user.clone();
        (self.all || !cgroups.is_empty()).then_some(Selector { cgroups, names, users })
    }
}

/// `9763` is on loopback, `:9763` on every interface, and anything else names its host.
fn address(text: &str) -> Result<SocketAddr, String> {
    let host = if text.starts_with(':') {
        "0.0.0.0"
    } else if text.contains(':') {
        ""
    } else {
        "127.0.0.1:"
    };
    let found = format!("{host}{text}").to_socket_addrs().ok().and_then(|mut found| found.next());
    found.ok_or("give an address and a port, such as 127.0.0.1:9763, [::1]:9763 or :9763".into())
}

fn size(text: &str) -> Result<u64, String> {
    parse_size::parse_size(text).map_err(|_| "give a size such as 512k, 16MiB or 0.5 GB".into())
}

fn sample_interval(text: &str) -> Result<u64, String> {
    Some(size(text)?)
        .filter(|size| (1..=1 << 30).contains(size))
        .ok_or("it must be from 1 byte to 1 GiB".into())
}

fn max_memory(text: &str) -> Result<u64, String> {
    Some(size(text)?).filter(|&size| size >= 64_000_000).ok_or("it must be at least 64 MB".into())
}

fn threshold(text: &str) -> Result<u64, String> {
    Some(size(text)?)
        .filter(|&size| size >= 1_000_000)
        .ok_or("it must be at least 1 MB. Is its unit missing?".into())
}

fn interval(text: &str) -> Result<Duration, String> {
    let range = Duration::from_millis(100)..=Duration::from_secs(7 * 24 * 3600);
    let interval = humantime::parse_duration(text.trim()).ok().filter(|it| range.contains(it));
    interval.ok_or_else(|| "give a duration from 100ms to 7d, such as 10m".into())
}

fn percent(text: &str) -> Result<f64, String> {
    let number = text.trim_end_matches('%').trim().parse().ok();
    number
        .filter(|&it: &f64| it > 0.0 && it.is_finite())
        .ok_or("give a percentage above 0, such as 5 or 2.5%".into())
}

/// Accepts any number, since a container's users need not exist on the host.
fn uid(name: &str) -> Result<u32, String> {
    name.parse().or_else(|_| user(name).map(|user| user.uid.as_raw()))
}

fn group(name: &str) -> Result<Gid, String> {
    let named = Group::from_name(name).ok().flatten().map(|group| group.gid);
    named
        .or(name.parse().ok().map(Gid::from_raw))
        .ok_or("there is no such group; make it with groupadd".into())
}

fn user(name: &str) -> Result<User, String> {
    let by_number = || User::from_uid(Uid::from_raw(name.parse().ok()?)).ok().flatten();
    User::from_name(name).ok().flatten().or_else(by_number).ok_or("there is no such user".into())
}

fn folder(path: &str) -> Result<PathBuf, String> {
    Some(PathBuf::from(path)).filter(|path| path.is_dir()).ok_or("there is no such folder".into())
}

fn ring_size(text: &str) -> Result<u32, String> {
    match size(text)?.checked_next_power_of_two() {
        // The largest record, and the largest copy of a stack, must fit.
        Some(size @ 0x4_0000..=0x4000_0000) => Ok(size as u32),
        _ => Err("it must be from 256 KiB to 1 GiB".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_sizes_and_durations_as_people_type_them() {
        assert_eq!(["512k", "512KiB", "0.5 GB"].map(ring_size), [Ok(1 << 19), Ok(1 << 19), Ok(1 << 29)]);
        let addresses = ["80", ":80", "[::1]:80"].map(|it| address(it).unwrap().to_string());
        assert_eq!(addresses, ["127.0.0.1:80", "0.0.0.0:80", "[::1]:80"]);
        assert!(["1k", "2GB", "much", "-1"].map(ring_size).iter().all(Result::is_err));
        assert_eq!(
            ["0", "30s", "1.5m"].map(parse_linger),
            [0, 30, 90].map(|seconds| Ok(Duration::from_secs(seconds)))
        );
    }
}

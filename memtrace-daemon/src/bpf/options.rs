//! The choices with which the eBPF programs are loaded.

/// The size of each CPU's ring unless the user says otherwise: 64 MiB shared out, within limits.
pub fn default_ring_size() -> u32 {
    let cpus = aya::util::online_cpus().map_or(1, |cpus| cpus.len() as u32);
    ((64 << 20) / cpus.next_power_of_two()).clamp(4 << 20, 16 << 20)
}

pub struct Options {
    pub ring_size: u32,
    pub sample_interval: u64,
    /// Uprobes get a program that does nothing, for benchmarks.
    pub empty_probes: bool,
    /// Each task that begins or ends is announced on a ring of its own.
    pub tasks: bool,
    /// Each process that is not followed is announced when it changes its program or its cgroup.
    pub candidates: bool,
    /// The kernel may preempt its own code.
    pub preemption: bool,
    /// The kernel counts the runs that it skips of programs on perf events.
    pub counts_skips: bool,
    /// Each tracepoint that can be preempted gets two programs, since the kernel may skip one.
    pub spares: bool,
}

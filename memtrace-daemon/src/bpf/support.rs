//! What this kernel and these privileges allow. `memtracectl doctor` prints it, and the daemon checks it first.

use std::{fs, os::unix::fs::MetadataExt, path::Path, sync::LazyLock};

use aya::{
    programs::ProgramType,
    sys::{BpfHelper, is_helper_supported},
};
use memtrace_proto::{Check, Diagnosis, check::Result as Outcome};
use rustix::thread::{CapabilitySet, capabilities};

use super::{Options, btf, faults, load::prepare, perf::has_unswappable_scopes, seccomp, tracepoints};

/// The inode of the first pid namespace is a constant in the kernel.
const HOST_PID_NAMESPACE: u64 = 0xefff_fffc;

type Version = (u32, u32, u32);

/// The newest of the helpers that the programs call.
const HELPERS: [(BpfHelper, &str); 4] = [
    (BpfHelper::BPF_FUNC_get_attach_cookie, "bpf_get_attach_cookie"),
    (BpfHelper::BPF_FUNC_task_pt_regs, "bpf_task_pt_regs"),
    (BpfHelper::BPF_FUNC_find_vma, "bpf_find_vma"),
    (BpfHelper::BPF_FUNC_loop, "bpf_loop"),
];

/// Without the allocator of this name, a probe that adds to a map can deadlock the kernel.
const MAP_ALLOCATOR: &str = "bpf_mem_alloc";

fn check(name: &str, (result, detail): (Outcome, String)) -> Check {
    Check { name: name.into(), result: result.into(), detail }
}

fn require(met: bool, found: &str, missing: &str) -> (Outcome, String) {
    if met { (Outcome::Ok, found.into()) } else { (Outcome::Failed, missing.into()) }
}

fn parse_version(release: &str) -> Version {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    let mut next = || numbers.next().unwrap_or(0);
    (next(), next(), next())
}

fn release() -> String {
    nix::sys::utsname::uname().map(|name| name.release().to_string_lossy().into_owned()).unwrap_or_default()
}

/// CVE-2025-21834.
fn has_seccomp_fault(version: Version) -> bool {
    ((6, 11, 0)..(6, 12, 14)).contains(&version) || ((6, 13, 0)..(6, 13, 3)).contains(&version)
}

/// Whether a return probe kills a process that has a seccomp filter such as Docker's.
pub fn return_probes_can_kill() -> bool {
    static CAN_KILL: LazyLock<bool> =
        LazyLock::new(|| seccomp::has_fault(has_seccomp_fault(parse_version(&release()))));
    *CAN_KILL
}

/// `build` is what `uname -v` prints, and `config` the kernel's configuration, which may be empty.
fn is_preemptive(build: &str, options: &[String], config: &str) -> bool {
    if !build.contains("PREEMPT_DYNAMIC") {
        return build.contains("PREEMPT");
    }
    match options.iter().rev().find_map(|option| option.trim_end().strip_prefix("preempt=")) {
        Some(mode) => !matches!(mode, "none" | "voluntary"),
        None => {
            !config.lines().any(|line| matches!(line, "CONFIG_PREEMPT_NONE=y" | "CONFIG_PREEMPT_VOLUNTARY=y"))
        }
    }
}

/// Whether the kernel may preempt its own code. Many builds of Linux 7 ignore a request for no preemption, and only
/// debugfs would tell. The runs that they skip are still counted, except those for pages.
pub fn preempts_itself() -> bool {
    let Ok(name) = nix::sys::utsname::uname() else { return true };
    let config = fs::read_to_string(format!("/boot/config-{}", release())).unwrap_or_default();
    is_preemptive(&name.version().to_string_lossy(), &procfs::cmdline().unwrap_or_default(), &config)
}

/// Whether a tracepoint's program can be preempted.
pub fn preempts_tracepoints() -> bool {
    parse_version(&release()) >= (7, 0, 0) && preempts_itself()
}

/// See [`Options::counts_skips`].
pub fn counts_skips() -> bool {
    parse_version(&release()) >= (6, 7, 0)
}

fn has_type(types: &[u8], name: &str) -> bool {
    memchr::memmem::rfind(types, format!("\0{name}\0").as_bytes()).is_some()
}

/// What the programs need and this kernel lacks. Only root can try the helpers.
fn missing_features() -> Vec<&'static str> {
    let is_missing = |helper| matches!(is_helper_supported(ProgramType::KProbe, helper), Ok(false));
    let helpers = HELPERS.into_iter().filter(|it| is_missing(it.0)).map(|it| it.1);
    let has_allocator = fs::read(btf::PATH).map_or(true, |types| has_type(&types, MAP_ALLOCATOR));
    helpers.chain((!has_allocator).then_some(MAP_ALLOCATOR)).collect()
}

fn judge_kernel(release: &str, missing: &[&str], return_probes_can_kill: bool) -> (Outcome, String) {
    if !missing.is_empty() {
        let missing = missing.join(", ");
        let detail = format!(
            "Linux {release} is too old: it lacks {missing}. Upgrade to 6.1 or later, or to a kernel with those backported"
        );
        (Outcome::Failed, detail)
    } else if return_probes_can_kill {
        let detail = format!(
            "on Linux {release} a return probe kills a process that has a seccomp filter, so --safe-returns is \
             always on, which is slower. Upgrade the kernel to 6.12.14, 6.13.3 or later"
        );
        (Outcome::Limited, detail)
    } else {
        (Outcome::Ok, format!("Linux {release}"))
    }
}

fn privileges() -> (Outcome, String) {
    let needed = CapabilitySet::SYS_ADMIN | CapabilitySet::SYS_PTRACE | CapabilitySet::DAC_OVERRIDE;
    // Capabilities inside a user namespace don't count for eBPF.
    let on_host = fs::read_to_string("/proc/self/uid_map").map_or(true, |map| map.contains("4294967295"));
    require(
        on_host && capabilities(None).is_ok_and(|held| held.effective.contains(needed)),
        "may load eBPF programs and read other processes",
        "tracing needs root. Run memtraced with sudo or, in a container, with --privileged",
    )
}

fn lockdown() -> (Outcome, String) {
    let mode = fs::read_to_string("/sys/kernel/security/lockdown").unwrap_or_default();
    require(
        !mode.contains("[confidentiality]"),
        "the kernel's memory may be read",
        "the kernel is locked down for confidentiality, which forbids tracing. Boot with lockdown=integrity",
    )
}

/// Only root is sure to be told.
fn following() -> (Outcome, String) {
    let detail = if has_unswappable_scopes() {
        "children inherit their probes"
    } else {
        "this kernel can swap relatives' probes, so each new task is given its own, which takes descriptors"
    };
    (Outcome::Ok, detail.into())
}

fn page_faults() -> (Outcome, String) {
    let types = fs::read(btf::PATH).unwrap_or_default();
    let has_tracepoint = |name: &str| has_type(&types, &format!("btf_trace_{name}"));
    let for_pages = Some(tracepoints::NEW_PAGES.tracepoint).filter(|name| !has_tracepoint(name));
    match faults::missing(has_tracepoint).or(for_pages.map(|name| format!("tracepoint {name}"))) {
        None => (Outcome::Ok, "can be traced".into()),
        Some(name) => (Outcome::Limited, format!("there is no {name}, and so no domain `resident`")),
    }
}

/// What the daemon needs, and then the features that it adapts to.
pub fn diagnose() -> Diagnosis {
    let mut checks = requirements();
    checks.push(check("page faults", page_faults()));
    checks.extend((privileges().0 == Outcome::Ok).then(|| check("following", following())));
    Diagnosis { checks }
}

/// Has the kernel verify the programs, if the caller could trace.
pub fn try_programs() -> Option<Check> {
    requirements().iter().all(|check| check.result() != Outcome::Failed).then_some(())?;
    let options = Options {
        ring_size: 1 << 20,
        sample_interval: 1 << 19,
        empty_probes: false,
        tasks: true,
        candidates: true,
        preemption: preempts_itself(),
        counts_skips: counts_skips(),
        spares: preempts_tracepoints(),
    };
    let outcome = match prepare(&options) {
        Ok((mut ebpf, _, hooks)) => {
            let for_faults = faults::attach(&mut ebpf, &options).map(|it| format!("; page faults with {it}"));
            let for_calls = hooks.describe();
            let for_faults = for_faults.unwrap_or_default();
            (
                Outcome::Ok,
                format!("the kernel accepts them, and system calls are traced with {for_calls}{for_faults}"),
            )
        }
        Err(error) => (Outcome::Failed, format!("{error:#}").lines().next().unwrap_or_default().into()),
    };
    Some(check("ebpf programs", outcome))
}

pub fn requirements() -> Vec<Check> {
    let feature = |path: &str, found: &str, option: &str| {
        require(
            Path::new(path).exists(),
            found,
            &format!("{path} is missing. Use a kernel built with {option}"),
        )
    };
    let on_host =
        fs::metadata("/proc/self/ns/pid").map_or(true, |namespace| namespace.ino() == HOST_PID_NAMESPACE);
    vec![
        check("kernel", judge_kernel(&release(), &missing_features(), return_probes_can_kill())),
        check("privileges", privileges()),
        check("btf", feature(btf::PATH, "the kernel describes its types", "CONFIG_DEBUG_INFO_BTF")),
        check(
            "uprobes",
            feature("/sys/bus/event_source/devices/uprobe", "available", "CONFIG_UPROBE_EVENTS"),
        ),
        check("lockdown", lockdown()),
        check(
            "pid namespace",
            require(
                on_host,
                "the host's",
                "memtraced must see the host's process ids. Run it on the host or, in a container, with --pid=host",
            ),
        ),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_is_taken_to_preempt_unless_something_says_otherwise() {
        const DYNAMIC: &str = "#1 SMP PREEMPT_DYNAMIC Debian 6.1.170-1";
        const VOLUNTARY: &str = "# CONFIG_PREEMPT_NONE is not set\nCONFIG_PREEMPT_VOLUNTARY=y\n";
        for (build, option, config, expected) in [
            ("#1 SMP Tue Jan 1", "preempt=full", "", false),
            ("#1 SMP PREEMPT_RT Tue Jan 1", "preempt=none", "", true),
            (DYNAMIC, "quiet", "", true),
            (DYNAMIC, "quiet", VOLUNTARY, false),
            (DYNAMIC, "preempt=lazy", VOLUNTARY, true),
            (DYNAMIC, "preempt=none\n", "CONFIG_PREEMPT=y", false),
        ] {
            assert_eq!(is_preemptive(build, &[option.into()], config), expected, "{build} {option} {config}");
        }
    }

    #[test]
    fn judges_a_kernel_by_its_features() {
        for (release, missing, can_kill, outcome, words) in [
            (
                "5.15.0-122-generic",
                &["bpf_find_vma", "bpf_loop"][..],
                false,
                Outcome::Failed,
                "lacks bpf_find_vma, bpf_loop",
            ),
            ("5.14.0-570.el9_6.x86_64", &[], false, Outcome::Ok, "Linux 5.14.0"),
            ("6.13.2-arch1-1", &[], true, Outcome::Limited, "seccomp"),
        ] {
            let (found, detail) = judge_kernel(release, missing, can_kill);
            assert!(found == outcome && detail.contains(words), "{release}: {found:?}: {detail}");
        }
    }

    #[test]
    fn suspects_the_versions_with_the_seccomp_fault() {
        let releases =
            ["6.1.0-59-cloud-amd64", "6.12.13+bpo-amd64", "6.12.122+deb12", "6.13.2-arch1-1", "7.0-rc1"];
        assert_eq!(
            releases.map(|it| has_seccomp_fault(parse_version(it))),
            [false, true, false, true, false]
        );
    }
}

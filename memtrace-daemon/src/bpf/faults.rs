//! Attaching the program that sees page faults, where this processor's kernel lets it.

use std::path::Path;

use anyhow::{Context, ensure};
use aya::{
    Btf, Ebpf,
    programs::{FEntry, KProbe, RawTracePoint},
};

use super::{Options, programs::program};
use crate::arch::{FAULT_HOOK, FaultHook};

/// Returns what it has used, for the user.
pub fn attach(ebpf: &mut Ebpf, options: &Options) -> anyhow::Result<&'static str> {
    match FAULT_HOOK {
        FaultHook::Tracepoints(names) => {
            for name in names {
                let program: &mut RawTracePoint = program(ebpf, "page_faulted")?.try_into()?;
                program.attach(name).with_context(|| format!("can't attach to the tracepoint {name}"))?;
            }
            Ok("tracepoints")
        }
        FaultHook::Function(name) => match by_fentry(ebpf, name, options) {
            Ok(()) => Ok("fentry"),
            // It needs Linux 6.4.
            Err(error) => {
                tracing::debug!("can't use fentry for page faults: {error:#}");
                by_kprobe(ebpf, name).with_context(|| format!("can't put fentry or a kprobe on {name}"))?;
                Ok("a kprobe, which traps at each one")
            }
        },
    }
}

fn by_fentry(ebpf: &mut Ebpf, function: &str, options: &Options) -> anyhow::Result<()> {
    ensure!(!options.preemption, "it would be skipped while another task is preempted in it");
    let program: &mut FEntry = program(ebpf, "fault_handled")?.try_into()?;
    program.load(function, &Btf::from_sys_fs()?)?;
    Ok(program.attach().map(drop)?)
}

fn by_kprobe(ebpf: &mut Ebpf, function: &str) -> anyhow::Result<()> {
    let program: &mut KProbe = program(ebpf, "fault_probed")?.try_into()?;
    program.load()?;
    Ok(program.attach(function, 0).map(drop)?)
}

/// What the kernel lacks for that, if anything, as far as can be told without root.
pub fn missing(has_tracepoint: impl Fn(&str) -> bool) -> Option<String> {
    match FAULT_HOOK {
        FaultHook::Tracepoints(names) => {
            names.into_iter().find(|name| !has_tracepoint(name)).map(|name| format!("tracepoint {name}"))
        }
        FaultHook::Function(_) => {
            let hooks = ["/sys/bus/event_source/devices/kprobe", "/proc/sys/kernel/ftrace_enabled"];
            (!hooks.iter().any(|path| Path::new(path).exists())).then(|| "kprobe or fentry".into())
        }
    }
}

//! Finding a loaded program by its name.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::Context;
use aya::{Ebpf, programs::Program};

pub fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> anyhow::Result<&'a mut Program> {
    ebpf.program_mut(name).with_context(|| format!("no program {name}"))
}

pub fn descriptor(ebpf: &mut Ebpf, name: &str) -> anyhow::Result<OwnedFd> {
    Ok(program(ebpf, name)?.fd()?.as_fd().try_clone_to_owned()?)
}

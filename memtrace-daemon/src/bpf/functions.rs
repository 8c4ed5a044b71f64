//! Attaching programs to the kernel's functions for system calls, through stubs. See `syscall_hooks.rs` among the programs.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, bail};
use aya::{
    Btf, Ebpf,
    maps::ProgramArray,
    programs::{Program, ProgramError, links::FdLink},
};

use super::programs::program;
use crate::arch::SYSCALL_PREFIX;

/// The programs for a function's start and for its end. Each serves the functions of one type.
const BEFORE: [&str; 2] = ["before_1", "before_2"];
const AFTER: [&str; 2] = ["after_1", "after_2"];

/// A stub that is attached.
struct Stub {
    /// The program that it jumps to.
    target: &'static str,
    function: String,
    program: OwnedFd,
    _link: FdLink,
}

/// Dropping this detaches the stubs.
pub struct Functions {
    /// Until the programs are loaded.
    types: Option<Btf>,
    stubs: Vec<Stub>,
}

/// Whether this is one of those programs, or one of their stubs.
pub fn is_for_functions(program: &str) -> bool {
    BEFORE.iter().chain(&AFTER).any(|target| program.starts_with(target))
}

fn attach_stub(ebpf: &mut Ebpf, target: &'static str, function: &str, types: &Btf) -> anyhow::Result<Stub> {
    // aya's two types have no trait in common. Each is unloaded at the end, so that it can be loaded for the next function.
    macro_rules! attach {
        ($stub:ident) => {{
            $stub.load(function, types)?;
            let program = $stub.fd()?.as_fd().try_clone_to_owned();
            let link = $stub.attach().and_then(|link| $stub.take_link(link));
            $stub.unload()?;
            Ok(Stub { target, function: function.into(), program: program?, _link: link?.into() })
        }};
    }
    match program(ebpf, &format!("{target}_stub"))? {
        Program::FEntry(stub) => attach!(stub),
        Program::FExit(stub) => attach!(stub),
        _ => bail!("the stub of {target} is of another kind"),
    }
}

impl Functions {
    /// Attaches stubs that lead nowhere yet, to the `starts` and the `ends` of these calls.
    pub fn attach(ebpf: &mut Ebpf, types: Btf, starts: &[&str], ends: &[&str]) -> anyhow::Result<Self> {
        let mut stubs = Vec::new();
        for (calls, [first, second]) in [(starts, BEFORE), (ends, AFTER)] {
            for function in calls.iter().map(|call| format!("{SYSCALL_PREFIX}{call}")) {
                let mut attach = |target| attach_stub(ebpf, target, &function, &types);
                stubs.push(attach(first).or_else(|_| attach(second)).with_context(|| function.clone())?);
            }
        }
        Ok(Self { types: Some(types), stubs })
    }

    /// Loads one of the programs, if a stub jumps to it.
    pub fn load(&self, name: &str, program: &mut Program) -> Result<(), ProgramError> {
        match (program, self.stubs.iter().find(|stub| stub.target == name), &self.types) {
            (Program::FEntry(program), Some(stub), Some(types)) => program.load(&stub.function, types),
            (Program::FExit(program), Some(stub), Some(types)) => program.load(&stub.function, types),
            _ => Ok(()),
        }
    }

    /// Has the stubs jump to the loaded programs. Returns those at the ends of calls, whose skipped runs the kernel counts.
    pub fn connect(&mut self, ebpf: &mut Ebpf) -> anyhow::Result<Vec<OwnedFd>> {
        self.types = None;
        for target in
            BEFORE.into_iter().chain(AFTER).filter(|&it| self.stubs.iter().any(|stub| stub.target == it))
        {
            let loaded = program(ebpf, target)?.fd()?.try_clone()?;
            let map = ebpf.map_mut(&target.to_uppercase()).with_context(|| format!("no map for {target}"))?;
            ProgramArray::try_from(map)?.set(0, &loaded, 0)?;
        }
        let ends = self.stubs.iter().filter(|stub| AFTER.contains(&stub.target));
        Ok(ends.map(|stub| stub.program.try_clone()).collect::<Result<_, _>>()?)
    }
}

//! ELF files that would have the daemon allocate, read or wait without end. Chance doesn't make these.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
};

use object::{Object, ObjectSection, ObjectSymbol};

use crate::support::{Daemon, Sandbox, Server, succeed};

/// A daemon that follows tests/programs/run_file.c.
struct Trial<'a> {
    sandbox: &'a Sandbox,
    daemon: Daemon<'a>,
    target: Server,
}

impl<'a> Trial<'a> {
    fn start(sandbox: &'a Sandbox) -> Self {
        let target = Server::spawn(&mut sandbox.command(sandbox.program("run_file")));
        Self { sandbox, daemon: Daemon::start(sandbox, &["--follow-pid", &target.pid]), target }
    }

    /// Has a new library call malloc once `spoil` has been at it. Returns its frame's function and line.
    fn call(
        &mut self,
        name: &str,
        flag: &str,
        spoil: impl FnOnce(&object::File),
    ) -> (Option<String>, Option<u32>) {
        let bytes =
            fs::read(self.sandbox.build("run_file.c", name, &["-shared", "-fPIC", "-DLIBRARY", flag]))
                .unwrap();
        let elf = object::File::parse(&*bytes).unwrap();
        spoil(&elf);
        self.target.order(&format!("{name} {}", elf.symbol_by_name("relay").unwrap().address()));
        let report = self.daemon.snapshot();
        let mut frames = report.processes[0].heap().stacks.iter().map(|stack| &stack.frames[0]);
        let frame = frames.find(|it| it.module.as_ref().is_some_and(|it| it.ends_with(name))).unwrap();
        (frame.function.clone(), frame.line)
    }
}

fn writable(sandbox: &Sandbox, name: &str) -> File {
    File::options().read(true).write(true).open(sandbox.path(name)).unwrap()
}

#[test]
fn a_table_of_gigabytes_in_a_file_of_holes_is_not_read() {
    let sandbox = need!(Sandbox::new());
    let mut trial = Trial::start(&sandbox);
    for name in [".symtab", ".strtab", ".dynsym", ".dynstr", ".note.gnu.build-id", ".eh_frame"] {
        trial.call(name, "-g", |elf| {
            let file = writable(&sandbox, name);
            let mut headers = [0; 8];
            file.read_exact_at(&mut headers, 40).unwrap();
            let header =
                u64::from_le_bytes(headers) + 64 * elf.section_by_name(name).unwrap().index().0 as u64;
            file.write_all_at(&(3u64 << 29).to_le_bytes(), header + 32).unwrap();
            file.set_len(2 << 30).unwrap();
        });
    }
    let status = procfs::process::Process::new(trial.daemon.pid() as i32).unwrap().status().unwrap();
    assert!(status.vmhwm.unwrap() < 1 << 20, "{:?} KiB", status.vmhwm);
}

#[test]
fn debug_information_that_asks_too_much_costs_only_its_lines() {
    let sandbox = need!(Sandbox::new());
    let mut trial = Trial::start(&sandbox);
    let run = |script: &str| drop(succeed(sandbox.command("sh").args(["-ec", script])));
    let only_a_name = (Some("relay".into()), None);
    let sound = trial.call("sound", "-gz", |_| {});
    assert!(sound.1.is_some());

    let found = trial.call("packed", "-gz", |elf| {
        let (start, _) = elf.section_by_name(".debug_info").unwrap().file_range().unwrap();
        writable(&sandbox, "packed").write_all_at(&(1u64 << 45).to_le_bytes(), start + 8).unwrap();
    });
    assert_eq!(found, only_a_name);

    run(r"mkfifo fifo; printf 'fifo\0\0\0\0\0\0\0\0' > link; printf '\5\0\0fifo\0\0' > sup");
    for (section, contents) in
        [(".gnu_debuglink", "link"), (".gnu_debugaltlink", "link"), (".debug_sup", "sup")]
    {
        let found = trial
            .call(section, "-g", |_| run(&format!("objcopy --add-section {section}={contents} {section}")));
        assert_eq!(found, sound, "{section}");
    }

    let found = trial.call("endless", "-Wl,--build-id=none", |_| {
        run("cp endless debug; objcopy --strip-debug --add-gnu-debuglink=debug endless; truncate --size=1T debug");
    });
    assert_eq!(found, only_a_name);
}

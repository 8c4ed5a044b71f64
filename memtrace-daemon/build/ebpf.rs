//! How cargo is run on the two crates that the daemon embeds: the eBPF programs and the recorder. The build script and `xtask` both use this file.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

fn rustc_prints(arguments: &[&str]) -> String {
    let rustc = env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    let printed =
        Command::new(rustc).args(arguments).output().map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&printed).trim().to_owned()
}

/// The compiler's version, such as `1.95.0`.
pub fn rust_version() -> String {
    rustc_prints(&["--version"]).split(' ').nth(1).unwrap_or_default().to_owned()
}

/// Where cargo keeps what it installs.
pub fn cargo_home() -> PathBuf {
    env::var_os("CARGO_HOME")
        .map_or_else(|| env::home_dir().unwrap_or_default().join(".cargo"), PathBuf::from)
}

/// Where the set-up puts the standard library's source when rustup is not the one to fetch it.
pub fn private_rust_src() -> PathBuf {
    cargo_home().join("memtrace").join(format!("rust-src-{}", rust_version()))
}

/// The standard library's source. Rust ships no compiled `core` for eBPF.
pub fn rust_src() -> Option<PathBuf> {
    [PathBuf::from(rustc_prints(&["--print", "sysroot"])), private_rust_src()]
        .into_iter()
        .map(|prefix| prefix.join("lib/rustlib/src/rust/library"))
        .find(|library| library.join("core/Cargo.toml").exists())
}

/// The program called `name`, on `PATH` or among cargo's.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .chain([cargo_home().join("bin")])
        .map(|dir| dir.join(name))
        .find(|file| file.is_file())
}

/// A crate that is compiled on its own, with its own copy of `core`.
#[derive(Clone, Copy)]
pub enum Embedded {
    Programs,
    Recorder,
}

impl Embedded {
    pub const ALL: [Self; 2] = [Self::Programs, Self::Recorder];

    /// Of its profile, and of its package after `memtrace-`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Programs => "ebpf",
            Self::Recorder => "recorder",
        }
    }

    /// `arch` is the daemon's processor, as in `target_arch`.
    pub fn target(self, arch: &str) -> String {
        match self {
            Self::Programs => "bpfel-unknown-none".into(),
            Self::Recorder => format!("{arch}-unknown-linux-gnu"),
        }
    }

    fn compiler_flags(self, arch: &str) -> Result<OsString, &'static str> {
        let mut flags = OsString::new();
        match self {
            Self::Programs => {
                // Version 3 of the instruction set has the atomic add that returns a value.
                flags.push(format!(
                    "--cfg=bpf_target_arch=\"{arch}\"\x1f-Ctarget-cpu=v3\x1f-Clink-arg=--btf\x1f-Clinker=",
                ));
                flags.push(find_program("bpf-linker").ok_or("bpf-linker")?);
            }
            // The default model for thread-local variables calls malloc. Its own functions must not be replaced by the
            // program's, and it has to be walked through.
            Self::Recorder => flags.push(
                "--cfg=preloaded\x1f-Ztls-model=initial-exec\x1f-Cforce-unwind-tables=yes\x1f\
                 -Zunstable-options\x1f-Cpanic=immediate-abort\x1f\
                 -Clink-arg=-nostdlib\x1f-Clink-arg=-Wl,-Bsymbolic,-z,defs",
            ),
        }
        Ok(flags)
    }

    /// `cargo SUBCOMMAND` for it, or the name of the tool that is missing.
    pub fn cargo(
        self,
        subcommand: &str,
        arch: &str,
        workspace: &Path,
        target_dir: &Path,
    ) -> Result<Command, &'static str> {
        let name = self.name();
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
        cargo
            .current_dir(workspace)
            .arg(subcommand)
            .args([
                format!("--package=memtrace-{name}"),
                format!("--profile={name}"),
                format!("--target={}", self.target(arch)),
            ])
            .args(["-Zbuild-std=core", "--target-dir"])
            .arg(target_dir)
            // build-std is unstable; this lets the stable compiler do it.
            .env("RUSTC_BOOTSTRAP", "1")
            .env("CARGO_ENCODED_RUSTFLAGS", self.compiler_flags(arch)?)
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", rust_src().ok_or("rust-src")?)
            .env_remove("RUSTC_WORKSPACE_WRAPPER");
        if let Self::Recorder = self {
            // With a memcpy of its own, it calls nothing that a sanitizer intercepts.
            cargo.arg("-Zbuild-std-features=compiler-builtins-mem");
        }
        Ok(cargo)
    }
}

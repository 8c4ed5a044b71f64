//! memtracectl with no memtraced, for any system.
//!
//! It is an example and not a binary, since `cargo install --git URL` needs a repository with one package of binaries.

fn main() -> std::process::ExitCode {
    memtrace_ctl::main(None)
}

//! The daemon.

fn main() -> std::process::ExitCode {
    memtrace::memtraced()
}

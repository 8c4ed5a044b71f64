//! The daemon's client, and the reader of its snapshot files.

fn main() -> std::process::ExitCode {
    memtrace::memtracectl()
}

//! What frames and processes are called. The results are still untrusted text.

use memtrace_proto::{Frame, Process, Snapshot};

use super::select::DomainKey;

pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// A Python package's own file goes by the package's name too.
fn file_name(path: &str) -> &str {
    let names = if matches!(base_name(path), "__init__.py" | "__main__.py") { 1 } else { 0 };
    path.rmatch_indices('/').nth(names).map_or(path, |(slash, _)| &path[slash + 1..])
}

/// The function or, if it has no name, the module and offset.
pub fn function(frame: &Frame) -> String {
    let offset = frame.offset.unwrap_or(0);
    match (&frame.function, &frame.module) {
        (Some(function), _) => function.clone(),
        (None, Some(module)) => format!("{}+{offset:#x}", base_name(module)),
        (None, None) => format!("{offset:#x}"),
    }
}

/// The file and line or else the module, unless [`function`] has shown that.
pub fn location(frame: &Frame) -> Option<String> {
    match (&frame.file, frame.line) {
        (Some(file), Some(line)) => Some(format!("{}:{line}", file_name(file))),
        (Some(file), None) => Some(file_name(file).into()),
        (None, _) => {
            frame.function.as_ref().and(frame.module.as_deref()).map(|module| base_name(module).into())
        }
    }
}

/// The program's name, or the process's label.
pub fn program(process: &Process) -> &str {
    match process.command.first() {
        _ if !process.label.is_empty() => &process.label,
        // A server that was attached to has its title there, which is not a path.
        Some(first) if first.contains(": ") => first,
        Some(first) => base_name(first),
        None => "?",
    }
}

/// The same with its arguments.
pub fn command_line(process: &Process) -> String {
    let arguments = process.command.iter().skip(1).filter(|_| process.label.is_empty());
    arguments.fold(program(process).to_owned(), |line, argument| line + " " + argument)
}

/// The pid: after its host where snapshots were merged, and before the number of workers that it stands for.
pub fn pid(process: &Process) -> String {
    let pid = if process.host.is_empty() {
        process.pid.to_string()
    } else {
        format!("{}:{}", process.host, process.pid)
    };
    if process.copies > 0 { format!("{pid} ×{}", process.copies) } else { pid }
}

pub fn host<'a>(snapshot: &'a Snapshot, process: &'a Process) -> &'a str {
    snapshot.info.as_ref().filter(|_| process.host.is_empty()).map_or(&process.host, |info| &info.host)
}

pub fn domain_title((name, device): DomainKey) -> String {
    device
        .or((name == "cuda").then_some("an unknown device"))
        .map_or(name.into(), |device| format!("{name} on {device}"))
}

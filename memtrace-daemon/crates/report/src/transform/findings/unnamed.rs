//! What to do where a finding can't name the user's code, because a JIT has made it.

use memtrace_proto::{Frame, Process};

use crate::model::{
    frame::{base_name, is_python},
    process::program,
};

/// A sentence that says how to get names for the `frames` that lack them, if they are a JVM's or Node's.
pub fn hint<'a>(process: &Process, mut frames: impl Iterator<Item = &'a Frame> + Clone) -> Option<String> {
    let mut modules = frames.clone().filter_map(|it| it.module.as_deref()).map(base_name);
    frames.find(|it| !is_python(it) && it.module.is_none() && it.function.is_none())?;
    if program(process) == "java" || modules.clone().any(|it| it == "libjvm.so") {
        Some(format!(
            "To name the Java method, start it with -XX:+PreserveFramePointer. Then run `jcmd {} Compiler.perfmap` \
             before the snapshot or, if it ends by itself, also give it -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit.",
            if process.ended_ns.is_some() { "PID".into() } else { process.pid.to_string() }
        ))
    } else {
        let is_node = modules.any(|it| it == "node" || it.starts_with("libnode.so"));
        is_node.then(|| "To name the JavaScript function, start node with --perf-basic-prof --interpreted-frames-native-stack.".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::made_up::native;

    #[test]
    fn only_a_jits_unnamed_frames_get_a_hint() {
        let hint = |frames: &[Frame]| hint(&Process { pid: 7, ..Process::default() }, frames.iter());
        let jvm = || native("Unsafe_AllocateMemory0", "/jdk/lib/server/libjvm.so");
        assert!(hint(&[jvm(), Frame::default()]).unwrap().contains("`jcmd 7 Compiler.perfmap`"));
        assert!(hint(&[native("New", "/bin/node"), Frame::default()]).unwrap().contains("--perf-basic-prof"));
        assert_eq!(hint(&[jvm(), Frame { function: Some("Interpreter".into()), ..Frame::default() }]), None);
        assert_eq!(hint(&[native("main", "/bin/game"), Frame::default()]), None);
    }
}

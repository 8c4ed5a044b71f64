//! Naming a snapshot's frames afterwards, from the debug files that their build ids lead to.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    fs::File,
    path::{Path, PathBuf},
};

use hashbrown::HashMap;
use memtrace_proto::{Frame, Snapshot, frame::Kind};
use memtrace_report::base_name;
use memtrace_symbols::{Binary, BuildId, Call, Debuginfod, Fetch, Missing, Resolver, Search, Store};

use crate::{args::DebugFiles, progress::Progress};

/// The most that one file's debug information may take once it is unpacked.
const MAX_UNPACKED: u64 = 8 << 30;

/// The most of one name that is kept, as in the daemon.
const MAX_NAME: usize = 8192;

/// The frames that a snapshot has in one build of a file.
#[derive(Default)]
struct Module<'a> {
    paths: BTreeSet<&'a str>,
    addresses: BTreeSet<u64>,
    is_incomplete: bool,
}

/// The calls at each address of each build, innermost first.
type Names = HashMap<(String, u64), Vec<Call>>;

fn cache_folder() -> Option<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    Some(chosen.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("memtrace/debuginfod"))
}

/// By build id, the files that lack some names or lines.
fn incomplete_modules(frames: &[Frame]) -> Vec<(BuildId, &str, Module<'_>)> {
    let mut modules = BTreeMap::<_, Module>::new();
    for frame in frames {
        let Some((id, address)) = frame.build_id.as_deref().zip(frame.offset) else { continue };
        let module = modules.entry(id).or_default();
        module.paths.extend(frame.module.as_deref());
        module.addresses.insert(address);
        module.is_incomplete |= frame.line.is_none() || frame.function.is_none();
    }
    let incomplete = modules.into_iter().filter(|(_, module)| module.is_incomplete);
    incomplete.filter_map(|(text, module)| Some((BuildId::parse(text)?, text, module))).collect()
}

/// Names what it can, if the `options` ask for that, and says what it can't.
pub fn add_names(snapshot: &mut Snapshot, options: &DebugFiles, progress: &Progress) -> anyhow::Result<()> {
    if !options.debuginfod && options.debug_dir.is_empty() {
        return Ok(());
    }
    let debuginfod = options.debuginfod.then(|| Debuginfod::from_environment(cache_folder())).transpose()?;
    let on_host = |path: &Path| path.is_file().then(|| File::open(path).ok())?;
    let search = Search {
        in_target: &|_| None,
        on_host: &on_host,
        debug_folders: &options.debug_dir,
        debuginfod: debuginfod.as_ref(),
    };
    if !snapshot.frames.is_empty() && snapshot.frames.iter().all(|frame| frame.build_id.is_none()) {
        progress.say("this snapshot has no build ids, so no debug file can be found for it");
    }
    let mut names = Names::new();
    // What the notes about a file are to say from now on, if anything.
    let mut verdicts = HashMap::<String, Option<String>>::new();
    // Returns the build id of the file that is still missing, if any.
    let mut read = |(id, text, module): &(BuildId, &str, Module)| {
        let path = module.paths.first().copied().unwrap_or_default();
        progress.stage(&format!("Reading the debug file of {}", base_name(path)));
        let binary = Binary { path: path.as_ref(), build_id: Some(id.clone()), contents: None };
        let store = Store::new(MAX_UNPACKED);
        let resolver = Resolver::new(&binary, &search, &store);
        let calls =
            module.addresses.iter().map(|&address| (((*text).to_owned(), address), resolver.calls(address)));
        names.extend(calls.filter(|(_, calls)| calls.last().is_some_and(|it| it.function.is_some())));
        let missing = resolver.missing();
        if !matches!(missing, Some(Missing::DebugInfo { .. })) {
            let why = missing.as_ref().map(explain);
            verdicts.extend(module.paths.iter().map(|path| (format!("{path} has no "), why.clone())));
        }
        missing.map(|missing| match missing {
            Missing::Supplement(_, Some(shared)) => shared,
            _ => id.clone(),
        })
    };
    let modules = incomplete_modules(&snapshot.frames);
    let wanted = Vec::from_iter(modules.iter().filter_map(|module| Some((read(module)?, module))));
    if let Some(debuginfod) = &debuginfod {
        wanted.iter().for_each(|(id, _)| _ = debuginfod.request(id));
        let mut failures = BTreeMap::<_, Vec<_>>::new();
        for (id, module @ (.., Module { paths, .. })) in &wanted {
            let name = base_name(paths.first().copied().unwrap_or_default());
            progress.stage(&format!("Fetching the debug file of {name}"));
            debuginfod.wait(id, None);
            match debuginfod.request(id) {
                Fetch::Failed(why) => failures.entry(why).or_default().push(name),
                _ => _ = read(module),
            }
        }
        for (why, names) in failures {
            progress.say(&format!("no debug file from debuginfod for {}: {why}", names.join(", ")));
        }
    }
    if names.is_empty() && !modules.is_empty() && !options.debug_dir.is_empty() {
        progress
            .say("--debug-dir has no debug file for this snapshot's frames. Its subfolders are not searched");
    }
    replace_frames(snapshot, &names);
    for process in &mut snapshot.processes {
        process.notes.retain_mut(|note| {
            let is_its =
                |(start, _): &(&String, _)| note.kind == "missing_symbols" && note.detail.starts_with(*start);
            let Some((start, why)) = verdicts.iter().find(is_its) else { return true };
            why.as_ref()
                .map(|why| note.detail = format!("{start}names or lines for some frames: {why}"))
                .is_some()
        });
    }
    Ok(())
}

/// Why a debug file that was looked for afterwards has not given everything.
fn explain(missing: &Missing) -> String {
    match missing {
        Missing::DebugInfo { .. } => "no debug file was found".into(),
        Missing::Mismatched(path) => format!("the debug file {} is of another build", path.display()),
        Missing::Damaged(path) => format!("the debug information in {} is damaged", path.display()),
        Missing::Supplement(link, _) => {
            format!("its debug information needs the dwz file {}, which was not found", link.display())
        }
        Missing::SplitFile(dwo) => format!(
            "it was built with -gsplit-dwarf, and {} was not found or is of another build",
            dwo.display()
        ),
        Missing::Memory => "its debug information is too large to unpack".into(),
    }
}

fn shorten(name: &str) -> String {
    match name.floor_char_boundary(MAX_NAME) {
        end if end < name.len() => format!("{}…", &name[..end]),
        _ => name.into(),
    }
}

/// Gives each address that has new `names` a frame for each of its calls, in place of those that it had.
fn replace_frames(snapshot: &mut Snapshot, names: &Names) {
    let mut frames = Vec::new();
    let mut replacements = Vec::new();
    for old in std::mem::take(&mut snapshot.frames) {
        let first = frames.len() as u32;
        let calls = old.build_id.clone().zip(old.offset).and_then(|key| names.get(&key));
        match calls.filter(|calls| old.line.is_none() || calls.iter().any(|it| it.line.is_some())) {
            None => frames.push(old),
            // The frame that it is inlined into brings it back.
            Some(_) if old.inlined => {}
            Some(calls) => frames.extend(calls.iter().enumerate().map(|(index, call)| Frame {
                function: call.function.as_deref().map(shorten),
                file: call.file.as_deref().map(shorten),
                line: call.line,
                inlined: index + 1 < calls.len(),
                ..old.clone()
            })),
        }
        replacements.push(first..frames.len() as u32);
    }
    for stack in &mut snapshot.stacks {
        for old in std::mem::take(&mut stack.frames) {
            let mut new = replacements[old as usize].clone();
            let outermost = new.next_back();
            // What is inlined into an evaluator is further in than the Python frames that it runs.
            if !new.is_empty() {
                let is_native = |&index: &u32| frames[index as usize].kind() != Kind::Python;
                let at = stack.frames.iter().rposition(is_native).map_or(0, |last| last + 1);
                stack.frames.splice(at..at, new);
            }
            stack.frames.extend(outermost);
        }
    }
    snapshot.frames = frames;
}

#[cfg(test)]
mod tests {
    use memtrace_proto::Stack;

    use super::*;

    #[test]
    fn new_inlined_calls_replace_the_old_and_go_inside_an_evaluators_python_frames() {
        let native = |name: &str, offset, inlined| Frame {
            kind: Kind::Native.into(),
            function: Some(name.into()),
            offset: Some(offset),
            build_id: Some("abcd".into()),
            inlined,
            ..Frame::default()
        };
        let python = Frame { kind: Kind::Python.into(), function: Some("job".into()), ..Frame::default() };
        let mut snapshot = Snapshot {
            frames: vec![native("leaf", 1, false), native("?", 2, true), python, native("?", 2, false)],
            stacks: vec![Stack { frames: vec![0, 1, 2, 3], ..Stack::default() }],
            ..Snapshot::default()
        };
        let calls =
            ["inner", "outer", "eval"].map(|name| Call { function: Some(name.into()), ..Call::default() });
        replace_frames(&mut snapshot, &Names::from([(("abcd".into(), 2), calls.into())]));
        let frames = snapshot.stacks[0].frames.iter().map(|&index| &snapshot.frames[index as usize]);
        let found = Vec::from_iter(frames.map(|it| (it.function.as_deref().unwrap(), it.inlined)));
        assert_eq!(
            found,
            [("leaf", false), ("inner", true), ("outer", true), ("job", false), ("eval", false)]
        );
    }
}

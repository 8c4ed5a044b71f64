//! A profile for pprof, with the sample types of Go's heap profiles.

use std::io::{self, Write};

use flate2::{Compression, write::GzEncoder};
use hashbrown::HashMap;
use memtrace_proto::{Frame, Snapshot, Usage};
use prost::Message;

use super::{View, frames, printable, select::domain_of};

/// The fields of perftools.profiles.Profile that are used here. Strings are indexes into `strings`.
#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(uint64, tag = "9")]
    time_ns: u64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(uint64, repeated, tag = "13")]
    comments: Vec<u64>,
    #[prost(uint64, tag = "14")]
    default_sample_type: u64,
}

#[derive(Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    name: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    values: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(uint64, tag = "1")]
    key: u64,
    #[prost(uint64, tag = "2")]
    text: u64,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "5")]
    file: u64,
    /// Keeps pprof from looking for the binary.
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
    #[prost(uint64, tag = "2")]
    line: u64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    file: u64,
}

#[derive(Default)]
struct Builder<'a> {
    profile: Profile,
    strings: HashMap<String, u64>,
    mappings: HashMap<u64, u64>,
    functions: HashMap<(u64, u64), u64>,
    locations: HashMap<&'a [u32], u64>,
}

impl<'a> Builder<'a> {
    /// pprof prints names as they are.
    fn string(&mut self, text: &str) -> u64 {
        *self.strings.entry_ref(text).or_insert_with(|| {
            self.profile.strings.push(printable(text).into_owned());
            self.profile.strings.len() as u64 - 1
        })
    }

    fn value_type(&mut self, name: &str, unit: &str) -> ValueType {
        ValueType { name: self.string(name), unit: self.string(unit) }
    }

    fn mapping(&mut self, module: &str) -> u64 {
        let file = self.string(module);
        let id = self.mappings.len() as u64 + 1;
        *self.mappings.entry(file).or_insert_with(|| {
            self.profile.mappings.push(Mapping { id, file, has_functions: true });
            id
        })
    }

    fn line(&mut self, frame: &Frame) -> Line {
        let name = self.string(&frames::function(frame));
        let file = self.string(frame.file.as_deref().unwrap_or(""));
        let id = self.functions.len() as u64 + 1;
        let function = *self.functions.entry((name, file)).or_insert_with(|| {
            self.profile.functions.push(Function { id, name, file });
            id
        });
        Line { function, line: frame.line.unwrap_or(0).into() }
    }

    /// One call, after the calls that were inlined into it.
    fn location(&mut self, frames: &[&Frame]) -> u64 {
        let mapping = self.mapping(frames[0].module.as_deref().unwrap_or(""));
        let id = self.profile.locations.len() as u64 + 1;
        let lines = frames.iter().map(|it| self.line(it)).collect();
        self.profile.locations.push(Location { id, mapping, lines });
        id
    }

    fn sample(&mut self, snapshot: &'a Snapshot, usage: &Usage, views: &[(View, &str)], cut: u64) {
        let stack = &snapshot.stacks[usage.stack as usize];
        let frame = |&index: &u32| &snapshot.frames[index as usize];
        let mut locations = Vec::new();
        for call in stack.frames.split_inclusive(|index| !frame(index).inlined) {
            let known = self.locations.get(call).copied();
            let id = known.unwrap_or_else(|| self.location(&Vec::from_iter(call.iter().map(frame))));
            self.locations.insert(call, id);
            locations.push(id);
        }
        if !stack.truncation.is_empty() || locations.is_empty() {
            locations.push(cut);
        }
        let process = &snapshot.processes[usage.process as usize];
        let domain = domain_of(snapshot, usage);
        let labels = [
            ("pid", &*process.pid.to_string()),
            ("process", frames::program(process)),
            ("host", frames::host(snapshot, process)),
            ("copies", &if process.copies > 0 { process.copies.to_string() } else { String::new() }),
            ("container_id", &process.container_id),
            ("unit", &process.unit),
            ("domain", &domain.name),
            ("device", domain.device.as_deref().unwrap_or("")),
            ("kind", &usage.kind),
            ("estimated", if domain.estimated { "true" } else { "" }),
        ]
        .into_iter()
        .filter(|(_, text)| !text.is_empty())
        .map(|(key, text)| Label { key: self.string(key), text: self.string(text) })
        .collect();
        let values =
            views.iter().map(|(view, _)| view.of(usage.counters)).flat_map(|(bytes, count)| [count, bytes]);
        self.profile.samples.push(Sample { locations, values: values.collect(), labels });
    }
}

/// The snapshot has one domain, since pprof adds up all that it is given.
pub fn write(snapshot: &Snapshot, view: View, out: &mut dyn Write) -> io::Result<()> {
    let mut builder = Builder::default();
    builder.string("");
    let mut views = vec![(View::Allocated, "alloc"), (View::Live, "inuse")];
    if matches!(view, View::Peak | View::Temporary) {
        views.push((view, view.name()));
    }
    for &(it, name) in &views {
        let objects = builder.value_type(&format!("{name}_objects"), "count");
        let space = builder.value_type(&format!("{name}_space"), "bytes");
        if it == view {
            builder.profile.default_sample_type = space.name;
        }
        builder.profile.sample_types.extend([objects, space]);
    }
    builder.profile.period_type = Some(builder.value_type("space", "bytes"));
    builder.profile.time_ns =
        snapshot.info.as_ref().map_or(0, |it| it.started_unix_ns.saturating_add(it.taken_ns));

    // pprof names the profile after its first mapping.
    builder.mapping(snapshot.processes.first().map_or("", frames::program));
    let cut = builder.location(&[&Frame { function: Some("[truncated]".into()), ..Frame::default() }]);
    snapshot.usages.iter().for_each(|usage| builder.sample(snapshot, usage, &views, cut));

    let estimated = snapshot.processes.iter().flat_map(|it| &it.domains).any(|it| it.estimated);
    let gaps = super::gap_kinds(snapshot.info.as_slice(), &snapshot.processes);
    let comments = (estimated.then(|| "The figures are estimates from samples".to_owned()).into_iter())
        .chain((!gaps.is_empty()).then(|| format!("The trace has gaps: {}", gaps.join(", "))));
    builder.profile.comments = comments.map(|comment| builder.string(&comment)).collect();

    let mut gzip = GzEncoder::new(out, Compression::fast());
    gzip.write_all(&builder.profile.encode_to_vec())?;
    gzip.finish().map(drop)
}

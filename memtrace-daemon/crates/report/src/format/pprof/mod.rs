//! A profile for pprof, with the sample types of Go's heap profiles.

mod addresses;
mod messages;

use std::io::{self, Write};

use flate2::{Compression, write::GzEncoder};
use hashbrown::HashMap;
use memtrace_proto::{Frame, Snapshot, Usage};
use prost::Message;

use self::messages::{Function, Label, Line, Location, Mapping, Profile, Sample, ValueType};
use crate::{
    display::escape::printable,
    model::{
        domain::domain_of,
        frame,
        process::{gap_kinds, host, program},
        view::View,
    },
};

/// A profile, and the ids of what is in its tables already.
#[derive(Default)]
struct Builder<'a> {
    profile: Profile,
    strings: HashMap<String, u64>,
    mappings: HashMap<(u64, u64), u64>,
    functions: HashMap<(u64, u64), u64>,
    locations: HashMap<&'a [u32], u64>,
}

impl<'a> Builder<'a> {
    /// Interns a string. pprof prints names unescaped, so they are escaped here.
    fn string(&mut self, text: &str) -> u64 {
        *self.strings.entry_ref(text).or_insert_with(|| {
            self.profile.strings.push(printable(text).into_owned());
            self.profile.strings.len() as u64 - 1
        })
    }

    fn value_type(&mut self, name: &str, unit: &str) -> ValueType {
        ValueType { name: self.string(name), unit: self.string(unit) }
    }

    /// That of the frame's module.
    fn mapping(&mut self, frame: &Frame) -> u64 {
        let file = self.string(frame.module.as_deref().unwrap_or(""));
        let build_id = self.string(frame.build_id.as_deref().unwrap_or(""));
        let start = addresses::start(frame);
        let id = self.mappings.len() as u64 + 1;
        *self.mappings.entry((file, start)).or_insert_with(|| {
            let limit = start + addresses::RANGE;
            self.profile.mappings.push(Mapping { id, start, limit, file, build_id, has_functions: true });
            id
        })
    }

    fn line(&mut self, frame: &Frame) -> Line {
        let name = self.string(&frame::function(frame));
        let file = self.string(frame.file.as_deref().unwrap_or(""));
        let id = self.functions.len() as u64 + 1;
        let function = *self.functions.entry((name, file)).or_insert_with(|| {
            self.profile.functions.push(Function { id, name, file });
            id
        });
        Line { function, line: frame.line.unwrap_or(0).into() }
    }

    /// Adds the location of one call. `frames` has the functions that were inlined there, and then their caller.
    fn location(&mut self, frames: &[&Frame]) -> u64 {
        let mapping = self.mapping(frames[0]);
        let id = self.profile.locations.len() as u64 + 1;
        let lines = frames.iter().map(|it| self.line(it)).collect();
        self.profile.locations.push(Location { id, mapping, address: addresses::of(frames), lines });
        id
    }

    /// `truncated` is the location that ends a stack whose outer frames are missing.
    fn sample(&mut self, snapshot: &'a Snapshot, usage: &Usage, views: &[(View, &str)], truncated: u64) {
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
            locations.push(truncated);
        }
        let process = &snapshot.processes[usage.process as usize];
        let domain = domain_of(snapshot, usage);
        let labels = [
            ("pid", &*process.pid.to_string()),
            ("process", program(process)),
            ("host", host(snapshot, process)),
            ("copies", &if process.copies > 0 { process.copies.to_string() } else { String::new() }),
            ("container_id", &process.container_id),
            ("unit", &process.unit),
            ("namespace", &process.namespace),
            ("pod", &process.pod),
            ("container", &process.container),
            ("job", &process.job),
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
            views.iter().map(|(view, _)| view.of(usage.counters)).flat_map(|it| [it.count, it.bytes]);
        self.profile.samples.push(Sample { locations, values: values.collect(), labels });
    }
}

/// The snapshot has one domain, since pprof adds up all that it is given.
pub fn write(snapshot: &Snapshot, view: View, out: &mut dyn Write) -> io::Result<()> {
    let mut builder = Builder::default();
    // The format requires string 0 to be empty.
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
    builder.mapping(&Frame {
        module: snapshot.processes.first().map(|it| program(it).into()),
        ..Frame::default()
    });
    let truncated = builder.location(&[&Frame { function: Some("[truncated]".into()), ..Frame::default() }]);
    snapshot.usages.iter().for_each(|usage| builder.sample(snapshot, usage, &views, truncated));

    let estimated = snapshot.processes.iter().flat_map(|it| &it.domains).any(|it| it.estimated);
    let gaps = gap_kinds(snapshot.info.as_slice(), &snapshot.processes);
    let comments = (estimated.then(|| "The figures are estimates from samples".to_owned()).into_iter())
        .chain((!gaps.is_empty()).then(|| format!("The trace has gaps: {}", gaps.join(", "))));
    builder.profile.comments = comments.map(|comment| builder.string(&comment)).collect();

    let mut gzip = GzEncoder::new(out, Compression::fast());
    gzip.write_all(&builder.profile.encode_to_vec())?;
    gzip.finish().map(drop)
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use hashbrown::HashSet;

    use super::*;
    use crate::model::made_up::{add_usage, job, native, python, timeline};

    /// What Alloy knows each sample's stack by.
    fn addresses_of(stacks: &[Vec<Frame>]) -> Vec<Vec<u64>> {
        let mut snapshot = job("server", 1);
        for frames in stacks {
            add_usage(&mut snapshot, "heap", frames, timeline([(1, 1)]));
        }
        let mut gzip = Vec::new();
        write(&snapshot, View::Live, &mut gzip).unwrap();
        let mut bytes = Vec::new();
        flate2::read::GzDecoder::new(&gzip[..]).read_to_end(&mut bytes).unwrap();
        let profile = Profile::decode(&bytes[..]).unwrap();
        let address = |id: &u64| {
            let location = &profile.locations[*id as usize - 1];
            let mapping = &profile.mappings[location.mapping as usize - 1];
            assert!((mapping.start..mapping.limit).contains(&location.address));
            let is_rebuilt = stacks
                .iter()
                .flatten()
                .any(|it| it.build_id.is_some() && addresses::start(it) == mapping.start);
            assert_eq!(profile.strings[mapping.build_id as usize], if is_rebuilt { "c0ffee" } else { "" });
            location.address
        };
        profile.samples.iter().map(|it| it.locations.iter().map(address).collect()).collect()
    }

    #[test]
    fn addresses_tell_stacks_apart_and_stay_from_one_profile_to_the_next() {
        let at = |module, offset| Frame { offset: Some(offset), ..native("f", module) };
        let generated = |offset| Frame { offset: Some(offset), ..Frame::default() };
        let frames = [
            at("/lib/a.so", 16),
            at("/lib/b.so", 16),
            at("/lib/b.so", 32),
            Frame { build_id: Some("c0ffee".into()), ..at("/lib/b.so", 32) },
            Frame { line: Some(1), ..python("f", "/job/a.py") },
            Frame { line: Some(2), ..python("f", "/job/a.py") },
            generated(0x7f00_0000_0010),
            generated(0x7e00_0000_0010),
        ];
        let stacks = frames.map(|it| vec![it]);
        let all = addresses_of(&stacks);
        assert_eq!(HashSet::<_>::from_iter(&all).len(), stacks.len());
        assert_eq!(addresses_of(&stacks[2..]), all[2..]);
        assert_eq!(all[2][0] % addresses::RANGE, 32);
    }
}

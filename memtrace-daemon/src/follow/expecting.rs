//! Probing the allocators that a tree is expected to load, before it does, so that none of their calls is missed.

use std::{ffi::OsString, io, path::PathBuf};

use memtrace_core::{
    ImageId,
    file::{Expected, Part},
};

use super::{Membership, Probing, probing::note_failure, teaching, tree::Tree};
use crate::{
    files,
    linux::{
        maps::{self, Source},
        pool::Group,
        worker::Stopped,
    },
    probe::expected::{self, Survey},
};

/// What is known of the libraries on this machine.
pub struct Expectations {
    /// Our own libc, since nearly every process uses the same.
    host_libraries: Vec<PathBuf>,
    survey: Survey,
}

impl Expectations {
    pub fn new() -> Self {
        let own = maps::executable(std::process::id()).into_iter().flatten();
        let host_libraries = own.filter_map(|mapping| match mapping.source {
            Source::File { path, .. } if path.to_string_lossy().contains("/libc") => Some(path),
            _ => None,
        });
        Self { host_libraries: host_libraries.collect(), survey: Survey::default() }
    }

    /// For a tree that has no members yet: probes the host's libc, and what its root will load if it runs `command`.
    pub fn probe(
        &self,
        members: &Membership,
        probing: &mut Probing,
        tree: &mut Tree,
        command: Vec<OsString>,
    ) -> io::Result<()> {
        let id = tree.id;
        let expected =
            tree.root_pid().map(|pid| expected::files(pid, command, tree.heap.is_on(), self.survey.clone()));
        let expected = expected.unwrap_or_default();
        let at_start = Vec::from_iter(tree.recorder.iter().cloned().chain(expected.at_start));
        let finish_teaching = teaching::begin(members, at_start, group(tree));
        let of_host = Vec::from_iter(self.host_libraries.iter().chain(&tree.recorder).cloned());
        let of_host = files::open_all(&members.files, of_host, Group::Daemon);
        let own = files::open_all(
            &members.files,
            [&expected.linked[..], &expected.environment].concat(),
            group(tree),
        );
        tree.libraries = expected.environment;
        let expect = members.engine.call_with_files(move |engine, descriptors| {
            [(of_host, Expected::Always), (own, Expected::UntilFirstUse)].map(|(files, expected)| {
                let found = descriptors.keep_files(engine, id, files);
                engine.expect(id, found, expected)
            })
        });
        let [of_host, own] = expect.map_err(io::Error::other)?;
        tree.switches_stacks |= own.iter().any(|file| file.switches_stacks());

        for (index, file) in of_host.iter().chain(&own).enumerate() {
            for part in Part::traced(tree.heap.is_on()) {
                match probing.probe_part(members, tree, file, part) {
                    // If not even libc can be probed, there is no point in going on.
                    Err(error) if index < of_host.len() && error.raw_os_error().is_some() => {
                        return Err(error);
                    }
                    Err(error) => note_failure(members, id, file, part, &error),
                    Ok(()) => {}
                }
            }
        }
        finish_teaching();
        Ok(())
    }
}

fn group(tree: &Tree) -> Group {
    Group::Search(tree.requester.unwrap_or(0))
}

/// Probes the libraries of the command's environment again, for a Python that starts after the last one has ended.
pub fn probe_libraries(
    members: &Membership,
    probing: &mut Probing,
    tree: &mut Tree,
    image: ImageId,
) -> Result<(), Stopped> {
    if tree.libraries.is_empty() {
        return Ok(());
    }
    let id = tree.id;
    let libraries = files::open_all(&members.files, tree.libraries.clone(), group(tree));
    let files = members.engine.call_with_files(move |engine, descriptors| {
        let found = descriptors.keep_files(engine, id, libraries);
        engine.expect_for(image, found)
    })?;
    files.iter().try_for_each(|file| probing.probe_file(members, tree, file))
}

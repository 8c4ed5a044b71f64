//! A snapshot that is being judged, or its baseline: the books that the selection has chosen.

use std::{cmp::Reverse, collections::BTreeMap};

use hashbrown::HashMap;
use memtrace_proto::{Domain, Frame, Snapshot, Usage};

use super::measure::{Books, Figure};
use crate::{
    model::{
        domain::primary_domain,
        frame::{self, base_name, is_python},
        own::{OwnCode, Rank},
        view::View,
    },
    transform::{
        digest::highest,
        error::{Error, Reason},
        filter::matcher,
        group::Group,
        selection::Selection,
    },
};

/// What is the same for a function in another run, folder or version: its name, and its file's.
pub type Function<'a> = (&'a str, Option<&'a str>);

pub fn function_of(frame: &Frame) -> Option<Function<'_>> {
    Some((frame.function.as_deref()?, frame.file.as_deref().map(base_name)))
}

/// A figure, and the stacks that it is of.
pub struct Measured<'a> {
    /// Index into [`Subject::books`].
    pub books: usize,
    pub usages: Vec<&'a Usage>,
    pub figure: Figure,
}

pub struct Subject<'a> {
    pub snapshot: &'a Snapshot,
    pub domain: &'a str,
    pub books: Vec<Books<'a>>,
    own: OwnCode,
    /// For each of the books, the usages that the patterns leave. `None` if there are no patterns.
    chosen: Option<Vec<Vec<&'a Usage>>>,
    /// For each of the books, the most that is in stacks which may have lost a matching frame.
    cut: Vec<u64>,
}

impl<'a> Subject<'a> {
    pub fn new(snapshot: &'a Snapshot, selection: &'a Selection) -> Result<Self, Error> {
        let all = || snapshot.processes.iter().flat_map(|it| &it.domains);
        let on_device = selection
            .device
            .as_ref()
            .and_then(|_| primary_domain(all().filter(|it| it.device == selection.device)));
        let domain = selection.domain.as_deref().or(on_device).unwrap_or("heap");
        let mut books = Vec::new();
        let mut places = HashMap::new();
        for (process_index, process) in (0u32..).zip(&snapshot.processes) {
            for (index, it) in (0u32..).zip(&process.domains) {
                if it.name == domain && (selection.device.is_none() || it.device == selection.device) {
                    places.insert((process_index, index), books.len());
                    books.push(Books::new(process, it));
                }
            }
        }
        for usage in &snapshot.usages {
            places
                .get(&(usage.process, usage.domain))
                .into_iter()
                .for_each(|&at| books[at].usages.push(usage));
        }

        let matches = selection.matching.as_ref().map(|pattern| matcher(snapshot, pattern));
        let excluded = selection.exclude.as_ref().map(|pattern| matcher(snapshot, pattern));
        let is_match = |usage: &Usage| matches.as_ref().is_none_or(|it| it(usage));
        let mut cut = vec![0; books.len()];
        if let Some(pattern) = &selection.matching {
            // A mistyped name must not pass.
            if !snapshot.usages.iter().any(is_match) {
                return Err(Reason::NoMatch(pattern.to_string()).into());
            }
            let is_of_python = snapshot.frames.iter().filter(|it| frame::matches(it, pattern)).all(is_python);
            let may_match = |usage: &&&Usage| {
                let stack = &snapshot.stacks[usage.stack as usize];
                !(stack.truncation.is_empty() || is_match(usage) || is_of_python && stack.python_whole)
            };
            let sum = |it: &Books| {
                it.usages.iter().filter(may_match).fold(0, |sum, it| highest(it).saturating_add(sum))
            };
            cut = books.iter().map(sum).collect();
        }
        let is_chosen = |usage: &&Usage| is_match(usage) && !excluded.as_ref().is_some_and(|it| it(usage));
        let chosen = |it: &Books<'a>| it.usages.iter().copied().filter(is_chosen).collect();
        let chosen = selection.has_pattern().then(|| books.iter().map(chosen).collect());
        Ok(Self { snapshot, domain, own: OwnCode::of(snapshot, &selection.own), books, chosen, cut })
    }

    pub fn has_pattern(&self) -> bool {
        self.chosen.is_some()
    }

    /// The chosen stacks' figure in the process where it is highest. Its upper bound holds for every process.
    pub fn measure(&self, view: View) -> Option<Measured<'a>> {
        let measure = |(at, books): (usize, &Books<'a>)| match &self.chosen {
            Some(chosen) => {
                let figure = books.of(&chosen[at], view);
                let at_most = figure
                    .at_most
                    .saturating_add(self.cut[at])
                    .min(books.total(view).at_most)
                    .max(figure.bytes);
                Measured { books: at, usages: chosen[at].clone(), figure: Figure { at_most, ..figure } }
            }
            None => Measured { books: at, usages: books.usages.clone(), figure: books.total(view) },
        };
        let mut largest = largest(self.books.iter().enumerate().map(measure))?;
        largest.figure.at_most = largest.figure.at_most.max(self.most_of_unlisted(view));
        Some(largest)
    }

    /// A bound on the figure of each of the ended processes that are no longer listed.
    pub fn most_of_unlisted(&self, view: View) -> u64 {
        let folded =
            self.snapshot.info.iter().flat_map(|it| &it.folded_domains).filter(|it| it.name == self.domain);
        let bound = |it: &Domain| match view.of(it.counters).bytes {
            // It is their sum, and the peak is the highest of theirs.
            live if view == View::Live => live.min(View::Peak.of(it.counters).bytes),
            bytes => bytes,
        };
        folded.map(bound).max().unwrap_or(0)
    }

    /// Each of the user's functions, with the usages that it is a caller in, by their books.
    pub fn functions(&self) -> BTreeMap<Function<'a>, Calls<'a>> {
        let Snapshot { frames, stacks, .. } = self.snapshot;
        let rank = (0..frames.len() as u32).map(|it| self.own.rank(it)).max().unwrap_or(Rank::Own);
        let mut functions = BTreeMap::<_, Calls>::new();
        for (at, books) in self.books.iter().enumerate() {
            for &usage in self.chosen.as_ref().map_or(&books.usages, |it| &it[at]) {
                let own =
                    stacks[usage.stack as usize].frames.iter().rev().filter(|&&it| self.own.rank(it) == rank);
                for (depth, function) in own.filter_map(|&it| function_of(&frames[it as usize])).enumerate() {
                    let calls =
                        functions.entry(function).or_insert_with(|| Calls { depth, usages: BTreeMap::new() });
                    calls.depth = calls.depth.min(depth);
                    let usages = calls.usages.entry(at).or_default();
                    // A function that calls itself counts once.
                    if usages.last().is_none_or(|&last| !std::ptr::eq(last, usage)) {
                        usages.push(usage);
                    }
                }
            }
        }
        functions
    }

    pub fn measure_calls(&self, calls: &Calls<'a>, view: View) -> Option<Measured<'a>> {
        largest(calls.usages.iter().map(|(&books, usages)| Measured {
            books,
            usages: usages.clone(),
            figure: self.books[books].of(usages, view),
        }))
    }

    /// What each own line has of a figure, the largest first.
    pub fn lines(&self, measured: &Measured) -> Vec<(Option<Frame>, u64)> {
        let mut lines = HashMap::<_, u64>::new();
        for usage in &measured.usages {
            if let bytes @ 1.. = self.books[measured.books].share(usage, measured.figure.when) {
                let sum = lines
                    .entry(self.own.line(&self.snapshot.stacks[usage.stack as usize].frames))
                    .or_default();
                *sum = sum.saturating_add(bytes);
            }
        }
        let mut by_key = HashMap::<_, u64>::new();
        for (line, bytes) in lines {
            let sum =
                by_key.entry(line.map(|it| Group::Own.key(&self.snapshot.frames[it as usize]))).or_default();
            *sum = sum.saturating_add(bytes);
        }
        let mut lines = Vec::from_iter(by_key);
        lines.sort_by_cached_key(|(line, bytes)| {
            (Reverse(*bytes), line.as_ref().map(|it| (it.function.clone(), it.line)))
        });
        lines
    }
}

/// Where one function is a caller.
pub struct Calls<'a> {
    /// How many of the user's frames lie outside it, at least.
    pub depth: usize,
    usages: BTreeMap<usize, Vec<&'a Usage>>,
}

impl Calls<'_> {
    /// A quick upper bound on its figure.
    pub fn ceiling(&self, view: View) -> u64 {
        let most =
            |usage: &Usage| if view == View::Peak { highest(usage) } else { view.of(usage.counters).bytes };
        self.usages
            .values()
            .map(|all| all.iter().fold(0, |sum, it| most(it).saturating_add(sum)))
            .max()
            .unwrap_or(0)
    }
}

fn largest<'a>(all: impl Iterator<Item = Measured<'a>>) -> Option<Measured<'a>> {
    all.reduce(|a, b| {
        let at_most = a.figure.at_most.max(b.figure.at_most);
        let larger =
            if (b.figure.bytes, b.figure.at_most) > (a.figure.bytes, a.figure.at_most) { b } else { a };
        Measured { figure: Figure { at_most, ..larger.figure }, ..larger }
    })
}

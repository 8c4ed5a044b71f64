//! The whole engine against a naive model, over random processes whose files are read with random delays.

use std::collections::BTreeMap;

use proptest::{prelude::*, sample::Index, test_runner::RngSeed};

use super::harness::*;

const LIBRARIES: [File; 3] = [PLUGIN, JEMALLOC, CUDART];

/// The waits of one run stay below the time after which the engine stops waiting for an answer.
const MAX_WAITS: u64 = 14;
const WAIT: u64 = SECOND * 6 / 10;

/// Chooses one of two call sites in one of the process's files.
#[derive(Clone, Copy, Debug)]
struct Site(Index, bool);

#[derive(Clone, Copy, Debug)]
enum Step {
    Fork,
    Vfork,
    Exec,
    Exit,
    /// Loads a library, or unloads it if it is loaded.
    Toggle(File),
    Malloc {
        site: Site,
        copied: bool,
        size: u64,
    },
    Free(Index),
    Realloc {
        site: Site,
        block: Index,
        moves: bool,
        size: Option<u64>,
    },
    Answer(Index),
    TimeOut(Index),
    StopWaiting,
    Wait,
}

fn step() -> impl Strategy<Value = Step> {
    let site = || any::<(Index, bool)>().prop_map(|(file, second)| Site(file, second));
    let size = || 1..100_u64;
    prop_oneof![
        3 => Just(Step::Fork),
        1 => Just(Step::Vfork),
        2 => Just(Step::Exec),
        2 => Just(Step::Exit),
        5 => prop::sample::select(&LIBRARIES[..]).prop_map(Step::Toggle),
        14 => (site(), any::<bool>(), size()).prop_map(|(site, copied, size)| Step::Malloc { site, copied, size }),
        6 => any::<Index>().prop_map(Step::Free),
        4 => (site(), any::<Index>(), any::<bool>(), prop::option::weighted(0.8, size()))
            .prop_map(|(site, block, moves, size)| Step::Realloc { site, block, moves, size }),
        8 => any::<Index>().prop_map(Step::Answer),
        3 => prop_oneof![4 => any::<Index>().prop_map(Step::TimeOut), 1 => Just(Step::StopWaiting)],
        3 => Just(Step::Wait),
    ]
}

type Frames = Vec<u64>;

/// The live, peak and allocated amounts.
type Figures = [Amount; 3];

/// One image's heap, with no shortcuts: it copies every block at each peak.
#[derive(Default)]
struct Heap {
    live: BTreeMap<u64, (Frames, u64)>,
    at_peak: Vec<(Frames, u64)>,
    allocated: Vec<(Frames, u64)>,
}

impl Heap {
    /// The lowest that is free, so that addresses are reused.
    fn free_address(&self) -> u64 {
        (1..).map(|slot| slot * 0x100).find(|address| !self.live.contains_key(address)).unwrap()
    }

    fn block(&self, index: Index) -> Option<u64> {
        self.live.keys().nth(index.index(self.live.len().max(1))).copied()
    }

    fn allocate(&mut self, frames: Frames, address: u64, size: u64) {
        self.allocated.push((frames.clone(), size));
        self.live.insert(address, (frames, size));
        if self.live.values().map(|it| it.1).sum::<u64>() >= self.at_peak.iter().map(|it| it.1).sum() {
            self.at_peak = self.live.values().cloned().collect();
        }
    }

    fn figures(&self, is_wanted: impl Fn(&Frames) -> bool) -> Figures {
        [&self.live.values().cloned().collect(), &self.at_peak, &self.allocated].map(|blocks| {
            let sizes = blocks.iter().filter(|(frames, _)| is_wanted(frames)).map(|&(_, size)| size);
            amount(sizes.clone().sum(), sizes.count() as u64)
        })
    }
}

#[derive(Clone)]
struct Running {
    process: Process,
    files: Vec<File>,
}

impl Running {
    fn frames(&self, Site(file, second): Site) -> Frames {
        vec![file.get(&self.files).at(0x1000 + u64::from(second)), START]
    }
}

/// Takes each step in the engine and in the model.
struct Run {
    harness: Harness,
    running: Vec<Running>,
    heaps: BTreeMap<ImageId, (Process, Heap)>,
    /// Whether reads can time out. Copied stacks would then be cut, so the kernel walks them all.
    times_out: bool,
    waits: u64,
}

impl Run {
    fn new(times_out: bool) -> Self {
        let mut run = Self {
            harness: Harness::new(),
            running: Vec::new(),
            heaps: BTreeMap::new(),
            times_out,
            waits: 0,
        };
        run.harness.stalls_everything = true;
        for tree in [TREE, OTHER_TREE] {
            let process = run.harness.launch(tree, HeapMode::Exact);
            run.start(process, vec![APP, LIBC]);
        }
        run
    }

    fn start(&mut self, process: Process, files: Vec<File>) {
        self.heaps.entry(process.books).or_insert((process, Heap::default()));
        self.running.push(Running { process, files });
    }

    fn take(&mut self, who: Index, step: Step) {
        let index = who.index(self.running.len());
        let running = self.running[index].clone();
        let process = running.process;
        let shares_memory = self.running.iter().filter(|it| it.process.books == process.books).count() > 1
            || process.books != process.image;
        let heap = &mut self.heaps.get_mut(&process.books).unwrap().1;
        let harness = &mut self.harness;
        let questions = harness.unanswered.len();
        match step {
            Step::Fork | Step::Vfork => {
                let child =
                    if let Step::Fork = step { harness.fork(process) } else { harness.vfork(process) };
                self.start(child, running.files);
            }
            Step::Exec => {
                let next = harness.exec_app(process);
                self.running.remove(index);
                self.start(next, vec![APP, LIBC]);
            }
            Step::Exit if self.running.len() > 1 => harness.exit(self.running.remove(index).process, 0),
            Step::Toggle(file) if !shares_memory && running.files.contains(&file) => {
                harness.unload(process, file);
                self.running[index].files.retain(|&other| other != file);
            }
            Step::Toggle(file) if !shares_memory => {
                harness.load(process, file);
                self.running[index].files.push(file);
            }
            Step::Malloc { site, copied, size } => {
                let frames = running.frames(site);
                let address = heap.free_address();
                let malloc = if copied && !self.times_out { Harness::malloc_copied } else { Harness::malloc };
                malloc(harness, process, &frames, address, size);
                heap.allocate(frames, address, size);
            }
            Step::Free(block) => {
                let Some(address) = heap.block(block) else { return };
                harness.free(process, address);
                heap.live.remove(&address);
            }
            Step::Realloc { site, block, moves, size } => {
                let Some(old) = heap.block(block) else { return };
                let frames = running.frames(site);
                let new = if moves { heap.free_address() } else { old };
                harness.realloc(process, &frames, old, size.map(|_| new), size.unwrap_or(u64::MAX));
                if let Some(size) = size {
                    heap.live.remove(&old);
                    heap.allocate(frames, new, size);
                }
            }
            Step::Answer(which) if questions > 0 => harness.answer(which.index(questions)),
            Step::TimeOut(which) if questions > 0 && self.times_out => {
                harness.time_out(which.index(questions))
            }
            Step::StopWaiting if self.times_out => harness.event(Event::StopWaiting),
            Step::Wait if self.waits < MAX_WAITS || self.times_out => {
                self.waits += 1;
                harness.wait(if self.times_out { 5 * WAIT } else { WAIT });
            }
            _ => {}
        }
    }

    /// Ends every process, lets every read finish, and waits for the files to be closed.
    fn finish(&mut self) {
        self.running.drain(..).for_each(|it| self.harness.exit(it.process, 0));
        self.harness.unstall();
        self.harness.wait(3 * SECOND);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_image_and_stack_has_the_models_figures_and_nothing_is_left_behind(
        times_out: bool,
        steps in prop::collection::vec((any::<Index>(), step()), 0..300),
    ) {
        let mut run = Run::new(times_out);
        steps.into_iter().for_each(|(who, step)| run.take(who, step));
        run.finish();

        let harness = &run.harness;
        for (process, heap) in run.heaps.values() {
            let total = harness.total(*process, Domain::Heap);
            prop_assert_eq!([total.live, total.peak, total.allocated], heap.figures(|_| true));
            for (frames, found) in harness.by_stack(*process, Domain::Heap) {
                prop_assert_eq!([found.live, found.peak, found.allocated], heap.figures(|it| *it == frames));
            }
            prop_assert!(times_out || harness.gaps(*process).is_empty(), "{:?}", harness.gaps(*process));
        }
        let counts = harness.engine.counts();
        prop_assert_eq!(counts.ended_processes, run.heaps.len() as u64);
        prop_assert_eq!([counts.running_processes, counts.live_blocks, counts.lost_events], [0; 3]);
        prop_assert!(!harness.engine.is_waiting() && harness.engine.parked_weight() == 0);
        prop_assert!(harness.seen.open.is_empty(), "{:?}", harness.seen.open);
        prop_assert_eq!(harness.engine.idle_files().count(), 0);
        for tree in [TREE, OTHER_TREE] {
            prop_assert_eq!(harness.seen.asked.iter().filter(|&&it| it == Asked::Release(tree)).count(), 1);
            prop_assert_eq!(harness.engine.files_in(tree).count(), 0);
        }
    }
}

//! Usages as a few lists of numbers, and back.
//!
//! Many stacks have the same figures, and neighbours were busy at about the same time. So the figures go in one list,
//! where they repeat, and the times in others, as small steps.

use std::slice;

use super::{MAX_VARIANTS, PIECE_SIZE, messages::Usages};
use crate::{Counters, Sample, Timeline, Usage};

const HAS_COUNTERS: u64 = 1;
const HAS_TIMELINE: u64 = 2;
const HAS_AGE: u64 = 4;
const HAS_SAMPLES: u64 = 8;

/// What a usage takes besides the numbers of its timeline and its text.
const USAGE_WEIGHT: u64 = 256;

/// The last value of each list of steps.
#[derive(Default)]
struct Last {
    stack: u64,
    first_start: u64,
    age: u64,
}

fn step_to(last: &mut u64, value: u64) -> i64 {
    value.wrapping_sub(std::mem::replace(last, value)) as i64
}

fn step_by(last: &mut u64, step: i64) -> u64 {
    *last = last.wrapping_add_signed(step);
    *last
}

/// Makes small steps of either sign small numbers.
fn zigzag(step: i64) -> u64 {
    ((step << 1) ^ (step >> 63)) as u64
}

fn unzigzag(number: u64) -> i64 {
    (number >> 1) as i64 ^ -((number & 1) as i64)
}

fn fields(counters: &mut Counters) -> [&mut u64; 9] {
    let Counters {
        live_bytes,
        live_count,
        peak_bytes,
        peak_count,
        allocated_bytes,
        allocated_count,
        temporary_bytes,
        temporary_count,
        failed_count,
    } = counters;
    [
        live_bytes,
        live_count,
        peak_bytes,
        peak_count,
        allocated_bytes,
        allocated_count,
        temporary_bytes,
        temporary_count,
        failed_count,
    ]
}

/// Fills one piece.
#[derive(Default)]
pub struct UsageWriter {
    pub piece: Usages,
    last: Last,
}

impl UsageWriter {
    pub fn add(
        &mut self,
        Usage { process, domain, stack, counters, timeline, kind, live_age_ns, samples }: &Usage,
    ) {
        let Usages { stack_steps, figures, start_steps, age_steps, kinds } = &mut self.piece;
        stack_steps.push(step_to(&mut self.last.stack, (*stack).into()));
        let kind = kinds.iter().position(|it| it == kind).unwrap_or_else(|| {
            kinds.push(kind.clone());
            kinds.len() - 1
        });
        let has = counters.map_or(0, |_| HAS_COUNTERS)
            | timeline.as_ref().map_or(0, |_| HAS_TIMELINE)
            | live_age_ns.map_or(0, |_| HAS_AGE)
            | if samples.is_empty() { 0 } else { HAS_SAMPLES };
        figures.extend([(*process).into(), (*domain).into(), kind as u64, has]);
        if let Some(mut counters) = *counters {
            figures.extend(fields(&mut counters).map(|field| *field));
        }
        if let Some(Timeline { interval_ns, start_ns, max_bytes, end_bytes }) = timeline {
            figures.extend([*interval_ns, start_ns.len() as u64]);
            for list in [max_bytes, end_bytes] {
                figures.push(list.len() as u64);
                figures.extend(list);
            }
            let mut last = self.last.first_start;
            start_steps.extend(start_ns.iter().map(|&start| step_to(&mut last, start)));
            self.last.first_start = start_ns.first().copied().unwrap_or(self.last.first_start);
        }
        age_steps.extend(live_age_ns.map(|age| step_to(&mut self.last.age, age)));
        figures.extend((!samples.is_empty()).then_some(samples.len() as u64));
        let mut last = [0; 10];
        for sample in samples {
            let counters = fields(&mut sample.counters.unwrap_or_default()).map(|field| *field);
            let numbers = [sample.moment.into()].into_iter().chain(counters);
            figures.extend(last.iter_mut().zip(numbers).map(|(last, number)| zigzag(step_to(last, number))));
        }
    }

    pub fn is_full(&self) -> bool {
        // Few numbers take more than five bytes, and most take one.
        let piece = &self.piece;
        3 * (piece.figures.len() + piece.start_steps.len()) >= PIECE_SIZE || piece.kinds.len() >= MAX_VARIANTS
    }
}

/// What is left of a piece's lists.
struct Reader<'a> {
    figures: &'a [u64],
    starts: &'a [i64],
    ages: slice::Iter<'a, i64>,
    kinds: &'a [String],
    last: Last,
}

impl Reader<'_> {
    fn number(&mut self) -> Option<u64> {
        self.figures.split_off_first().copied()
    }

    fn small<T: TryFrom<u64>>(&mut self) -> Option<T> {
        self.number()?.try_into().ok()
    }

    /// Reads the next one into `usage`, whose memory is reused.
    fn usage(&mut self, stack_step: i64, usage: &mut Usage) -> Option<()> {
        usage.stack = step_by(&mut self.last.stack, stack_step).try_into().ok()?;
        usage.process = self.small()?;
        usage.domain = self.small()?;
        usage.kind.clone_from(self.kinds.get(self.small::<usize>()?)?);
        let has = self.number()?;
        usage.counters = (has & HAS_COUNTERS != 0).then(Counters::default);
        for field in usage.counters.iter_mut().flat_map(fields) {
            *field = self.number()?;
        }
        match has & HAS_TIMELINE {
            0 => usage.timeline = None,
            _ => self.timeline(usage.timeline.get_or_insert_default())?,
        }
        usage.live_age_ns = match has & HAS_AGE {
            0 => None,
            _ => Some(step_by(&mut self.last.age, *self.ages.next()?)),
        };
        usage.samples.clear();
        let mut last = [0; 10];
        for _ in 0..if has & HAS_SAMPLES == 0 { 0 } else { self.number()? } {
            for last in &mut last {
                step_by(last, unzigzag(self.number()?));
            }
            let mut counters = Counters::default();
            fields(&mut counters).into_iter().zip(&last[1..]).for_each(|(field, number)| *field = *number);
            usage.samples.push(Sample { moment: last[0].try_into().ok()?, counters: Some(counters) });
        }
        Some(())
    }

    fn timeline(
        &mut self,
        Timeline { interval_ns, start_ns, max_bytes, end_bytes }: &mut Timeline,
    ) -> Option<()> {
        *interval_ns = self.number()?;
        let points: usize = self.small()?;
        let mut last = self.last.first_start;
        start_ns.clear();
        start_ns.extend(self.starts.split_off(..points)?.iter().map(|&step| step_by(&mut last, step)));
        self.last.first_start = start_ns.first().copied().unwrap_or(self.last.first_start);
        for list in [max_bytes, end_bytes] {
            let len: usize = self.small()?;
            self.figures.split_off(..len)?.clone_into(list);
        }
        Some(())
    }
}

impl Usages {
    /// About how much memory they take as messages, at most.
    pub fn weight(&self) -> u64 {
        let longest_kind = self.kinds.iter().map(String::len).max().unwrap_or(0) as u64;
        let numbers = (self.figures.len() + self.start_steps.len()) as u64;
        self.stack_steps.len() as u64 * (USAGE_WEIGHT + longest_kind) + 8 * numbers
    }

    /// Shows each as a message.
    pub fn for_each(&self, mut visit: impl FnMut(&Usage)) -> Result<(), &'static str> {
        let mut reader = Reader {
            figures: &self.figures,
            starts: &self.start_steps,
            ages: self.age_steps.iter(),
            kinds: &self.kinds,
            last: Last::default(),
        };
        let mut usage = Usage::default();
        for &step in &self.stack_steps {
            reader.usage(step, &mut usage).ok_or("the figures of a stack are incomplete")?;
            visit(&usage);
        }
        Ok(())
    }
}

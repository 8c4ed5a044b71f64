//! Putting the records of all CPUs in order of time.
//!
//! The order that matters is cause before effect: a free before the allocation that reuses its address, a fork
//! before the child's first call. A cause's record is always committed before its effect is stamped. So once we
//! hold all that was committed before some moment, we can pass on everything stamped before that moment. A
//! record that is stamped earlier and committed later has had no effects yet. No delay is needed.

use super::recorded::{Chunk, Streams};

/// Records as they came out of the rings.
#[derive(Default)]
pub struct Batch {
    /// Each record's length in bytes, then the record, whose first word is its time.
    words: Vec<u64>,
    /// What came out of the recorders' rings.
    pub chunks: Vec<Chunk>,
    /// Every record that was committed before this moment is in this batch or an earlier one.
    pub complete_until: u64,
}

impl Batch {
    pub fn with_capacity(bytes: u64) -> Self {
        Self { words: Vec::with_capacity(bytes as usize / 8), ..Self::default() }
    }

    pub fn push(&mut self, record: &[u8]) {
        let (whole, rest) = record.as_chunks::<8>();
        self.words.push(record.len() as u64);
        self.words.extend(whole.iter().map(|word| u64::from_ne_bytes(*word)));
        if !rest.is_empty() {
            let mut last = [0; 8];
            last[..rest.len()].copy_from_slice(rest);
            self.words.push(u64::from_ne_bytes(last));
        }
    }

    /// About how much memory it takes. An empty one counts too, or any number could pile up.
    pub fn weight(&self) -> usize {
        self.words.capacity() * 8 + 128 + self.weight_of_chunks()
    }

    pub fn weight_of_chunks(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.words.len() * 8 + 64).sum()
    }

    /// Each record with its time, in no particular order.
    pub fn records(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let mut rest = &self.words[..];
        std::iter::from_fn(move || {
            let (&len, after) = rest.split_first()?;
            let record;
            (record, rest) = after.split_at(len.div_ceil(8) as usize);
            Some((record.first().copied().unwrap_or(0), &bytemuck::cast_slice(record)[..len as usize]))
        })
    }
}

/// Holds back the records that are too new to be put in order.
#[derive(Default)]
pub struct Merge {
    held: Batch,
}

impl Merge {
    /// Passes on the records that are now known to be in order. They are aligned to eight bytes.
    pub fn feed(&mut self, batch: &Batch, mut record: impl FnMut(&[u8])) {
        let held = std::mem::take(&mut self.held);
        let mut records: Vec<_> = held.records().chain(batch.records()).collect();
        // Stable, since the pages of a stack share its time; and quick, since each ring is nearly in order.
        records.sort_by_key(|&(time, _)| time);
        let mut streams =
            Streams::new(&held.chunks, &batch.chunks, held.complete_until..batch.complete_until);
        for (time, bytes) in records {
            if time < batch.complete_until {
                streams.pass_on_before(bytes, &mut record);
                record(bytes);
            } else {
                self.held.push(bytes);
            }
        }
        streams.pass_on_all(batch.complete_until, &mut record);
        self.held.chunks = streams.into_rest();
        self.held.complete_until = batch.complete_until;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn feed(merge: &mut Merge, complete_until: u64, records: &[(u64, &str)]) -> String {
        let mut batch = Batch { complete_until, ..Batch::default() };
        for (time, text) in records {
            batch.push(&[&time.to_ne_bytes(), text.as_bytes()].concat());
        }
        let mut order = String::new();
        merge.feed(&batch, |record| order.push_str(str::from_utf8(&record[8..]).unwrap()));
        order
    }

    #[test]
    fn an_effect_waits_for_a_cause_that_another_ring_still_holds() {
        let mut merge = Merge::default();
        assert_eq!(feed(&mut merge, 10, &[(5, "b"), (12, "-reuse"), (3, "a")]), "ab");
        assert_eq!(feed(&mut merge, 10, &[]), "");
        assert_eq!(feed(&mut merge, 20, &[(11, "free")]), "free-reuse");
    }

    #[test]
    fn records_with_one_time_keep_their_order_across_batches() {
        let mut merge = Merge::default();
        assert_eq!(feed(&mut merge, 5, &[(7, "1"), (7, "2")]), "");
        assert_eq!(feed(&mut merge, 9, &[(7, "3"), (2, "late ")]), "late 123");
    }
}

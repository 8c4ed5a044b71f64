//! Reading PyTorch's totals for each GPU out of a process's memory.
//!
//! The variable `CUDACachingAllocator::allocator` points to an object that has a vector of allocators, one for each device,
//! and each of those has a `DeviceStats` near its start. Their offsets change from version to version, so both are
//! searched for, and only figures that add up are believed.

use std::{fs::File, ops::Range, os::unix::fs::FileExt};

use memtrace_core::{
    domain::{TorchTotals, Uuid},
    engine::TorchLookUp,
};

use crate::linux::{pool, process};

/// The object that has the vector takes 22 KiB, most of them in 67 tables of blocks.
const OBJECT_WORDS: usize = 4096;
/// A device's allocator takes 3 KiB.
const DEVICE_WORDS: usize = 512;
/// PyTorch numbers its devices with a signed byte.
const MAX_DEVICES: u64 = 128;
/// How many things that look like a vector are tried.
const MAX_VECTORS: usize = 32;

/// The words at which a `DeviceStats` may start. A mutex comes first, and in later versions a little more.
const STATS_AT: Range<usize> = 5..16;
/// A `StatArray` has the sum, the small blocks and the large ones, each as current, peak, allocated and freed.
const ARRAY_WORDS: usize = 12;
/// No block is smaller.
const SMALLEST_BLOCK: u64 = 512;
/// No GPU has this many bytes.
const TOO_MANY: u64 = 1 << 44;

/// Reads up to so many words at an address, and fewer where the memory ends.
trait Words: Fn(u64, usize) -> Vec<u64> {}
impl<F: Fn(u64, usize) -> Vec<u64>> Words for F {}

/// The present figure and the peak of a `StatArray`, if its parts make its sum.
fn figures(array: &[u64]) -> Option<(u64, u64)> {
    let [[current, peak, ..], small, large] = *array.as_chunks::<4>().0 else { return None };
    let adds_up = [0, 2, 3].into_iter().all(|at| array[at] == small[at].wrapping_add(large[at]));
    (adds_up && current <= peak && peak < TOO_MANY && small[0].max(large[0]) <= current)
        .then_some((current, peak))
}

/// The allocated and the reserved bytes, if `words` start with the `DeviceStats` of a device that has a segment.
fn device_stats(words: &[u64]) -> Option<(u64, u64)> {
    let array = |index: usize| figures(words.chunks_exact(ARRAY_WORDS).nth(index)?);
    let (blocks, _) = array(0)?;
    let (active_blocks, _) = array(2)?;
    let (allocated, _) = array(4)?;
    let (reserved, _) = array(5)?;
    // Until something is freed, the word before the true start passes for a device that has given everything back.
    let makes_sense = reserved >= 1 << 20
        && blocks <= active_blocks
        && (blocks == 0) == (allocated == 0)
        && (blocks * SMALLEST_BLOCK..=reserved).contains(&allocated);
    makes_sense.then_some((allocated, reserved))
}

/// From the `cudaDeviceProp` that recent versions keep just after a second count of the reserved bytes. It starts with a
/// name of 256 bytes and the UUID, and has the size of a warp at byte 308.
fn uuid_in(words: &[u64], reserved: u64) -> Option<Uuid> {
    words.windows(40).find_map(|window| {
        let (&before, properties) = window.split_first()?;
        let is_it =
            before == reserved && (properties[0] as u8).is_ascii_graphic() && properties[38] >> 32 == 32;
        let uuid = u128::from(properties[32]) | u128::from(properties[33]) << 64;
        (is_it && reserved > 0 && uuid != 0).then(|| uuid.to_le_bytes())
    })
}

fn device_totals(read: &impl Words, device: u32, address: u64) -> Option<TorchTotals> {
    let read_once = || {
        let words = read(address, DEVICE_WORDS);
        let mut found = STATS_AT.filter_map(|at| device_stats(words.get(at..)?));
        let (allocated, reserved) = found.next().filter(|_| found.next().is_none())?;
        Some(TorchTotals { device, allocated, reserved, uuid: uuid_in(&words, reserved) })
    };
    // A process that is changing them will report them itself.
    read_once().filter(|&first| read_once() == Some(first))
}

struct Found {
    /// The address of the vector's elements.
    vector: u64,
    /// Those elements: the addresses of the devices' allocators.
    allocators: Vec<u64>,
    /// Of the devices that have been used.
    totals: Vec<TorchTotals>,
}

fn search(read: &impl Words, variable: u64) -> Option<Found> {
    let object = read(*read(variable, 1).first()?, OBJECT_WORDS);
    let vectors = object.windows(3).filter_map(|window| {
        let [begin, end, capacity] = *window else { return None };
        let is_vector =
            begin % 8 == 0 && (begin..=capacity).contains(&end) && capacity - begin <= 8 * MAX_DEVICES;
        (is_vector && begin >= 4096 && end > begin).then(|| (begin, read(begin, (end - begin) as usize / 8)))
    });
    vectors.take(MAX_VECTORS).find_map(|(vector, allocators)| {
        let totals =
            (0..).zip(&allocators).filter_map(|(device, &address)| device_totals(read, device, address));
        let totals = Vec::from_iter(totals);
        (!totals.is_empty()).then_some(Found { vector, allocators, totals })
    })
}

fn memory_of(pid: u32) -> Option<impl Words> {
    let memory = File::open(format!("/proc/{pid}/mem")).ok()?;
    Some(move |address, count| {
        let mut words = vec![0_u64; count];
        let len = memory.read_at(bytemuck::cast_slice_mut(&mut words), address).unwrap_or(0);
        words.truncate(len / 8);
        words
    })
}

/// Empty if they can't be found, or are not the process's own.
pub fn torch_totals(TorchLookUp { pid, variables, .. }: TorchLookUp) -> Vec<TorchTotals> {
    let read = move || {
        let memory = memory_of(pid)?;
        let Found { vector, allocators, totals } = variables.iter().find_map(|&it| search(&memory, it))?;
        // A child that was forked from a process with a GPU, as a DataLoader's workers are, has a copy of its figures and
        // none of its memory. If its parent has gone, we can't tell.
        if process::has_only_forked(pid)? {
            let parent = process::parent(pid).filter(|&parent| process::has_same_program(pid, parent))?;
            // The parent's figures may be changing, but its vector is not.
            if memory_of(parent)?(vector, allocators.len()) == allocators {
                return None;
            }
        }
        Some(totals)
    };
    pool::call(process::subject(pid), read).ok().flatten().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const MIB: u64 = 1 << 20;
    const BASE: u64 = 0x10_0000;

    fn array(small: u64, large: u64) -> Vec<u64> {
        [small + large, small, large].into_iter().flat_map(|it| [it, it * 2, it * 3, it * 2]).collect()
    }

    /// The variable is the first word. Device 0 is unused, and device 1 has its statistics at word `at`.
    fn memory(at: usize) -> Vec<u64> {
        let address = |word: u64| BASE + 8 * word;
        let mut words = vec![0; 8192];
        words[0] = address(100);
        words[2900..2903].copy_from_slice(&[address(10), address(12), address(12)]);
        words[10..12].copy_from_slice(&[address(5000), address(6000)]);
        let stats = [(2, 3), (1, 2), (2, 4), (1, 0), (1024, 30 * MIB), (2 * MIB, 40 * MIB)];
        let stats = stats.map(|(small, large)| array(small, large)).concat();
        words[6000 + at..][..stats.len()].copy_from_slice(&stats);
        words
    }

    fn found(words: &[u64]) -> Vec<(u32, u64, u64)> {
        let read = |address: u64, count| {
            Vec::from_iter(words.iter().copied().skip((address.wrapping_sub(BASE) / 8) as usize).take(count))
        };
        let totals = search(&read, BASE).map(|it| it.totals).unwrap_or_default();
        totals.iter().map(|it| (it.device, it.allocated, it.reserved)).collect()
    }

    #[test]
    fn the_totals_are_found_wherever_a_version_has_them_but_only_if_they_add_up() {
        for at in STATS_AT {
            let mut words = memory(at);
            assert_eq!(found(&words), [(1, 30 * MIB + 1024, 42 * MIB)]);
            words[6000 + at + 4 * ARRAY_WORDS] += SMALLEST_BLOCK;
            assert_eq!(found(&words), []);
        }
    }

    #[test]
    fn they_are_found_before_anything_has_been_freed() {
        let mut words = memory(8);
        words[6008..][..6 * ARRAY_WORDS]
            .chunks_mut(4)
            .for_each(|it| it.copy_from_slice(&[it[0], it[0], it[0], 0]));
        assert_eq!(found(&words), [(1, 30 * MIB + 1024, 42 * MIB)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn one_damaged_word_gives_the_truth_or_nothing(
            at in prop_oneof![0..1_usize, 2900..2903_usize, 6000..6100_usize],
            word in prop_oneof![any::<u64>(), 0..4096_u64, Just(u64::MAX)],
        ) {
            let mut words = memory(5);
            words[at] = word;
            prop_assert!(found(&words).iter().all(|it| *it == (1, 30 * MIB + 1024, 42 * MIB)));
        }
    }
}

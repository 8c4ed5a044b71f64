//! The three formats of CPython's line tables.

/// The line of the instruction at byte `offset`, in the table of a code object of Python 3.`minor`.
pub fn line_at(minor: u8, table: &[u8], first_line: u32, offset: i32) -> Option<u32> {
    let Ok(offset) = u64::try_from(offset) else { return Some(first_line) };
    let line = match minor {
        ..=9 => Some(from_lnotab(table, first_line.into(), offset)),
        10 => from_ranges(table, first_line.into(), offset),
        _ => from_locations(table, first_line.into(), offset),
    };
    line?.try_into().ok()
}

/// Pairs of how far the offset and the line move before a new line starts.
fn from_lnotab(table: &[u8], mut line: i64, offset: u64) -> i64 {
    let mut start = 0;
    for &[bytes, lines] in table.as_chunks().0 {
        start += u64::from(bytes);
        if start > offset {
            break;
        }
        line += i64::from(lines as i8);
    }
    line
}

/// Pairs of a range's length and how far its line is from the last; -128 for a range with no line.
fn from_ranges(table: &[u8], mut line: i64, offset: u64) -> Option<i64> {
    let mut end = 0;
    for &[bytes, lines] in table.as_chunks().0 {
        let step = Some(i64::from(lines as i8)).filter(|&step| step != -128);
        end += u64::from(bytes);
        line += step.unwrap_or(0);
        if end > offset {
            return step.map(|_| line);
        }
    }
    None
}

/// Entries that each start with the only byte in them whose top bit is set. That byte has a form, and a length in
/// instructions. What follows is mostly columns.
fn from_locations(table: &[u8], mut line: i64, offset: u64) -> Option<i64> {
    let mut end = 0;
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let form = (entry[0] >> 3) & 15;
        line += match form {
            10..=12 => i64::from(form - 10),
            13 | 14 => signed_varint(&entry[1..]),
            _ => 0,
        };
        end += 2 * (u64::from(entry[0] & 7) + 1);
        if end > offset {
            return (form != 15).then_some(line);
        }
    }
    None
}

/// Six bits a byte, lowest first, while the seventh is set. The lowest bit of the result is its sign.
fn signed_varint(bytes: &[u8]) -> i64 {
    let len = bytes.iter().position(|byte| byte & 64 == 0).map_or(bytes.len(), |last| last + 1).min(6);
    let value = bytes[..len].iter().rev().fold(0, |value, byte| value << 6 | i64::from(byte & 63));
    if value & 1 == 0 { value >> 1 } else { -(value >> 1) }
}

#[cfg(test)]
mod tests {
    use std::{env, process::Command};

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// A version, a place, a first line, a table, and the lines that the interpreter gives for some offsets.
    type Sample = (u8, String, u32, Vec<u8>, Vec<(i32, Option<u32>)>);

    #[test]
    fn agrees_with_each_interpreter_over_its_standard_library() {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../tests/programs/line_tables.py");
        for python in env::split_paths(&env::var_os("MEMTRACE_TEST_PYTHONS").unwrap_or("python3".into())) {
            let output = Command::new(&python).arg(script).output();
            let output =
                output.unwrap_or_else(|error| panic!("this test needs {}: {error}", python.display()));
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            let mut checked = 0;
            for sample in serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Sample>() {
                let (minor, place, first_line, table, expected) = sample.unwrap();
                for (offset, line) in expected {
                    assert_eq!(
                        line_at(minor, &table, first_line, offset),
                        line,
                        "3.{minor}: {place}, at {offset}"
                    );
                    checked += 1;
                }
            }
            assert!(checked > 100_000, "{}: only {checked}", python.display());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_table_gives_the_first_line_before_the_start_and_none_far_beyond_the_end(table: Vec<u8>, first: u32) {
            for minor in 9..=11 {
                prop_assert_eq!(line_at(minor, &table, first, -1), Some(first));
                prop_assert!(line_at(minor, &table, first, i32::MAX).is_none() || minor == 9);
            }
        }
    }
}

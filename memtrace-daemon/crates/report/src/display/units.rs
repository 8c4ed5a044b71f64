//! Numbers as people read them.

use std::time::Duration;

/// A size to three significant digits, in binary units: `1.50 MiB`.
pub fn bytes(bytes: u64) -> String {
    let mut value = bytes as f64;
    for unit in ["B", "KiB", "MiB", "GiB", "TiB", "PiB"] {
        if value < 999.5 {
            let decimals = if unit == "B" || value >= 99.95 {
                0
            } else if value >= 9.995 {
                1
            } else {
                2
            };
            return format!("{value:.decimals$} {unit}");
        }
        value /= 1024.0;
    }
    format!("{value:.2} EiB")
}

/// A change in size: `+1.50 MiB`, `-20 B` or `0 B`.
pub fn signed_bytes(change: i64) -> String {
    let sign = match change {
        ..0 => "-",
        0 => "",
        1.. => "+",
    };
    format!("{sign}{}", bytes(change.unsigned_abs()))
}

/// Puts `~` before a figure if it is an estimate.
pub fn mark_estimate(estimated: bool, figure: String) -> String {
    if estimated { format!("~{figure}") } else { figure }
}

/// A number with commas between thousands: `12,345`.
pub fn number(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", self::number(number / 1000), number % 1000),
    }
}

/// A number with its noun: `1 block` or `2,000 blocks`.
pub fn count(count: u64, one: &str, many: &str) -> String {
    format!("{} {}", number(count), if count == 1 { one } else { many })
}

/// A duration: `2.5s`, or `1m 30s` from a minute on.
pub fn duration(nanoseconds: u64) -> String {
    match Duration::from_nanos(nanoseconds) {
        short if short.as_secs() < 60 => format!("{:.1}s", short.as_secs_f64()),
        long => humantime::format_duration(Duration::from_secs(long.as_secs())).to_string(),
    }
}

/// The same to the millisecond: `2.25s` or `1m 30s 40ms`.
pub fn precise_duration(nanoseconds: u64) -> String {
    match (nanoseconds.saturating_add(500_000)) / 1_000_000 {
        millis @ ..60_000 => format!("{}s", millis as f64 / 1000.0),
        millis => humantime::format_duration(Duration::from_millis(millis)).to_string(),
    }
}

/// An estimate of overhead. Once tracing takes most of the time, the rest is too small to measure.
pub fn percentage(percent: f64) -> String {
    if percent > 100.0 { "over 100%".into() } else { format!("~{percent:.1}%") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_to_three_digits() {
        let shown = [0, 999, 1000, 10_235, 102_350, 1 << 30, u64::MAX].map(bytes);
        assert_eq!(shown, ["0 B", "999 B", "0.98 KiB", "10.0 KiB", "100 KiB", "1.00 GiB", "16.00 EiB"]);
        assert_eq!([0, 999, 1000, 12_000_345].map(number), ["0", "999", "1,000", "12,000,345"]);
    }
}

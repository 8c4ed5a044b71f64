//! A leak under a slow sawtooth, such as a garbage collector's: both the peaks and the troughs keep rising.

use super::{Curve, MIN_GROWING_NS, Rise, Shape, Trend, median, median_rate};

const MIN_TEETH: usize = 5;

/// An interval in which much was freed.
struct Fall {
    time: f64,
    peak: f64,
    /// What was live at the interval's end, which includes the start of the next tooth.
    trough: f64,
}

impl Curve {
    fn falls(&self) -> Vec<Fall> {
        let pairs = self.points.windows(2).filter(|pair| pair[1].end < pair[0].end);
        let mut falls = Vec::from_iter(pairs.map(|pair| Fall {
            time: pair[1].time,
            peak: pair[1].max.max(pair[0].end),
            trough: pair[1].end,
        }));
        let usual = median(falls.iter().map(|it| it.peak - it.trough).collect());
        falls.retain(|it| it.peak - it.trough >= usual / 3.0);
        falls
    }

    pub(super) fn rising_teeth(&self) -> Option<Trend> {
        let falls = self.falls();
        let [first, .., last] = &falls[..] else { return None };
        let lasted = last.time - first.time;
        if falls.len() < MIN_TEETH || lasted < MIN_GROWING_NS {
            return None;
        }
        let rate_of = |falls: &[Fall]| {
            median_rate(&Vec::from_iter(falls.iter().map(|it| Rise { time: it.time, floor: it.peak })))
        };
        let lowest = |falls: &[Fall]| falls.iter().map(|it| it.trough).fold(f64::INFINITY, f64::min);
        // The peaks are exact, so they give the rate. Batches that get larger raise them too, but leave the troughs.
        let rate = rate_of(&falls);
        let growth = rate * lasted;
        let (early, late) = falls.split_at(falls.len() / 2);
        let period = lasted / (falls.len() - 1) as f64;
        let began = first.time - period;
        let is_leak = falls.windows(3).all(|three| three[2].peak > three[0].peak)
            && growth >= median(falls.iter().map(|it| it.peak - it.trough).collect()) / 2.0
            && lowest(late) - lowest(early) >= growth / 3.0
            && rate_of(late) >= rate / 2.0
            && self.to - last.time <= 2.5 * period;
        let span = self.span_from(began);
        (is_leak && rate > 0.0).then(|| Trend {
            shape: if self.is_long(began) { Shape::Steady } else { Shape::Recent },
            doubles: false,
            bytes_per_minute: rate * 60e9,
            grown_bytes: (rate * span.duration_ns() as f64).min(last.peak) as u64,
            span,
        })
    }
}

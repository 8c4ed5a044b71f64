//! Collecting the figures of one scrape, which prometheus-client then writes out.
//!
//! The figures are read afresh for each scrape, so its registry holds constants and lives for one request.

use std::fmt;

use memtrace_report::printable;
use prometheus_client::{
    encoding::{EncodeMetric, MetricEncoder, prometheus_text},
    metrics::{MetricType, TypedMetric, counter::ConstCounter, gauge::ConstGauge},
    registry::{Metric, Registry},
};

/// The labels of one series.
#[derive(Clone, Debug, Default)]
pub struct Labels(Vec<(&'static str, String)>);

impl Labels {
    /// Adds a label, unless `value` is empty.
    pub fn with(mut self, name: &'static str, value: &str) -> Self {
        if !value.is_empty() {
            // A traced process chooses some values. The library escapes only quotes, backslashes and newlines, and
            // would pass other control characters on to the operator's terminal.
            self.0.push((name, printable(value).into()));
        }
        self
    }
}

/// The series of one metric. Unlike the library's `Family`, it keeps them in order.
#[derive(Debug)]
struct Series<M>(Vec<(Labels, M)>);

impl<M: EncodeMetric + TypedMetric> EncodeMetric for Series<M> {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        self.0.iter().try_for_each(|(labels, value)| value.encode(encoder.encode_family(&labels.0)?))
    }

    fn metric_type(&self) -> MetricType {
        M::TYPE
    }
}

/// Each name gets the prefix `memtrace_`, a counter's the suffix `_total`, and each help text a full stop.
pub struct Scrape(Registry);

impl Scrape {
    pub fn new() -> Self {
        Self(Registry::with_prefix("memtrace"))
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, ConstGauge::new(value));
    }

    pub fn ratio(&mut self, name: &str, help: &str, value: f64) {
        self.0.register(name, help, ConstGauge::new(value));
    }

    pub fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, ConstCounter::new(value));
    }

    pub fn gauges(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, u64)>) {
        self.add(name, help, series.into_iter().map(|(labels, value)| (labels, ConstGauge::new(value))));
    }

    pub fn counters(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, u64)>) {
        self.add(name, help, series.into_iter().map(|(labels, value)| (labels, ConstCounter::new(value))));
    }

    /// A metric with no series is left out.
    fn add<M: Metric + TypedMetric>(
        &mut self,
        name: &str,
        help: &str,
        series: impl Iterator<Item = (Labels, M)>,
    ) {
        let series = Vec::from_iter(series);
        if !series.is_empty() {
            self.0.register(name, help, Series(series));
        }
    }

    /// Prometheus's own text format, and not OpenMetrics: every scraper reads it, and promtool can check it.
    pub fn encode(&self) -> Result<String, fmt::Error> {
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.0).map(|()| text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_the_text_format_that_scrapers_know() {
        let mut scrape = Scrape::new();
        let labels = |pid| Labels::default().with("pid", pid).with("unit", "").with("name", "a");
        scrape.gauges("live_bytes", "Live", [(labels("9"), u64::MAX), (labels("7"), 0)]);
        scrape.gauges("unused", "Left out", []);
        scrape.counters("allocated_bytes", "Allocated", [(labels("9"), 5)]);
        scrape.counter("events", "Events", 3);
        scrape.ratio("overhead_ratio", "Overhead", 0.25);
        let expected = r#"# HELP memtrace_live_bytes Live.
# TYPE memtrace_live_bytes gauge
memtrace_live_bytes{pid="9",name="a"} 18446744073709551615
memtrace_live_bytes{pid="7",name="a"} 0
# HELP memtrace_allocated_bytes_total Allocated.
# TYPE memtrace_allocated_bytes_total counter
memtrace_allocated_bytes_total{pid="9",name="a"} 5
# HELP memtrace_events_total Events.
# TYPE memtrace_events_total counter
memtrace_events_total 3
# HELP memtrace_overhead_ratio Overhead.
# TYPE memtrace_overhead_ratio gauge
memtrace_overhead_ratio 0.25
"#;
        assert_eq!(scrape.encode().unwrap(), expected);
        assert_eq!(prometheus_text::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8");
    }

    #[test]
    fn a_label_cannot_end_its_series_or_reach_a_terminal() {
        let mut scrape = Scrape::new();
        scrape.gauges("x", "X", [(Labels::default().with("name", "a\"} 1\nb\\c\x1b"), 2)]);
        let text = scrape.encode().unwrap();
        assert_eq!(Vec::from_iter(text.lines().skip(2)), [r#"memtrace_x{name="a\"} 1\\nb\\c\\u{1b}"} 2"#]);
    }
}

//! Histograms of durations in microseconds. Their size does not depend on how many durations they hold.

use std::time::Duration;

pub type Histogram = hdrhistogram::Histogram<u64>;

/// Returns a histogram with three significant digits, for a run's main figures.
pub fn precise() -> Histogram {
    with_digits(3)
}

/// Returns a smaller histogram with two significant digits.
pub fn coarse() -> Histogram {
    with_digits(2)
}

#[expect(clippy::unwrap_used, reason = "it fails only for more than 5 digits")]
fn with_digits(significant_digits: u8) -> Histogram {
    Histogram::new(significant_digits).unwrap()
}

pub fn record(histogram: &mut Histogram, duration: Duration) {
    // The histogram grows to fit the value, so there is no error to handle.
    let _ = histogram.record(duration.as_micros() as u64);
}

/// Returns the duration at a percentile, in milliseconds.
pub fn millis_at(histogram: &Histogram, percentile: f64) -> f64 {
    histogram.value_at_percentile(percentile) as f64 / 1000.0
}

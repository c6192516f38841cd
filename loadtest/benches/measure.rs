//! Helpers that size, time and judge the benchmarks.

use std::sync::LazyLock;
use std::time::Instant;

pub const MIB: f64 = (1 << 20) as f64;

/// Returns whether `--tiny` was given. A tiny run only shows that the benchmarks work, so it misses no target.
pub fn is_tiny() -> bool {
    static IS_TINY: LazyLock<bool> = LazyLock::new(|| std::env::args().any(|argument| argument == "--tiny"));
    *IS_TINY
}

/// Chooses between the values for a full run and for a tiny run.
pub fn sized(full: usize, tiny: usize) -> usize {
    if is_tiny() { tiny } else { full }
}

/// Runs `work`, and returns how many seconds it took.
pub fn time_seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Measures two subjects in alternation, so that a drift in the machine's speed affects both alike. Returns the median
/// of each. Where the subjects are close, [`median_round`] is steadier.
pub fn medians_in_turns<T>(rounds: usize, first: &T, second: &T, measure: impl Fn(&T) -> f64) -> (f64, f64) {
    let mut first_values = Vec::new();
    let mut second_values = Vec::new();
    for _ in 0..rounds {
        first_values.push(measure(first));
        second_values.push(measure(second));
    }
    (median(first_values), median(second_values))
}

/// Measures two subjects in each round, and returns the figures of the round whose ratio is the median. This suits
/// subjects that differ by less than the machine's speed does from one round to the next.
pub fn median_round<T>(rounds: usize, first: &T, second: &T, measure: impl Fn(&T) -> f64) -> (f64, f64) {
    let mut pairs = Vec::new();
    for round in 0..rounds {
        // The order changes, so that neither subject always pays for what the other has left behind.
        pairs.push(if round % 2 == 0 {
            (measure(first), measure(second))
        } else {
            let second_value = measure(second);
            (measure(first), second_value)
        });
    }
    median_pair(pairs)
}

/// Returns the pair whose ratio is the median.
pub fn median_pair(mut pairs: Vec<(f64, f64)>) -> (f64, f64) {
    pairs.sort_by(|one, other| (one.0 / one.1).total_cmp(&(other.0 / other.1)));
    pairs[pairs.len() / 2]
}

/// The bound that a ratio must keep.
#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

/// A measured value, with a label that says whose it is.
pub struct Figure<'a>(pub &'a str, pub f64);

/// Prints two figures and the ratio of the first to the second. Returns whether that ratio meets the target.
pub fn check_ratio(title: &str, unit: &str, first: Figure, second: Figure, bound: Target) -> bool {
    let Figure(first_label, first) = first;
    let Figure(second_label, second) = second;
    let ratio = first / second;
    let (is_met, target) = match bound {
        Target::AtLeast(bound) => (ratio >= bound, format!("at least {bound}")),
        Target::AtMost(bound) => (ratio <= bound, format!("at most {bound}")),
    };

    crate::chart::add_bar(title, if let Target::AtLeast(_) = bound { ratio } else { 1.0 / ratio });

    let digits = if first.min(second) < 100.0 { 2 } else { 0 };
    let verdict = if is_met || is_tiny() { "" } else { "  MISSED" };
    println!(
        "{title}: {first_label} {first:.digits$} {unit}, {second_label} {second:.digits$} {unit}: {ratio:.2} times \
         ({target}){verdict}"
    );
    is_met
}

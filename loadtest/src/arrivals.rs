//! The kinds of load, and the times at which their requests are due.
//!
//! In an open loop, requests are due at fixed times, however slowly the server answers. In a closed loop, each caller
//! waits for its answer before it calls again.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use humantime::format_duration;
use serde::Deserialize;

// How the requests of a rate are spread over time. The doc comments are shown in the command's help.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Shape {
    /// Evenly
    Constant,
    /// At random, as independent callers come
    Poisson,
    /// From nothing up to the rate
    Ramp,
}

/// How much load a run applies, and when.
#[derive(Debug, Clone)]
pub enum Load {
    /// An open loop of this many requests a second.
    Rate(f64, Shape),
    /// An open loop of `count` requests at once, repeated if `every` is set.
    Burst { count: u32, every: Option<Duration> },
    /// An open loop with these sorted times, counted from the run's start.
    Replay(Arc<[Duration]>),
    /// A closed loop, in which `think` is a caller's mean pause between calls.
    Closed { callers: u32, think: Option<Duration> },
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rate(rate, Shape::Constant) => write!(f, "{rate} a second"),
            Self::Rate(rate, Shape::Poisson) => write!(f, "{rate} a second, at random"),
            Self::Rate(rate, Shape::Ramp) => write!(f, "rising to {rate} a second"),
            Self::Burst { count, every: None } => write!(f, "{count} at once"),
            Self::Burst { count, every: Some(every) } => {
                write!(f, "{count} at once, every {}", format_duration(*every))
            }
            Self::Replay(times) => {
                write!(f, "a replay of {} arrivals in {:.1?}", times.len(), times.last().unwrap_or(&Duration::ZERO))
            }
            Self::Closed { callers, think } => {
                write!(f, "{callers} {}", if *callers == 1 { "caller" } else { "callers" })?;
                if let Some(think) = think {
                    write!(f, ", thinking for about {}", format_duration(*think))?;
                }
                Ok(())
            }
        }
    }
}

impl Load {
    pub fn is_closed_loop(&self) -> bool {
        matches!(self, Self::Closed { .. })
    }

    /// Returns the times at which requests are due, in order, counted from the run's start. A closed loop has none.
    pub fn due_times(self, duration: Duration) -> impl Iterator<Item = Duration> + Send {
        let end = duration.as_secs_f64();
        let mut last_arrival = 0.0;
        let seconds = (0_u64..).map_while(move |number| match &self {
            Self::Rate(rate, Shape::Constant) => Some(number as f64 / rate),
            Self::Rate(rate, Shape::Poisson) => {
                let exponential_gap = -(1.0 - rand::random::<f64>()).ln() / rate;
                last_arrival += exponential_gap;
                Some(last_arrival)
            }
            // By time t, a ramp has made rate * t² / (2 * end) requests. This is that formula solved for t.
            Self::Rate(rate, Shape::Ramp) => Some((2.0 * end * number as f64 / rate).sqrt()),
            Self::Burst { count, every } => {
                let burst_number = number / u64::from(*count);
                // Without `every`, the second burst would be due just as the run ends, so there is only one.
                Some(burst_number as f64 * every.unwrap_or(duration).as_secs_f64())
            }
            Self::Replay(times) => times.get(number as usize).map(Duration::as_secs_f64),
            Self::Closed { .. } => None,
        });
        seconds.take_while(move |&seconds| seconds < end).map(Duration::from_secs_f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns how many requests are due in each half of a 10-second run.
    fn counts_by_half(load: Load) -> [usize; 2] {
        let times: Vec<_> = load.due_times(Duration::from_secs(10)).collect();
        assert!(times.is_sorted());
        let first_half = times.partition_point(|time| time.as_secs() < 5);
        [first_half, times.len() - first_half]
    }

    #[test]
    fn a_constant_rate_is_spread_evenly() {
        assert_eq!(counts_by_half(Load::Rate(100.0, Shape::Constant)), [500, 500]);
    }

    #[test]
    fn a_ramp_rises_linearly_to_its_rate() {
        assert_eq!(counts_by_half(Load::Rate(100.0, Shape::Ramp)), [125, 375]);
    }

    #[test]
    fn a_burst_repeats_only_if_it_has_an_interval() {
        assert_eq!(counts_by_half(Load::Burst { count: 7, every: None }), [7, 0]);
        assert_eq!(counts_by_half(Load::Burst { count: 7, every: Some(Duration::from_secs(4)) }), [14, 7]);
    }

    #[test]
    fn poisson_arrivals_have_exponential_gaps() {
        let times: Vec<_> = Load::Rate(10_000.0, Shape::Poisson).due_times(Duration::from_secs(10)).collect();
        let mean_gap = Duration::from_micros(100);
        let long_gaps = times.windows(2).filter(|pair| pair[1] - pair[0] > mean_gap).count();

        // A share of 1/e of the gaps is longer than the mean. The margins are ten standard deviations.
        assert!(times.len().abs_diff(100_000) < 3200, "{}", times.len());
        assert!(long_gaps.abs_diff(36_788) < 1600, "{long_gaps}");
    }
}

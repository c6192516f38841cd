//! Parses and checks thresholds: rules such as `p99<50ms`, which decide the command's exit code.

use std::str::FromStr;

use serde::Deserialize;

use crate::failure::WRONG_ANSWER;
use crate::report::{Latency, Run, Verdict};

/// The values of `Hearth-Start`. A rule such as `wake.p50<1s` is about the requests with one of them.
const STARTS: [&str; 6] = ["reuse", "warm", "restore", "boot", "resume", "wake"];

/// A bound on one metric of a run.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Threshold {
    /// The rule as the report shows it, in lower case and without spaces.
    rule: String,
    metric: Metric,
    operator: Operator,
    /// The bound, in the metric's unit.
    bound: f64,
}

/// What a threshold is about.
#[derive(Debug, Clone)]
enum Metric {
    /// A statistic in milliseconds, of the requests with this `Hearth-Start`, or else of all requests.
    Latency {
        start: Option<String>,
        statistic: fn(&Latency) -> f64,
    },
    ErrorCount,
    ErrorPercent,
    Rate,
}

#[derive(Debug, Clone, Copy)]
enum Operator {
    Below,
    AtMost,
    Above,
    AtLeast,
}

impl Threshold {
    /// Parses a rule of the form NAME OPERATOR NUMBER UNIT, which is in lower case and has no spaces.
    fn parse(rule: &str) -> Option<Self> {
        let (name, rest) = rule.split_at(rule.find(['<', '>'])?);
        let (operator, quantity) = Operator::split_from(rest)?;
        let number_length = quantity.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(quantity.len());
        let (number, unit) = quantity.split_at(number_length);

        let (metric, scale) = match (name, unit) {
            ("errors", "") => (Metric::ErrorCount, 1.0),
            ("errors", "%") => (Metric::ErrorPercent, 1.0),
            ("rate", "" | "/s") => (Metric::Rate, 1.0),
            (_, "us" | "µs") => (Metric::parse_latency(name)?, 0.001),
            (_, "ms") => (Metric::parse_latency(name)?, 1.0),
            (_, "s") => (Metric::parse_latency(name)?, 1000.0),
            _ => return None,
        };
        Some(Self { rule: rule.into(), metric, operator, bound: number.parse::<f64>().ok()? * scale })
    }

    fn check(&self, run: &Run) -> Verdict {
        let found = self.metric.measure(run);
        let holds = found.is_some_and(|value| self.operator.holds(value, self.bound));
        Verdict { rule: self.rule.clone(), found, unit: self.metric.unit().into(), holds }
    }
}

impl FromStr for Threshold {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rule = text.split_whitespace().collect::<String>().to_lowercase();
        Self::parse(&rule).ok_or_else(|| {
            format!(
                "{text:?} is not a threshold, such as 'p99<50ms', 'wake.p50<1s', 'errors<1%' or 'rate>100' (in quotes, \
                 for the shell); latencies are mean, p50, p90, p95, p99, p999 and max, and starts are {}",
                STARTS.join(", ")
            )
        })
    }
}

impl TryFrom<String> for Threshold {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl Metric {
    /// Parses a name such as `p99` or `wake.p50`.
    fn parse_latency(name: &str) -> Option<Self> {
        let (start, statistic_name) = match name.split_once('.') {
            Some((start, rest)) if STARTS.contains(&start) => (Some(start.into()), rest),
            _ => (None, name),
        };
        let statistic: fn(&Latency) -> f64 = match statistic_name {
            "mean" => |latency| latency.mean,
            "p50" => |latency| latency.p50,
            "p90" => |latency| latency.p90,
            "p95" => |latency| latency.p95,
            "p99" => |latency| latency.p99,
            "p999" | "p99.9" => |latency| latency.p999,
            "max" => |latency| latency.max,
            _ => return None,
        };
        Some(Self::Latency { start, statistic })
    }

    /// Returns the metric's value in a run, or `None` if the run had no request to take a latency from.
    fn measure(&self, run: &Run) -> Option<f64> {
        match self {
            Self::Latency { start: None, .. } if run.all.requests == 0 => None,
            Self::Latency { start: None, statistic } => Some(statistic(&run.all.latency_ms)),
            Self::Latency { start: Some(start), statistic } => Some(statistic(&run.by_start.get(start)?.latency_ms)),
            Self::ErrorCount => Some(run.errors as f64),
            Self::ErrorPercent => Some(run.error_percent()),
            Self::Rate => Some(run.rate),
        }
    }

    /// Returns the text that follows a value of this metric in a report.
    fn unit(&self) -> &'static str {
        match self {
            Self::Latency { .. } => " ms",
            Self::ErrorCount => "",
            Self::ErrorPercent => "%",
            Self::Rate => "/s",
        }
    }
}

impl Operator {
    /// Splits the operator from the start of `text`.
    fn split_from(text: &str) -> Option<(Self, &str)> {
        let operators = [("<=", Self::AtMost), (">=", Self::AtLeast), ("<", Self::Below), (">", Self::Above)];
        operators.into_iter().find_map(|(symbol, operator)| Some((operator, text.strip_prefix(symbol)?)))
    }

    fn holds(self, value: f64, bound: f64) -> bool {
        match self {
            Self::Below => value < bound,
            Self::AtMost => value <= bound,
            Self::Above => value > bound,
            Self::AtLeast => value >= bound,
        }
    }
}

/// Checks a run against the user's thresholds, and adds a failed verdict for each built-in rule that the run breaks.
pub fn check_all(thresholds: &[Threshold], run: &Run) -> Vec<Verdict> {
    let mut verdicts: Vec<_> = thresholds.iter().map(|threshold| threshold.check(run)).collect();
    let failed = |rule: &str, count: u64| Verdict {
        rule: rule.into(),
        found: Some(count as f64),
        unit: String::new(),
        holds: false,
    };

    let has_rule_on_errors =
        thresholds.iter().any(|threshold| matches!(threshold.metric, Metric::ErrorCount | Metric::ErrorPercent));
    if run.errors > 0 && !has_rule_on_errors {
        verdicts.push(failed("no errors", run.errors));
    }
    if let Some(wrong_answers) = run.by_error.get(WRONG_ANSWER) {
        verdicts.push(failed("no wrong answers", wrong_answers.group.requests));
    }
    if run.all.requests == 0 {
        verdicts.push(failed("some requests", 0));
    }
    verdicts
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::failure::Failure;
    use crate::record::Recorder;

    const SECOND: Duration = Duration::from_secs(1);

    /// Returns a run with 99 successes that took from 1 to 99 ms, of which the slowest 9 were wakes, and one timeout.
    fn sample_run() -> Recorder {
        let mut recorder = Recorder::new(SECOND);
        for millis in 1..100 {
            let start = if millis > 90 { "wake" } else { "reuse" };
            recorder.record_request(SECOND, Duration::from_millis(millis), Ok(Some(start.into())));
        }
        recorder.record_request(SECOND, SECOND, Err(Failure::new("timeout", "")));
        recorder
    }

    /// Checks a run against comma-separated rules, and returns the rules that fail in the same form.
    fn failed_rules(recorder: &Recorder, rules: &str) -> String {
        let thresholds: Vec<_> = rules.split(',').map(|rule| rule.parse().unwrap()).collect();
        let verdicts = check_all(&thresholds, &recorder.finish("", String::new(), SECOND));
        let failed: Vec<_> =
            verdicts.into_iter().filter(|verdict| !verdict.holds).map(|verdict| verdict.rule).collect();
        failed.join(",")
    }

    #[test]
    fn a_rule_holds_if_its_metric_is_within_the_bound() {
        assert_eq!(failed_rules(&sample_run(), "P50 < 51ms,p99.9>0.9s,wake.p50>90000us,errors<=1%,rate>=99"), "");
    }

    #[test]
    fn a_rule_fails_if_its_metric_is_out_of_bounds_or_missing() {
        let rules = "p50<49ms,reuse.max>91ms,boot.p50<1s,errors<1,rate>99";
        assert_eq!(failed_rules(&sample_run(), rules), rules);
    }

    #[test]
    fn any_error_fails_a_run_with_no_rule_on_errors() {
        assert_eq!(failed_rules(&sample_run(), "p50<1s"), "no errors");
    }

    #[test]
    fn no_rule_excuses_a_wrong_answer() {
        let mut run = sample_run();
        run.record_request(SECOND, SECOND, Err(Failure::new(WRONG_ANSWER, "")));
        assert_eq!(failed_rules(&run, "errors<50%"), "no wrong answers");
    }

    #[test]
    fn a_run_without_requests_fails() {
        assert_eq!(failed_rules(&Recorder::new(SECOND), "errors<1"), "some requests");
    }

    #[test]
    fn malformed_rules_are_refused() {
        for rule in ["p99", "p99<50", "p42<1s", "cold.p50<1s", "errors<1s", "rate>", "<", "p99<é"] {
            assert!(rule.parse::<Threshold>().is_err(), "{rule}");
        }
    }
}

//! Rules such as `p99<50ms`, which decide the exit code.

use std::str::FromStr;

use serde::Deserialize;

use crate::record::WRONG_ANSWER;
use crate::report::{Latency, Run, Verdict};

const STARTS: [&str; 6] = ["reuse", "warm", "restore", "boot", "resume", "wake"];

#[derive(Debug, Clone)]
enum Figure {
    /// In milliseconds, of all requests or of those with one `Hearth-Start`.
    Latency(Option<String>, fn(&Latency) -> f64),
    Errors,
    ErrorPercent,
    Rate,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Threshold {
    rule: String,
    figure: Figure,
    is_upper: bool,
    is_inclusive: bool,
    bound: f64,
}

fn latency(name: &str) -> Option<fn(&Latency) -> f64> {
    Some(match name {
        "mean" => |it| it.mean,
        "p50" => |it| it.p50,
        "p90" => |it| it.p90,
        "p95" => |it| it.p95,
        "p99" => |it| it.p99,
        "p999" | "p99.9" => |it| it.p999,
        "max" => |it| it.max,
        _ => return None,
    })
}

impl FromStr for Threshold {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rule = text.split_whitespace().collect::<String>().to_lowercase();
        let read = || {
            let (name, rest) = rule.split_at(rule.find(['<', '>'])?);
            let value = rest[1..].strip_prefix('=').unwrap_or(&rest[1..]);
            let (number, unit) =
                value.split_at(value.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(value.len()));
            let (start, of_start) = name.split_once('.').filter(|(start, _)| STARTS.contains(start)).unzip();
            let timing =
                |scale| Some((Figure::Latency(start.map(Into::into), latency(of_start.unwrap_or(name))?), scale));
            let (figure, scale) = match (name, unit) {
                ("errors", "") => (Figure::Errors, 1.0),
                ("errors", "%") => (Figure::ErrorPercent, 1.0),
                ("rate", "" | "/s") => (Figure::Rate, 1.0),
                (_, "us" | "µs") => timing(0.001)?,
                (_, "ms") => timing(1.0)?,
                (_, "s") => timing(1000.0)?,
                _ => return None,
            };
            let is_upper = rest.starts_with('<');
            let is_inclusive = rest[1..].starts_with('=');
            Some(Self {
                rule: rule.clone(),
                figure,
                is_upper,
                is_inclusive,
                bound: number.parse::<f64>().ok()? * scale,
            })
        };
        read().ok_or_else(|| {
            format!("{text:?} is not a threshold, such as 'p99<50ms', 'wake.p50<1s', 'errors<1%' or 'rate>100' (in quotes, for the shell); latencies are mean, p50, p90, p95, p99, p999 and max, and starts are {}", STARTS.join(", "))
        })
    }
}

impl TryFrom<String> for Threshold {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// Any error fails a run that has no rule on errors. A wrong answer fails any run, and so does having no request.
pub fn judge(thresholds: &[Threshold], run: &Run) -> Vec<Verdict> {
    let verdict = |threshold: &Threshold| {
        let found = match &threshold.figure {
            Figure::Latency(None, of) => (run.all.requests > 0).then(|| of(&run.all.latency_ms)),
            Figure::Latency(Some(start), of) => run.by_start.get(start).map(|group| of(&group.latency_ms)),
            Figure::Errors => Some(run.errors as f64),
            Figure::ErrorPercent => Some(100.0 * run.errors as f64 / run.all.requests.max(1) as f64),
            Figure::Rate => Some(run.rate),
        };
        let Threshold { is_upper, is_inclusive, bound, .. } = *threshold;
        let holds = found.is_some_and(|found| if found == bound { is_inclusive } else { (found < bound) == is_upper });
        let unit = match threshold.figure {
            Figure::Latency(..) => " ms",
            Figure::Errors => "",
            Figure::ErrorPercent => "%",
            Figure::Rate => "/s",
        };
        Verdict { rule: threshold.rule.clone(), found, unit: unit.into(), holds }
    };
    let allows_errors =
        thresholds.iter().any(|threshold| matches!(threshold.figure, Figure::Errors | Figure::ErrorPercent));
    let wrong = run.by_error.get(WRONG_ANSWER).map_or(0, |errors| errors.group.requests);
    let unasked = [("no errors", if allows_errors { 0 } else { run.errors }), ("no wrong answers", wrong)].into_iter();
    let unasked =
        unasked.filter(|(_, count)| *count > 0).chain((run.all.requests == 0).then_some(("some requests", 0)));
    let broken = |(rule, count): (&str, u64)| Verdict {
        rule: rule.into(),
        found: Some(count as f64),
        unit: String::new(),
        holds: false,
    };
    thresholds.iter().map(verdict).chain(unasked.map(broken)).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::record::{Failure, Recorder};

    #[test]
    fn rules_hold_or_fail_by_their_figure_and_no_rule_excuses_a_wrong_answer() {
        let mut recorder = Recorder::new(Duration::from_secs(1));
        let second = Duration::from_secs(1);
        for millis in 1..100 {
            recorder.note(
                second,
                Duration::from_millis(millis),
                Ok(Some(if millis > 90 { "wake" } else { "reuse" }.into())),
            );
        }
        recorder.note(second, second, Err(Failure::new("timeout", "")));
        let failed = |recorder: &Recorder, rules: &str| {
            let rules: Vec<_> = rules.split(',').map(|rule| rule.parse().unwrap()).collect();
            let verdicts = judge(&rules, &recorder.finish("", String::new(), second));
            verdicts
                .into_iter()
                .filter(|verdict| !verdict.holds)
                .map(|verdict| verdict.rule)
                .collect::<Vec<_>>()
                .join(",")
        };
        assert_eq!(failed(&recorder, "P50 < 51ms,p99.9>0.9s,wake.p50>90000us,errors<=1%,rate>=99"), "");
        let broken = "p50<49ms,reuse.max>91ms,boot.p50<1s,errors<1,rate>99";
        assert_eq!(failed(&recorder, broken), broken);
        assert_eq!(failed(&recorder, "p50<1s"), "no errors");
        recorder.note(second, second, Err(Failure::new(WRONG_ANSWER, "")));
        assert_eq!(failed(&recorder, "errors<50%"), "no wrong answers");
        assert_eq!(failed(&Recorder::new(second), "errors<1"), "some requests");
        for wrong in ["p99", "p99<50", "p42<1s", "cold.p50<1s", "errors<1s", "rate>", "<", "p99<é"] {
            assert!(wrong.parse::<Threshold>().is_err(), "{wrong}");
        }
    }
}

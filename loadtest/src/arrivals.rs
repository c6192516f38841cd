//! When requests are due.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use humantime::format_duration;
use serde::Deserialize;

const MAX_REPLAY_SECONDS: f64 = 86_400.0;
const MAX_TITLE_ROWS: usize = 10;
const TIME_COLUMNS: [&str; 5] = ["time", "timestamp", "arrival", "offset", "seconds"];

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

#[derive(Debug, Clone)]
pub enum Load {
    Rate(f64, Shape),
    Burst { count: u32, every: Option<Duration> },
    Replay(Arc<[Duration]>),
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
                think.iter().try_for_each(|think| write!(f, ", thinking for about {}", format_duration(*think)))
            }
        }
    }
}

impl Load {
    /// From the start, in order. A closed loop has none.
    pub fn times(self, duration: Duration) -> impl Iterator<Item = Duration> + Send {
        let end = duration.as_secs_f64();
        let mut last = 0.0;
        let seconds = (0_u64..).map_while(move |number| match &self {
            Self::Rate(rate, Shape::Constant) => Some(number as f64 / rate),
            Self::Rate(rate, Shape::Poisson) => {
                last -= (1.0 - rand::random::<f64>()).ln() / rate;
                Some(last)
            }
            Self::Rate(rate, Shape::Ramp) => Some((2.0 * end * number as f64 / rate).sqrt()),
            Self::Burst { count, every } => {
                Some((number / u64::from(*count)) as f64 * every.unwrap_or(duration).as_secs_f64())
            }
            Self::Replay(times) => times.get(number as usize).map(Duration::as_secs_f64),
            Self::Closed { .. } => None,
        });
        seconds.take_while(move |&seconds| seconds < end).map(Duration::from_secs_f64)
    }
}

/// Only differences matter, so one without a zone counts as UTC.
fn seconds_in_date(cell: &str) -> Option<f64> {
    let civil = || cell.parse::<jiff::civil::DateTime>().ok()?.in_tz("UTC").ok().map(|time| time.timestamp());
    cell.contains(':').then(|| cell.parse().ok().or_else(civil))?.map(|time| time.as_microsecond() as f64 / 1e6)
}

/// Seconds, or a date and a time. A count since 1970 that is too large for seconds is in a finer unit.
fn seconds_in(cell: &str) -> Option<f64> {
    let number = cell.replace(',', ".").parse().ok().filter(|seconds: &f64| seconds.is_finite());
    let since_1970 =
        |number: f64| [1e3, 1e6, 1e9].map(|unit| number / unit).into_iter().find(|it| (1e9..1e10).contains(it));
    number.map(|number| since_1970(number).unwrap_or(number)).or_else(|| seconds_in_date(cell))
}

/// Times are in the column that is named so, or else in the first with dates, or else in the first. They may be in any
/// order.
pub fn from_csv(text: &str, speed: f64) -> anyhow::Result<Vec<Duration>> {
    let last_line = text.lines().rfind(|line| !line.trim().is_empty() && !line.starts_with("# ")).unwrap_or_default();
    let delimiter = [b'\t', b';'].into_iter().find(|&byte| last_line.contains(char::from(byte))).unwrap_or(b',');
    let mut reader = csv::ReaderBuilder::new();
    reader.has_headers(false).flexible(true).trim(csv::Trim::All).delimiter(delimiter);
    let is_empty = |row: &csv::StringRecord| row.iter().all(str::is_empty) || row[0].starts_with("# ");
    let rows = || reader.from_reader(text.as_bytes()).into_records().filter(|row| !row.as_ref().is_ok_and(is_empty));
    let named = |row: &csv::StringRecord| row.iter().position(|name| TIME_COLUMNS.contains(&&*name.to_lowercase()));
    // A spreadsheet may have titles above its headings.
    let heading = rows().take(MAX_TITLE_ROWS).zip(1..).find_map(|(row, count)| Some((count, named(&row.ok()?)?)));
    let is_word = |cell: &str| cell.starts_with(|c: char| !c.is_ascii_digit()) && seconds_in(cell).is_none();
    let has_heading =
        rows().flatten().next().is_some_and(|row| row.iter().all(|cell| cell.is_empty() || is_word(cell)));
    let skipped = heading.map_or(has_heading.into(), |(skipped, _)| skipped);
    let dated = || rows().flatten().nth(skipped)?.iter().position(|cell| seconds_in_date(cell).is_some());
    let column = heading.map(|(_, column)| column).or_else(dated).unwrap_or(0);
    let mut seconds = Vec::new();
    let headings = skipped.checked_sub(1).and_then(|at| rows().flatten().nth(at)).unwrap_or_default();
    let days = headings.iter().position(|name| name.eq_ignore_ascii_case("date")).filter(|&days| days != column);
    for row in rows().skip(skipped) {
        let row = row?;
        let cell = row.get(column).unwrap_or_default();
        let line = row.position().map_or(0, |at| at.line());
        // Beneath a single heading, a comma is a decimal one.
        let cell = if headings.len() == 1 && row.len() == 2 { format!("{cell}.{}", &row[1]) } else { cell.into() };
        let on_its_day = || seconds_in_date(&format!("{} {cell}", row.get(days?)?));
        let start: String = cell.chars().take(40).collect();
        seconds.push(seconds_in(&cell).or_else(on_its_day).with_context(|| {
            format!("line {line}: {start:?} is not seconds or a time such as 2030-01-31T12:00:00.5Z; give those in a column named `time`")
        })?);
    }
    seconds.sort_by(f64::total_cmp);
    let (first, last) = seconds.first().copied().zip(seconds.last().copied()).context("it holds no times")?;
    ensure!(
        (last - first) / speed <= MAX_REPLAY_SECONDS,
        "it would take over a day; raise --speed (to 1000, if its times are milliseconds)"
    );
    Ok(seconds.iter().map(|time| Duration::from_secs_f64((time - first) / speed)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_shape_has_its_count_in_each_half() {
        let halves = |load: Load| {
            let times: Vec<_> = load.times(Duration::from_secs(10)).collect();
            assert!(times.is_sorted());
            let first = times.partition_point(|time| time.as_secs() < 5);
            [first, times.len() - first]
        };
        assert_eq!(halves(Load::Rate(100.0, Shape::Constant)), [500, 500]);
        assert_eq!(halves(Load::Rate(100.0, Shape::Ramp)), [125, 375]);
        assert_eq!(halves(Load::Burst { count: 7, every: None }), [7, 0]);
        assert_eq!(halves(Load::Burst { count: 7, every: Some(Duration::from_secs(4)) }), [14, 7]);
        // Of Poisson gaps, 1/e are longer than their mean. The margins are ten standard deviations.
        let times: Vec<_> = Load::Rate(10_000.0, Shape::Poisson).times(Duration::from_secs(10)).collect();
        let long = times.windows(2).filter(|pair| pair[1] - pair[0] > Duration::from_micros(100)).count();
        assert!(times.len().abs_diff(100_000) < 3200 && long.abs_diff(36_788) < 1600, "{} {long}", times.len());
    }

    #[test]
    fn a_trace_means_the_same_however_it_was_exported() {
        for text in [
            "0\n0.5\n3",
            "time\n0\n0,5\n3",
            "ts\n1900000000000\n1900000000500\n1900000003000",
            "id,created_at\n1,2030-01-31T12:00:00Z\n2,2030-01-31T12:00:00.5Z\n3,2030-01-31T12:00:03Z",
            "date,time\n2030-01-31,23:59:59\n2030-01-31,23:59:59.5\n2030-02-01,00:00:02",
            "# a note\nTime,path\n\n13,/a\n10,\"/b,c\"\n10.5,/d\n,\n",
            "sep=;\nA title\nid;timestamp\n1;1900000000\n2;1900000000,5\n3;1900000003\n",
            "when\tpath\n2030-01-31T12:00:00Z\t/\n2030-01-31T13:00:00.5+01:00\t/\n2030-01-31 12:00:03\t/",
        ] {
            assert_eq!(from_csv(text, 2.0).unwrap(), [0, 250, 1500].map(Duration::from_millis), "{text}");
        }
        for (text, cause) in [
            ("time\n1\n#N/A", "line 3: \"#N/A\""),
            ("1/31/2030 12:00\n1", "line 1"),
            ("time\n", "no times"),
            ("0\n1e300", "over a day"),
        ] {
            assert!(from_csv(text, 1.0).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}

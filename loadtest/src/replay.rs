//! Reads the arrival times for `--replay` from a CSV file. The file may be a bare list of seconds, or an export from a
//! log system or a spreadsheet, so its layout is worked out from its content.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use csv::StringRecord;

const MAX_REPLAY_SECONDS: f64 = 86_400.0;
/// How many rows are searched for the headings. A spreadsheet may have titles above them.
const MAX_ROWS_TO_HEADINGS: usize = 10;
const TIME_HEADINGS: [&str; 5] = ["time", "timestamp", "arrival", "offset", "seconds"];
const COMMENT_PREFIX: &str = "# ";
/// The Unix times of the years 2001 to 2286, in seconds.
const PLAUSIBLE_UNIX_SECONDS: Range<f64> = 1e9..1e10;
const MAX_QUOTED_CHARS: usize = 40;

/// Returns the times in a CSV file, sorted, counted from the earliest, and divided by `speed`.
pub fn parse_arrivals(text: &str, speed: f64) -> anyhow::Result<Vec<Duration>> {
    let table = Table::new(text);
    let layout = Layout::detect(&table);
    let mut seconds = Vec::new();
    for row in table.rows().skip(layout.heading_rows) {
        seconds.push(layout.seconds_of(&row?)?);
    }
    seconds.sort_by(f64::total_cmp);

    let Some(&first) = seconds.first() else { bail!("it holds no times") };
    let last = seconds[seconds.len() - 1];
    ensure!(
        (last - first) / speed <= MAX_REPLAY_SECONDS,
        "it would take over a day; raise --speed (to 1000, if its times are milliseconds)"
    );
    Ok(seconds.iter().map(|time| Duration::from_secs_f64((time - first) / speed)).collect())
}

/// A CSV text, with its delimiter.
struct Table<'a> {
    text: &'a str,
    delimiter: u8,
}

impl<'a> Table<'a> {
    /// Takes the delimiter from the last row, because the first rows may be titles.
    fn new(text: &'a str) -> Self {
        let is_row = |line: &&str| !line.trim().is_empty() && !line.starts_with(COMMENT_PREFIX);
        let last_row = text.lines().rfind(is_row).unwrap_or_default();
        let delimiter = [b'\t', b';'].into_iter().find(|&byte| last_row.contains(char::from(byte))).unwrap_or(b',');
        Self { text, delimiter }
    }

    /// Returns the rows that are neither blank nor comments.
    fn rows(&self) -> impl Iterator<Item = csv::Result<StringRecord>> {
        let reader = csv::ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .trim(csv::Trim::All)
            .delimiter(self.delimiter)
            .from_reader(self.text.as_bytes());
        let is_ignored = |row: &StringRecord| row.iter().all(str::is_empty) || row[0].starts_with(COMMENT_PREFIX);
        reader.into_records().filter(move |row| !row.as_ref().is_ok_and(is_ignored))
    }

    fn row(&self, index: usize) -> Option<StringRecord> {
        self.rows().flatten().nth(index)
    }
}

/// Where the times are in a table.
struct Layout {
    /// The number of rows of titles and headings that come before the data.
    heading_rows: usize,
    time_column: usize,
    /// The column of dates, for times that give only the time of day.
    date_column: Option<usize>,
    /// Whether the row of headings has only one cell, so that a comma in the data is a decimal comma.
    has_single_heading: bool,
}

impl Layout {
    /// Chooses the column with a heading such as `time`, or else the first that holds dates, or else the first.
    fn detect(table: &Table) -> Self {
        for (index, row) in table.rows().flatten().take(MAX_ROWS_TO_HEADINGS).enumerate() {
            if let Some(column) = row.iter().position(|cell| TIME_HEADINGS.contains(&cell.to_lowercase().as_str())) {
                return Self::new(index + 1, &row, column);
            }
        }

        let headings = table.row(0).filter(|row| row.iter().all(could_be_heading));
        let heading_rows = if headings.is_some() { 1 } else { 0 };
        let first_data_row = table.row(heading_rows).unwrap_or_default();
        let time_column = first_data_row.iter().position(|cell| parse_date_time(cell).is_some()).unwrap_or(0);
        Self::new(heading_rows, &headings.unwrap_or_default(), time_column)
    }

    fn new(heading_rows: usize, headings: &StringRecord, time_column: usize) -> Self {
        let date_column = headings.iter().position(|heading| heading.eq_ignore_ascii_case("date"));
        Self {
            heading_rows,
            time_column,
            date_column: date_column.filter(|&column| column != time_column),
            has_single_heading: headings.len() == 1,
        }
    }

    /// Returns a data row's time, in seconds from an arbitrary origin.
    fn seconds_of(&self, row: &StringRecord) -> anyhow::Result<f64> {
        let mut cell = row.get(self.time_column).unwrap_or_default().to_owned();
        // Two cells beneath a single heading are one number with a decimal comma.
        if self.has_single_heading && row.len() == 2 {
            cell = format!("{cell}.{}", &row[1]);
        }

        let with_date_column = || {
            let date = row.get(self.date_column?)?;
            parse_date_time(&format!("{date} {cell}"))
        };
        parse_time(&cell).or_else(with_date_column).with_context(|| {
            let line = row.position().map_or(0, |position| position.line());
            let quoted: String = cell.chars().take(MAX_QUOTED_CHARS).collect();
            format!(
                "line {line}: {quoted:?} is not seconds or a time such as 2030-01-31T12:00:00.5Z; give those in a \
                 column named `time`"
            )
        })
    }
}

fn could_be_heading(cell: &str) -> bool {
    !cell.starts_with(|first: char| first.is_ascii_digit()) && parse_time(cell).is_none()
}

/// Parses a number of seconds, a Unix time in any usual unit, or a date with a time. Returns seconds.
fn parse_time(cell: &str) -> Option<f64> {
    let number = match cell.replace(',', ".").parse::<f64>() {
        Ok(number) if number.is_finite() => number,
        _ => return parse_date_time(cell),
    };
    // A number that is a plausible Unix time in milliseconds, microseconds or nanoseconds is taken as one.
    for units_per_second in [1e3, 1e6, 1e9] {
        let seconds = number / units_per_second;
        if PLAUSIBLE_UNIX_SECONDS.contains(&seconds) {
            return Some(seconds);
        }
    }
    Some(number)
}

/// Parses a date with a time into Unix seconds. Only differences matter, so a time without a zone counts as UTC.
fn parse_date_time(cell: &str) -> Option<f64> {
    // A date alone would parse as its midnight.
    if !cell.contains(':') {
        return None;
    }
    let timestamp = match cell.parse::<jiff::Timestamp>() {
        Ok(timestamp) => timestamp,
        Err(_) => cell.parse::<jiff::civil::DateTime>().ok()?.in_tz("UTC").ok()?.timestamp(),
    };
    Some(timestamp.as_microsecond() as f64 / 1e6)
}

#[cfg(test)]
mod tests {
    use super::*;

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
            assert_eq!(parse_arrivals(text, 2.0).unwrap(), [0, 250, 1500].map(Duration::from_millis), "{text}");
        }
    }

    #[test]
    fn an_unusable_trace_is_refused_with_the_cause() {
        for (text, cause) in [
            ("time\n1\n#N/A", "line 3: \"#N/A\""),
            ("1/31/2030 12:00\n1", "line 1"),
            ("time\n", "no times"),
            ("0\n1e300", "over a day"),
        ] {
            assert!(parse_arrivals(text, 1.0).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}

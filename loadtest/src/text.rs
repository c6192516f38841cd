//! Renders results as text for a terminal. The HTML page shows the same headline, rows and notes.

use crate::report::{Group, Report, Run, Verdict};

pub const HEADINGS: [&str; 6] = ["", "requests", "p50", "p90", "p99", "max"];

/// A line that follows a run's table.
pub struct Note {
    pub text: String,
    pub is_failed_threshold: bool,
}

/// Renders each run of a report as a headline, a table and notes.
pub fn summary(report: &Report) -> String {
    let mut sections = Vec::new();
    for run in &report.runs {
        let mut section = format!("{}: {}\n  {}\n{}", run.name, headline(run), run.target, table(HEADINGS, rows(run)));
        for note in notes(run) {
            section += &format!("  {}\n", note.text);
        }
        sections.push(section);
    }
    sections.push(format!("{}.\n", origin(report)));
    sections.join("\n")
}

/// Formats a number of milliseconds with about three significant digits.
pub fn format_millis(millis: f64) -> String {
    match millis {
        ..10.0 => format!("{millis:.2} ms"),
        ..100.0 => format!("{millis:.1} ms"),
        ..1000.0 => format!("{millis:.0} ms"),
        _ => format!("{:.2} s", millis / 1000.0),
    }
}

pub fn headline(run: &Run) -> String {
    let duration = format_millis(run.seconds * 1000.0);
    format!("{}, for {duration}: {:.1} successes a second, {} errors", run.load, run.rate, run.errors)
}

/// Says when and by which version a report was made.
pub fn origin(report: &Report) -> String {
    if report.began.is_empty() {
        return "Measured at an unknown time".into();
    }
    format!("Measured at {} by Hearth {}", report.began, report.version)
}

/// Returns the rows beneath `HEADINGS`: one for the whole run, one for each `Hearth-Start`, and one for each error
/// code.
pub fn rows(run: &Run) -> Vec<[String; 6]> {
    let mut rows = vec![row("all".into(), &run.all)];
    for (start, group) in &run.by_start {
        rows.push(row(format!("start: {start}"), group));
    }
    for (code, errors) in &run.by_error {
        rows.push(row(format!("error: {code}"), &errors.group));
    }
    rows
}

fn row(name: String, group: &Group) -> [String; 6] {
    let latency = group.latency_ms;
    [
        name,
        group.requests.to_string(),
        format_millis(latency.p50),
        format_millis(latency.p90),
        format_millis(latency.p99),
        format_millis(latency.max),
    ]
}

/// Returns an example of each error, then the warnings, and then the verdict on each threshold.
pub fn notes(run: &Run) -> Vec<Note> {
    let mut notes = Vec::new();
    for (code, errors) in &run.by_error {
        let example = errors.example.replace('\n', " ");
        notes.push(Note { text: format!("{code}: {example}"), is_failed_threshold: false });
    }
    for warning in &run.warnings {
        notes.push(Note { text: format!("warning: {warning}"), is_failed_threshold: false });
    }
    for verdict in &run.thresholds {
        notes.push(Note { text: describe_verdict(verdict), is_failed_threshold: !verdict.holds });
    }
    notes
}

fn describe_verdict(verdict: &Verdict) -> String {
    let result = if verdict.holds { "ok" } else { "FAILED" };
    let found = match verdict.found {
        Some(value) => format!("{}{}", (value * 100.0).round() / 100.0, verdict.unit),
        None => "no such request".into(),
    };
    format!("{result}: {} (found {found})", verdict.rule)
}

/// Lays out a table. The first column is aligned to the left, and the rest to the right.
pub fn table<const N: usize>(headings: [&str; N], mut rows: Vec<[String; N]>) -> String {
    rows.insert(0, headings.map(String::from));
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));

    let mut text = String::new();
    for row in &rows {
        for (column, cell) in row.iter().enumerate() {
            let width = widths[column];
            text += &if column == 0 { format!("  {cell:width$}") } else { format!("  {cell:>width$}") };
        }
        text.push('\n');
    }
    text
}

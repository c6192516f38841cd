//! Renders the differences between two reports, for `--compare` and `--baseline`.

use crate::report::{Group, Report, Run};
use crate::text::{format_millis, table};

pub const HEADINGS: [&str; 4] = ["", "before", "after", "change"];

type Row = [String; 4];

/// Returns the index in `before` of each run's counterpart, in the order of the runs of `after`. Runs are paired by name,
/// unless each report has only one.
pub fn pair_runs(before: &Report, after: &Report) -> Vec<Option<usize>> {
    if before.runs.len() == 1 && after.runs.len() == 1 {
        return vec![Some(0)];
    }
    let mut pairs = Vec::new();
    for run in &after.runs {
        let is_counterpart = |&index: &usize| before.runs[index].name == run.name && !pairs.contains(&Some(index));
        pairs.push((0..before.runs.len()).find(is_counterpart));
    }
    pairs
}

/// Compares the runs of two reports.
pub fn comparison(before: &Report, after: &Report) -> String {
    let pairs = pair_runs(before, after);
    let mut sections = Vec::new();
    for (run, &counterpart) in after.runs.iter().zip(&pairs) {
        sections.push(match counterpart {
            Some(index) => compare_runs(&before.runs[index], run),
            None => format!("{}: only after\n", run.name),
        });
    }
    for (index, run) in before.runs.iter().enumerate() {
        if !pairs.contains(&Some(index)) {
            sections.push(format!("{}: only before\n", run.name));
        }
    }
    sections.join("\n")
}

/// Returns the rows beneath `HEADINGS`.
pub fn rows(before: &Run, after: &Run) -> Vec<Row> {
    let mut rows = vec![
        row("requests", before.all.requests as f64, after.all.requests as f64, |count| count.to_string()),
        row("successes a second", before.rate, after.rate, |rate| format!("{rate:.1}")),
        row("errors", before.error_percent(), after.error_percent(), |percent| format!("{percent:.2}%")),
    ];
    rows.extend(latency_rows("", &before.all, &after.all));
    for (start, group_after) in &after.by_start {
        if let Some(group_before) = before.by_start.get(start) {
            rows.extend(latency_rows(&format!("{start} "), group_before, group_after));
        }
    }
    rows
}

fn compare_runs(before: &Run, after: &Run) -> String {
    let mut text = format!("{}\n{}", title(before, after), table(HEADINGS, rows(before, after)));
    for (when, run) in [("before", before), ("after", after)] {
        for warning in &run.warnings {
            text += &format!("  warning, {when}: {warning}\n");
        }
    }
    text
}

/// Names both runs, and says if their loads differ.
pub fn title(before: &Run, after: &Run) -> String {
    let name =
        if before.name == after.name { after.name.clone() } else { format!("{}, then {}", before.name, after.name) };
    if before.load == after.load {
        format!("{name}: {}", after.load)
    } else {
        format!("{name}: the loads differ: {}, then {}", before.load, after.load)
    }
}

/// Returns the rows that compare two groups' latencies, or none if either group is empty.
fn latency_rows(prefix: &str, before: &Group, after: &Group) -> Vec<Row> {
    if before.requests == 0 || after.requests == 0 {
        return Vec::new();
    }
    let before = before.latency_ms;
    let after = after.latency_ms;
    vec![
        row(&format!("{prefix}p50"), before.p50, after.p50, format_millis),
        row(&format!("{prefix}p99"), before.p99, after.p99, format_millis),
        row(&format!("{prefix}max"), before.max, after.max, format_millis),
    ]
}

/// Returns a row with both values and the change in percent, which is left empty if `before` is 0.
fn row(name: &str, before: f64, after: f64, format_value: fn(f64) -> String) -> Row {
    let change = if before > 0.0 { format!("{:+.1}%", 100.0 * (after / before - 1.0)) } else { String::new() };
    [name.into(), format_value(before), format_value(after), change]
}

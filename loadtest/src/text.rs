//! Results for a terminal.

use crate::report::{Group, Report, Run};

pub fn time(millis: f64) -> String {
    match millis {
        ..10.0 => format!("{millis:.2} ms"),
        ..100.0 => format!("{millis:.1} ms"),
        ..1000.0 => format!("{millis:.0} ms"),
        _ => format!("{:.2} s", millis / 1000.0),
    }
}

pub const HEADINGS: [&str; 6] = ["", "requests", "p50", "p90", "p99", "max"];

/// The whole run, each `Hearth-Start`, and each error code.
pub fn rows(run: &Run) -> Vec<[String; 6]> {
    let row = |name: String, group: &Group| {
        let it = group.latency_ms;
        [name, group.requests.to_string(), time(it.p50), time(it.p90), time(it.p99), time(it.max)]
    };
    let starts = run.by_start.iter().map(|(start, group)| row(format!("start: {start}"), group));
    let errors = run.by_error.iter().map(|(code, errors)| row(format!("error: {code}"), &errors.group));
    [row("all".into(), &run.all)].into_iter().chain(starts).chain(errors).collect()
}

pub fn headline(run: &Run) -> String {
    format!(
        "{}, for {}: {:.1} successes a second, {} errors",
        run.load,
        time(run.seconds * 1000.0),
        run.rate,
        run.errors
    )
}

/// The first of each error, the warnings, and the thresholds.
pub fn notes(run: &Run) -> Vec<String> {
    let examples = run.by_error.iter().map(|(code, errors)| format!("{code}: {}", errors.example.replace('\n', " ")));
    let verdicts = run.thresholds.iter().map(|verdict| {
        let found = verdict.found.map(|found| format!("{}{}", (found * 100.0).round() / 100.0, verdict.unit));
        let word = if verdict.holds { "ok" } else { "FAILED" };
        format!("{word}: {} (found {})", verdict.rule, found.as_deref().unwrap_or("no such request"))
    });
    examples.chain(run.warnings.iter().map(|warning| format!("warning: {warning}"))).chain(verdicts).collect()
}

/// The first column is aligned to the left, and the rest to the right.
fn table<const N: usize>(headings: [&str; N], rows: Vec<[String; N]>) -> String {
    let rows = [vec![headings.map(String::from)], rows].concat();
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let cell = |(at, (text, width)): (usize, (&String, usize))| match at {
        0 => format!("  {text:width$}"),
        _ => format!("  {text:>width$}"),
    };
    rows.iter().map(|row| row.iter().zip(widths).enumerate().map(cell).collect::<String>() + "\n").collect()
}

pub fn summary(report: &Report) -> String {
    let one = |run: &Run| {
        let notes: String = notes(run).iter().map(|note| format!("  {note}\n")).collect();
        format!("{}: {}\n{}{notes}", run.name, headline(run), table(HEADINGS, rows(run)))
    };
    report.runs.iter().map(one).collect::<Vec<_>>().join("\n")
}

fn changes(before: &Run, after: &Run) -> String {
    let row = |name: &str, old: f64, new: f64, show: fn(f64) -> String| {
        let change = if old > 0.0 { format!("{:+.1}%", 100.0 * (new / old - 1.0)) } else { String::new() };
        [name.into(), show(old), show(new), change]
    };
    let percent = |run: &Run| 100.0 * run.errors as f64 / run.all.requests.max(1) as f64;
    let mut rows = vec![
        row("requests", before.all.requests as f64, after.all.requests as f64, |count| count.to_string()),
        row("successes a second", before.rate, after.rate, |rate| format!("{rate:.1}")),
        row("errors", percent(before), percent(after), |part| format!("{part:.2}%")),
    ];
    let starts =
        after.by_start.iter().filter_map(|(start, new)| Some((format!("{start} "), before.by_start.get(start)?, new)));
    let groups = [(String::new(), &before.all, &after.all)].into_iter().chain(starts);
    for (start, old, new) in groups.filter(|(_, old, new)| old.requests > 0 && new.requests > 0) {
        let old = old.latency_ms;
        let new = new.latency_ms;
        let figures = [("p50", old.p50, new.p50), ("p99", old.p99, new.p99), ("max", old.max, new.max)];
        rows.extend(figures.map(|(name, old, new)| row(&format!("{start}{name}"), old, new, time)));
    }
    let loads = if before.load == after.load {
        after.load.clone()
    } else {
        format!("the loads differ: {}, then {}", before.load, after.load)
    };
    let name =
        if before.name == after.name { after.name.clone() } else { format!("{}, then {}", before.name, after.name) };
    let warnings =
        |when, run: &Run| run.warnings.iter().map(|it| format!("  warning, {when}: {it}\n")).collect::<String>();
    let table = table(["", "before", "after", "change"], rows);
    format!("{name}: {loads}\n{table}{}{}", warnings("before", before), warnings("after", after))
}

/// Runs are paired by name, unless each report has only one.
pub fn comparison(before: &Report, after: &Report) -> String {
    if let ([before], [after]) = (&before.runs[..], &after.runs[..]) {
        return changes(before, after);
    }
    let mut unpaired: Vec<_> = before.runs.iter().collect();
    let pair = |run: &Run| match unpaired.iter().position(|old| old.name == run.name) {
        Some(at) => changes(unpaired.remove(at), run),
        None => format!("{}: only after\n", run.name),
    };
    let mut parts: Vec<_> = after.runs.iter().map(pair).collect();
    parts.extend(unpaired.iter().map(|run| format!("{}: only before\n", run.name)));
    parts.join("\n")
}

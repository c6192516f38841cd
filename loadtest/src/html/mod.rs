//! Renders a report as one HTML page, with plots in SVG. The page has no script and loads nothing.

mod plot;

use self::plot::{Point, Scale, Series, escape, plot};
use crate::compare;
use crate::report::{Group, Interval, Latency, PoolDepth, Report, Run};
use crate::text::{HEADINGS, headline, notes, origin, rows};

const STYLE: &str = "body{font:15px/1.45 system-ui,sans-serif;margin:2rem auto;max-width:70rem;padding:0 1rem;color:#1c2430;background:#fff}\
h2{margin:2.5rem 0 0;overflow-wrap:anywhere}p{margin:.3rem 0;overflow-wrap:anywhere}table{border-collapse:collapse;margin:.8rem 0;font-variant-numeric:tabular-nums}\
td,th{padding:.2rem .9rem;text-align:right;border-bottom:1px solid #dde2e8}td:first-child{text-align:left;padding-left:0}\
.plots{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(26rem,100%),1fr));gap:1rem 2rem;margin-top:1rem}figure{margin:0}\
figcaption span{margin-left:.8rem;white-space:nowrap}svg{width:100%}text{font-size:12px;fill:#566170}line{stroke:#e4e8ed}.bad{color:#b3261e;font-weight:600}";
/// A run with fewer intervals than this is too short to plot its rate by whole seconds.
const MIN_INTERVALS_TO_MERGE: usize = 8;

/// Returns the whole page for a report. Each run is compared with its counterpart in `baseline`, if it has one.
pub fn page(report: &Report, baseline: Option<&Report>) -> String {
    let pairs = baseline.map(|baseline| compare::pair_runs(baseline, report)).unwrap_or_default();
    let mut sections = String::new();
    for (index, run) in report.runs.iter().enumerate() {
        let counterpart = baseline.zip(pairs.get(index).copied().flatten());
        sections += &section(run, counterpart.map(|(baseline, index)| &baseline.runs[index]));
    }

    let mut origins = format!("<p>{}.</p>", escape(&origin(report)));
    if let Some(baseline) = baseline {
        origins += &format!("<p>The baseline: {}.</p>", escape(&origin(baseline)));
    }
    format!(
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content=\"width=device-width\">\
         <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\
         <title>Hearth load test</title><style>{STYLE}</style><h1>Hearth load test</h1>\
         {}<p>{} requests, {} errors.</p>{origins}\n{sections}</html>\n",
        result(report),
        report.requests,
        report.errors,
    )
}

/// Returns a paragraph that says whether the test has passed, and if not, why.
fn result(report: &Report) -> String {
    match report.unmet_rules()[..] {
        [] if report.passed => "<p>Passed.</p>".into(),
        [] => "<p class=bad>Failed, because the test was cut short.</p>".into(),
        ref rules => format!("<p class=bad>Failed, because this was not met: {}.</p>", escape(&rules.join(", "))),
    }
}

/// Returns one run's part of the page. `before` is its counterpart in the baseline.
fn section(run: &Run, before: Option<&Run>) -> String {
    let [name, target, headline] = [&run.name, &run.target, &headline(run)].map(|text| escape(text));
    let mut html = format!("<h2>{name}</h2><p>{target}</p><p>{headline}</p>{}", table(HEADINGS, rows(run)));

    for note in notes(run) {
        let class = if note.is_failed_threshold { " class=bad" } else { "" };
        html += &format!("<p{class}>{}</p>", escape(&note.text));
    }

    if let Some(before) = before {
        html += &format!("<h3>Against the baseline</h3><p>{}</p>", escape(&compare::title(before, run)));
        html += &table(compare::HEADINGS, compare::rows(before, run));
    }

    let plots = [latency_plot(run), percentile_plot(run, before), rate_plot(run), pool_plot(run)].concat();
    html + &format!("<div class=plots>{plots}</div>\n")
}

fn table<const N: usize>(headings: [&str; N], rows: Vec<[String; N]>) -> String {
    let body: String = rows.iter().map(|row| table_row("td", row)).collect();
    format!("<table>{}{body}</table>", table_row("th", &headings))
}

fn table_row(cell_tag: &str, cells: &[impl AsRef<str>]) -> String {
    let cells: String = cells.iter().map(|cell| format!("<{cell_tag}>{}", escape(cell.as_ref()))).collect();
    format!("<tr>{cells}")
}

fn latency_plot(run: &Run) -> String {
    let series = |name, statistic: fn(&Latency) -> f64| {
        let point = |interval: &Interval| Point { x: interval.second, y: statistic(&interval.latency_ms) };
        Series { name, points: run.timeline.iter().map(point).collect() }
    };
    let all_series = [
        series("p50", |latency| latency.p50),
        series("p99", |latency| latency.p99),
        series("max", |latency| latency.max),
    ];
    plot("Latency over time", Scale::Seconds, Scale::Millis, &all_series)
}

fn percentile_plot(run: &Run, before: Option<&Run>) -> String {
    let series = |name, group: &Group| {
        let points = group.curve.iter().map(|&[percentile, millis]| Point { x: percentile, y: millis });
        Series { name, points: points.collect() }
    };
    let mut all_series = vec![series("all", &run.all)];
    all_series.extend(before.map(|before| series("baseline", &before.all)));
    // With only one kind of start, its curve would just repeat the first.
    if run.by_start.len() > 1 {
        all_series.extend(run.by_start.iter().map(|(start, group)| series(start, group)));
    }
    plot("Percentiles", Scale::Percentile, Scale::Millis, &all_series)
}

fn rate_plot(run: &Run) -> String {
    let all_series = [
        Series { name: "all", points: per_second(run, |interval| interval.requests) },
        Series { name: "errors", points: per_second(run, |interval| interval.errors) },
    ];
    plot("Requests due a second", Scale::Seconds, Scale::Count, &all_series)
}

/// Turns a count for each interval of the timeline into points that give a rate per second.
fn per_second(run: &Run, count_of: fn(&Interval) -> u64) -> Vec<Point> {
    // The timeline leaves out the intervals in which nothing was due. Those count as zero.
    let index_of = |interval: &Interval| (interval.second / run.step_seconds).round() as usize;
    let mut counts = vec![0; run.timeline.last().map_or(0, |last| index_of(last) + 1)];
    for interval in &run.timeline {
        counts[index_of(interval)] = count_of(interval);
    }
    rates(&counts, run.step_seconds)
}

/// Turns counts into points that give a rate per second. `counts` has one count for each interval of `step_seconds`.
fn rates(counts: &[u64], step_seconds: f64) -> Vec<Point> {
    // Except in a very short run, a point covers at least a second. Otherwise a slow run's rate would jump between zero
    // and a high value.
    let intervals_per_point =
        if counts.len() < MIN_INTERVALS_TO_MERGE { 1 } else { (1.0 / step_seconds).ceil() as usize };
    let points = counts.chunks(intervals_per_point).enumerate().map(|(index, merged)| Point {
        x: (index * intervals_per_point) as f64 * step_seconds,
        // The last point may have fewer intervals than the others.
        y: merged.iter().sum::<u64>() as f64 / (merged.len() as f64 * step_seconds),
    });
    points.collect()
}

fn pool_plot(run: &Run) -> String {
    let series = |name, count_of: fn(&PoolDepth) -> u64| {
        let points = run.pool.iter().map(|sample| Point { x: sample.second, y: count_of(sample) as f64 });
        Series { name, points: points.collect() }
    };
    let all_series = [
        series("warm", |sample| sample.warm),
        series("busy", |sample| sample.busy),
        series("live", |sample| sample.live),
        series("queued", |sample| sample.queued),
    ];
    plot("Pool depth", Scale::Seconds, Scale::Count, &all_series)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_rate_stays_level_in_a_last_partial_second() {
        let heights: Vec<_> = rates(&[10; 9], 0.25).iter().map(|point| point.y).collect();
        assert_eq!(heights, [40.0; 3]);
    }
}

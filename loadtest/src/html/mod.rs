//! Results as one page, with plots in SVG. It has no script, and loads nothing.

use crate::report::{Group, Moment, PoolDepth, Report, Run};
use crate::text::{HEADINGS, headline, notes, rows};

const STYLE: &str = "body{font:15px/1.45 system-ui,sans-serif;margin:2rem auto;max-width:70rem;padding:0 1rem;color:#1c2430;background:#fff}\
h2{margin:2.5rem 0 0;overflow-wrap:anywhere}p{margin:.3rem 0;overflow-wrap:anywhere}table{border-collapse:collapse;margin:.8rem 0;font-variant-numeric:tabular-nums}\
td,th{padding:.2rem .9rem;text-align:right;border-bottom:1px solid #dde2e8}td:first-child{text-align:left;padding-left:0}\
.plots{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(26rem,100%),1fr));gap:1rem 2rem;margin-top:1rem}figure{margin:0}\
figcaption span{margin-left:.8rem;white-space:nowrap}svg{width:100%}text{font-size:12px;fill:#566170}line{stroke:#e4e8ed}.bad{color:#b3261e;font-weight:600}";
const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555"];
/// The plot's place in a picture of 520 by 230.
const LEFT: f64 = 58.0;
const WIDTH: f64 = 440.0;
const BOTTOM: f64 = 205.0;
const HEIGHT: f64 = 195.0;

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

type Series = (String, Vec<[f64; 2]>);

#[derive(Clone, Copy)]
enum Scale {
    Count,
    Seconds,
    /// Logarithmic.
    Millis,
    /// One step for each nine.
    Percentile,
}

impl Scale {
    fn place(self, value: f64) -> f64 {
        match self {
            Self::Count | Self::Seconds => value,
            Self::Millis => value.max(0.001).log10(),
            Self::Percentile => -(1.0 - value / 100.0).max(1e-9).log10(),
        }
    }

    /// At least two, with their places. They span all values.
    fn ticks(self, values: impl Iterator<Item = f64>) -> Vec<(f64, String)> {
        let (low, high) = values
            .map(|value| self.place(value))
            .fold((f64::MAX, f64::MIN), |(low, high), at| (low.min(at), high.max(at)));
        let rough = (high / 5.0).max(if let Self::Seconds = self { 0.1 } else { 1.0 });
        let round = [1.0, 2.0, 5.0, 10.0].map(|factor| factor * 10_f64.powf(rough.log10().floor()));
        let (first, step) = match self {
            Self::Count | Self::Seconds => (0, round.into_iter().find(|&step| step >= rough).unwrap_or(rough)),
            Self::Millis => (low.floor() as i32, 1.0),
            Self::Percentile => (0, 1.0),
        };
        let tidy = |number: f64| (number * 1e7).round() / 1e7;
        let label = |at: f64| match self {
            Self::Count => tidy(at).to_string(),
            Self::Seconds => format!("{} s", tidy(at)),
            Self::Millis if at >= 3.0 => format!("{} s", tidy(10_f64.powf(at - 3.0))),
            Self::Millis => format!("{} ms", tidy(10_f64.powf(at))),
            Self::Percentile => format!("{}%", tidy(100.0 - 10_f64.powf(2.0 - at))),
        };
        (first..=((high / step).ceil() as i32).max(first + 1))
            .map(|number| f64::from(number) * step)
            .map(|at| (at, label(at)))
            .collect()
    }
}

fn plot(title: &str, scales: [Scale; 2], series: &[Series]) -> String {
    let points = || series.iter().flat_map(|(_, points)| points);
    if points().next().is_none() {
        return String::new();
    }
    let ticks = [0, 1].map(|axis| scales[axis].ticks(points().map(|point| point[axis])));
    let part =
        |axis: usize, at: f64| (at - ticks[axis][0].0) / (ticks[axis][ticks[axis].len() - 1].0 - ticks[axis][0].0);
    let x = |at| LEFT + WIDTH * part(0, at);
    let y = |at| BOTTOM - HEIGHT * part(1, at);
    let mut legend = String::new();
    let mut picture = String::new();
    for (x, label) in ticks[0].iter().map(|(at, label)| (x(*at), label)) {
        picture += &format!(
            r#"<line x1="{x:.1}" x2="{x:.1}" y1="{BOTTOM}" y2="{}"/><text x="{x:.1}" y="223" text-anchor="middle">{label}</text>"#,
            BOTTOM - HEIGHT
        );
    }
    for (y, label) in ticks[1].iter().map(|(at, label)| (y(*at), label)) {
        picture += &format!(
            r#"<line y1="{y:.1}" y2="{y:.1}" x1="{LEFT}" x2="{}"/><text x="52" y="{:.1}" text-anchor="end">{label}</text>"#,
            LEFT + WIDTH,
            y + 4.0
        );
    }
    for ((name, points), colour) in series.iter().zip(COLOURS.iter().cycle()) {
        let places: Vec<_> = points
            .iter()
            .map(|point| format!("{:.1},{:.1}", x(scales[0].place(point[0])), y(scales[1].place(point[1]))))
            .collect();
        let dots: String = places.iter().filter(|_| places.len() <= 60).map(|place| format!("M{place}h0")).collect();
        legend += &format!(r#" <span><span style="color:{colour};margin:0">●</span> {}</span>"#, escaped(name));
        picture += &format!(
            r#"<g fill="none" stroke="{colour}"><polyline stroke-width="1.5" points="{}"/><path stroke-width="4" stroke-linecap="round" d="{dots}"/></g>"#,
            places.join(" ")
        );
    }
    format!(
        r#"<figure><figcaption><b>{title}</b>{legend}</figcaption><svg viewBox="0 0 520 230" role="img" aria-label="{title}">{picture}</svg></figure>"#
    )
}

fn plots(run: &Run) -> String {
    let over_time = |name: &str, of: &dyn Fn(&Moment) -> f64| {
        (name.into(), run.timeline.iter().map(|it| [it.second, of(it)]).collect())
    };
    let depth = |name: &str, of: fn(&PoolDepth) -> u64| {
        (name.into(), run.pool.iter().map(|it| [it.second, of(it) as f64]).collect())
    };
    let curve = |(name, group): (&str, &Group)| (name.into(), group.curve.clone());
    let starts = run.by_start.iter().map(|(start, group)| (&**start, group)).filter(|_| run.by_start.len() > 1);
    let curves: Vec<Series> = [("all", &run.all)].into_iter().chain(starts).map(curve).collect();
    let latency = [
        over_time("p50", &|it| it.latency_ms.p50),
        over_time("p99", &|it| it.latency_ms.p99),
        over_time("max", &|it| it.latency_ms.max),
    ];
    let per_second = |name: &str, of: fn(&Moment) -> u64| {
        let number = |moment: &Moment| (moment.second / run.step_seconds).round() as usize;
        let mut counts = vec![0; run.timeline.last().map_or(0, |last| number(last) + 1)];
        run.timeline.iter().for_each(|moment| counts[number(moment)] = of(moment));
        // Whole seconds, or a slow run would jump between none and many.
        let width = if counts.len() < 8 { 1 } else { (1.0 / run.step_seconds).ceil() as usize };
        let point = |(at, counts): (usize, &[u64])| {
            [
                (at * width) as f64 * run.step_seconds,
                counts.iter().sum::<u64>() as f64 / (width as f64 * run.step_seconds),
            ]
        };
        (name.into(), counts.chunks(width).enumerate().map(point).collect())
    };
    let counts = [per_second("all", |it| it.requests), per_second("errors", |it| it.errors)];
    let pool = [
        depth("warm", |it| it.warm),
        depth("busy", |it| it.busy),
        depth("live", |it| it.live),
        depth("queued", |it| it.queued),
    ];
    [
        plot("Latency over time", [Scale::Seconds, Scale::Millis], &latency),
        plot("Percentiles", [Scale::Percentile, Scale::Millis], &curves),
        plot("Requests due a second", [Scale::Seconds, Scale::Count], &counts),
        plot("Pool depth", [Scale::Seconds, Scale::Count], &pool),
    ]
    .concat()
}

pub fn page(report: &Report) -> String {
    let section = |run: &Run| {
        let cells =
            |tag: &str, row: &[String]| row.iter().map(|cell| format!("<{tag}>{}", escaped(cell))).collect::<String>();
        let table: String = rows(run).iter().map(|row| format!("<tr>{}", cells("td", row))).collect();
        let note = |note: &String| {
            format!("<p{}>{}</p>", if note.starts_with("FAILED") { " class=bad" } else { "" }, escaped(note))
        };
        format!(
            "<h2>{}</h2><p>{}</p><table><tr>{}{table}</table>{}<div class=plots>{}</div>\n",
            escaped(&run.name),
            escaped(&headline(run)),
            cells("th", &HEADINGS.map(String::from)),
            notes(run).iter().map(note).collect::<String>(),
            plots(run)
        )
    };
    format!(
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content=\"width=device-width\">\
         <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\
         <title>Hearth load test</title><style>{STYLE}</style><h1>Hearth load test</h1><p>{} requests, {} errors: {}</p>\n{}</html>\n",
        report.requests,
        report.errors,
        if report.passed { "passed" } else { "<span class=bad>failed</span>" },
        report.runs.iter().map(section).collect::<String>()
    )
}

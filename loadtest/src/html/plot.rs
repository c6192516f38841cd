//! Draws a line plot in SVG, with a grid, labelled axes and a legend.
//!
//! A value becomes a pixel in two steps. Its [`Scale`] maps it to a position, which may be logarithmic. Its [`Axis`]
//! then maps the positions between its first and last ticks onto the plot's area.

const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555"];
/// The points of a series are marked with dots only if there are at most this many.
const MAX_DOTS: usize = 60;
// These give the widths of lines and dots, in pixels.
const THINNEST_LINE: f64 = 1.2;
const LINE_WIDTH_STEP: f64 = 1.8;
const MAX_ADDED_WIDTH: f64 = 6.0;
const DOT_MARGIN: f64 = 2.0;
/// The lengths of a dash and of the gap after it, in pixels.
const DASHES: &str = "3 5";
/// A linear axis has at most about this many steps between its ticks.
const MAX_LINEAR_STEPS: f64 = 5.0;

// These give the plot's area within a picture of 520 by 230 pixels.
const LEFT: f64 = 58.0;
const WIDTH: f64 = 440.0;
const BOTTOM: f64 = 205.0;
const HEIGHT: f64 = 195.0;

/// One line of a plot.
pub struct Series<'a> {
    pub name: &'a str,
    pub points: Vec<Point>,
}

pub struct Point {
    pub x: f64,
    pub y: f64,
}

/// What an axis measures, which decides how its values are spaced and labelled.
#[derive(Clone, Copy)]
pub enum Scale {
    Count,
    Seconds,
    /// Milliseconds, with one step for each power of ten.
    Millis,
    /// Percentiles, with one step for each nine: 0%, 90%, 99% and so on.
    Percentile,
}

impl Scale {
    fn position(self, value: f64) -> f64 {
        // The lower bounds keep the logarithms finite.
        match self {
            Self::Count | Self::Seconds => value,
            Self::Millis => value.max(0.001).log10(),
            Self::Percentile => -(1.0 - value / 100.0).max(1e-9).log10(),
        }
    }

    /// Returns the distance between ticks on an axis that must reach `highest_position`.
    fn tick_step(self, highest_position: f64) -> f64 {
        let smallest_step = match self {
            Self::Count => 1.0,
            Self::Seconds => 0.1,
            Self::Millis | Self::Percentile => return 1.0,
        };
        // The step is rounded up to 1, 2 or 5 times a power of ten.
        let exact_step = (highest_position / MAX_LINEAR_STEPS).max(smallest_step);
        let power_of_ten = 10_f64.powf(exact_step.log10().floor());
        let round_steps = [1.0, 2.0, 5.0, 10.0].map(|factor| factor * power_of_ten);
        round_steps.into_iter().find(|&step| step >= exact_step).unwrap_or(exact_step)
    }

    fn label(self, position: f64) -> String {
        // Rounding removes floating-point noise, as in 0.30000000000000004.
        let rounded = |number: f64| (number * 1e7).round() / 1e7;
        match self {
            Self::Count => rounded(position).to_string(),
            Self::Seconds => format!("{} s", rounded(position)),
            Self::Millis if position >= 3.0 => format!("{} s", rounded(10_f64.powf(position - 3.0))),
            Self::Millis => format!("{} ms", rounded(10_f64.powf(position))),
            Self::Percentile => format!("{}%", rounded(100.0 - 10_f64.powf(2.0 - position))),
        }
    }
}

/// A scale, with ticks that span all values of a plot.
struct Axis {
    scale: Scale,
    /// The positions of the ticks, in order. There are at least two.
    ticks: Vec<f64>,
}

impl Axis {
    fn spanning(scale: Scale, values: impl Iterator<Item = f64>) -> Self {
        let mut lowest = f64::MAX;
        let mut highest = f64::MIN;
        for position in values.map(|value| scale.position(value)) {
            lowest = lowest.min(position);
            highest = highest.max(position);
        }

        let step = scale.tick_step(highest);
        let first_tick = match scale {
            Scale::Millis => lowest.floor() as i32,
            Scale::Count | Scale::Seconds | Scale::Percentile => 0,
        };
        let last_tick = ((highest / step).ceil() as i32).max(first_tick + 1);
        Self { scale, ticks: (first_tick..=last_tick).map(|number| f64::from(number) * step).collect() }
    }

    /// Returns how far along the axis a position is, from 0 to 1.
    fn fraction(&self, position: f64) -> f64 {
        let first = self.ticks[0];
        let last = self.ticks[self.ticks.len() - 1];
        (position - first) / (last - first)
    }

    fn x_pixel(&self, position: f64) -> f64 {
        LEFT + WIDTH * self.fraction(position)
    }

    fn y_pixel(&self, position: f64) -> f64 {
        BOTTOM - HEIGHT * self.fraction(position)
    }
}

/// Returns an HTML figure with the plot, or "" if no series has a point.
pub fn plot(title: &str, x_scale: Scale, y_scale: Scale, all_series: &[Series]) -> String {
    let points = || all_series.iter().flat_map(|series| &series.points);
    if points().next().is_none() {
        return String::new();
    }
    let x_axis = Axis::spanning(x_scale, points().map(|point| point.x));
    let y_axis = Axis::spanning(y_scale, points().map(|point| point.y));

    let mut legend = String::new();
    let mut picture = draw_grid(&x_axis, &y_axis);
    for (index, series) in all_series.iter().enumerate() {
        let colour = COLOURS[index % COLOURS.len()];
        legend += &format!(r#" <span><span style="color:{colour};margin:0">●</span> {}</span>"#, escape(series.name));
        picture += &draw_line(&series.points, &Stroke::new(colour, index, all_series.len()), &x_axis, &y_axis);
    }
    format!(
        r#"<figure><figcaption><b>{title}</b>{legend}</figcaption><svg viewBox="0 0 520 230" role="img" aria-label="{title}">{picture}</svg></figure>"#
    )
}

/// Draws a grid line and a label for each tick of both axes.
fn draw_grid(x_axis: &Axis, y_axis: &Axis) -> String {
    let top = BOTTOM - HEIGHT;
    let right = LEFT + WIDTH;
    let mut svg = String::new();
    for &tick in &x_axis.ticks {
        let x = x_axis.x_pixel(tick);
        svg += &format!(r#"<line x1="{x:.1}" x2="{x:.1}" y1="{BOTTOM}" y2="{top}"/>"#);
        svg += &format!(r#"<text x="{x:.1}" y="223" text-anchor="middle">{}</text>"#, x_axis.scale.label(tick));
    }
    for &tick in &y_axis.ticks {
        let y = y_axis.y_pixel(tick);
        let baseline = y + 4.0;
        svg += &format!(r#"<line y1="{y:.1}" y2="{y:.1}" x1="{LEFT}" x2="{right}"/>"#);
        svg += &format!(r#"<text x="52" y="{baseline:.1}" text-anchor="end">{}</text>"#, y_axis.scale.label(tick));
    }
    svg
}

/// How a line is drawn.
struct Stroke {
    colour: &'static str,
    width: f64,
    dashes: &'static str,
}

impl Stroke {
    /// Each line is thinner than those beneath it, and the top one is dashed. Lines that coincide can then all be seen.
    fn new(colour: &'static str, index: usize, line_count: usize) -> Self {
        let lines_above = line_count - 1 - index;
        let width = THINNEST_LINE + lines_above as f64 * LINE_WIDTH_STEP.min(MAX_ADDED_WIDTH / line_count as f64);
        let is_above_others = lines_above == 0 && line_count > 1;
        Self { colour, width, dashes: if is_above_others { DASHES } else { "none" } }
    }
}

fn draw_line(points: &[Point], stroke: &Stroke, x_axis: &Axis, y_axis: &Axis) -> String {
    let Stroke { colour, width, dashes } = stroke;
    let mut vertices = Vec::new();
    for point in points {
        let x = x_axis.x_pixel(x_axis.scale.position(point.x));
        let y = y_axis.y_pixel(y_axis.scale.position(point.y));
        vertices.push(format!("{x:.1},{y:.1}"));
    }

    // A path segment of no length, with round caps, is drawn as a dot.
    let mut dots = String::new();
    if vertices.len() <= MAX_DOTS {
        dots = vertices.iter().map(|vertex| format!("M{vertex}h0")).collect();
    }
    format!(
        r#"<g fill="none" stroke="{colour}"><polyline stroke-width="{width:.1}" stroke-dasharray="{dashes}" stroke-linejoin="round" points="{}"/><path stroke-width="{:.1}" stroke-linecap="round" d="{dots}"/></g>"#,
        vertices.join(" "),
        width + DOT_MARGIN
    )
}

/// Escapes text for the content of an element. The result is not safe in an attribute.
pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plots two equal lines, and returns an attribute of each, beginning with the one beneath.
    fn attribute_of_equal_lines(attribute: &str) -> Vec<String> {
        let all_series = ["p99", "max"].map(|name| Series { name, points: vec![Point { x: 1.0, y: 1.0 }] });
        let figure = plot("Latency", Scale::Seconds, Scale::Millis, &all_series);
        let value_in = |element: &str| Some(element.split_once(attribute)?.1.split('"').nth(1)?.to_owned());
        figure.split("<polyline").skip(1).filter_map(value_in).collect()
    }

    #[test]
    fn a_line_is_wider_than_the_one_above_it() {
        assert_eq!(attribute_of_equal_lines("stroke-width"), ["3.0", "1.2"]);
    }

    #[test]
    fn the_top_line_has_gaps_through_which_an_equal_one_shows() {
        assert_eq!(attribute_of_equal_lines("stroke-dasharray"), ["none", DASHES]);
    }
}

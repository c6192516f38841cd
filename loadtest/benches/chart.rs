//! Draws the ratios of one run as a bar chart in SVG.

use std::fmt::Write;
use std::sync::Mutex;

const ROW_HEIGHT: usize = 24;
const WIDTH: usize = 820;
/// Where the labels end, and where a ratio of 1 is.
const LABELS_END: f64 = 380.0;
const PARITY: f64 = 460.0;
/// The scale is logarithmic, and this is the width of a factor of two.
const DOUBLING_WIDTH: f64 = 44.0;

/// Each measure's title, and how many times better Hearth was.
static BARS: Mutex<Vec<(String, f64)>> = Mutex::new(Vec::new());

pub fn add_bar(title: &str, advantage: f64) {
    BARS.lock().unwrap().push((title.into(), advantage));
}

pub fn draw() -> String {
    let bars = BARS.lock().unwrap();
    let height = (bars.len() + 2) * ROW_HEIGHT;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='{PARITY}' y='18' text-anchor='middle' font-weight='bold'>How many times better Hearth is (log scale)</text>\n\
         <path d='M{PARITY} 26V{height}' stroke='gray'/>\n"
    );
    for (row, (title, advantage)) in bars.iter().enumerate() {
        let top = (row + 1) * ROW_HEIGHT + 8;
        let baseline = top + 13;
        let end = (PARITY + advantage.log2() * DOUBLING_WIDTH).max(LABELS_END + 8.0);
        let colour = if *advantage >= 1.0 { "#2b7a4b" } else { "#c46a1b" };
        let digits = if *advantage < 10.0 { 2 } else { 0 };
        writeln!(
            svg,
            "<text x='{LABELS_END}' y='{baseline}' text-anchor='end'>{title}</text>\
             <path d='M{PARITY} {top}H{end:.0}v17H{PARITY}z' fill='{colour}'/>\
             <text x='{:.0}' y='{baseline}'>{advantage:.digits$}</text>",
            end.max(PARITY) + 6.0
        )
        .unwrap();
    }
    svg + "</svg>\n"
}

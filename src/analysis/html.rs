//! The report as one page, with the tables of `text` and some charts. It has no script and loads nothing.

use std::io::Write;
use std::path::Path;

use super::report::{Report, Split};
use super::text::{Table, human_ms};
use crate::base::{Context, Error, Result};
use crate::timeline::replace_file;

const SHOWN_KEYS: usize = 25;
/// The charts' width, and the room for their labels on the left.
const WIDTH: f64 = 960.0;
const MARGIN: f64 = 80.0;

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// A bar of coloured parts, of which `whole` would fill the width.
fn bar(class: &str, parts: &[(usize, f64)], whole: f64) -> String {
    let part = |&(colour, size): &(usize, f64)| {
        format!("<i class=\"part{colour}\" style=\"width:{:.2}%\"></i>", 100.0 * size / whole.max(1e-9))
    };
    format!("<div class=\"{class}\">{}</div>", parts.iter().map(part).collect::<String>())
}

fn split_bar(class: &str, split: &Split, whole: f64) -> String {
    bar(class, &split.parts().iter().map(|&(_, ms)| ms).enumerate().collect::<Vec<_>>(), whole)
}

fn table(Table { title, header, rows, .. }: &Table, bars: Vec<String>) -> String {
    let header: String = header.iter().map(|name| format!("<th>{}</th>", escape(name))).collect();
    let row = |(cells, bar): (&Vec<String>, String)| {
        format!(
            "<tr>{}<td>{bar}</td></tr>\n",
            cells.iter().map(|cell| format!("<td>{}</td>", escape(cell))).collect::<String>()
        )
    };
    format!(
        "<h2>{title}</h2>\n<table>\n<tr>{header}<th></th></tr>\n{}</table>\n",
        rows.iter().zip(bars).map(row).collect::<String>()
    )
}

impl Report {
    /// Writes the page to `path`. If that fails, an earlier page stays whole.
    pub fn write_html(&self, path: &Path) -> Result<()> {
        replace_file(path, |file| file.write_all(self.html().as_bytes()).map_err(Error::new))
            .context(|| format!("cannot write {}", path.display()))
    }

    /// A self-contained page.
    pub fn html(&self) -> String {
        let notes: String = self
            .notes
            .iter()
            .map(|note| format!("<p class=\"faint\">Note: {}.</p>\n", escape(note)))
            .collect();
        let figures = if self.workers.is_empty() { String::new() } else { self.figures_html() };
        format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width\">\n<title>kvscope report</title>\n\
             <style>\n{}</style>\n<h1>kvscope report</h1>\n<p class=\"faint\">{}</p>\n{}{notes}{figures}</html>\n",
            include_str!("page.css"),
            self.headline(),
            self.findings_html()
        )
    }

    fn figures_html(&self) -> String {
        let legend = self.split.parts().into_iter().enumerate().map(|(colour, (name, ms))| {
            format!("<span><i class=\"swatch part{colour}\"></i>{name}: {} ms</span> ", human_ms(ms))
        });
        let tables: String = self
            .tables(SHOWN_KEYS)
            .iter()
            .map(|each| table(each, vec![String::new(); each.rows.len()]))
            .collect();
        [
            format!(
                "<h2>Where a step goes</h2>\n{}\n<p class=\"legend\">{}</p>\n",
                split_bar("bar tall", &self.split, self.step_ms),
                legend.collect::<String>()
            ),
            self.step_chart(),
            self.heat_map(),
            tables,
        ]
        .concat()
    }

    fn findings_html(&self) -> String {
        let cards = self.findings.iter().map(|finding| {
            let cost = if finding.ms_per_step > 0.0 { human_ms(finding.ms_per_step) + " ms" } else { String::new() };
            let message = escape(&finding.message);
            format!("<div class=\"finding\"><div class=\"cost\">{cost}<small>{}</small></div><div>{message}</div></div>\n", finding.kind)
        });
        cards
            .reduce(|all, card| all + &card)
            .unwrap_or_else(|| format!("<div class=\"finding healthy\">{}</div>\n", self.all_clear()))
    }

    /// Each range's left edge and width.
    fn column(&self, at: usize) -> String {
        let width = (WIDTH - MARGIN) / self.history.len() as f64;
        format!(
            "x=\"{:.2}\" width=\"{:.2}\"",
            MARGIN + at as f64 * width,
            if width > 6.0 { width - 1.0 } else { width }
        )
    }

    /// A chart of the given height, with the steps along its foot.
    fn chart(&self, id: &str, title: &str, height: f64, marks: String) -> String {
        let Some((first, last)) = self.history.first().zip(self.history.last()) else { return String::new() };
        let first = first.first_step;
        let last = last.first_step;
        let foot = height + 16.0;
        format!(
            "<h2>{title}</h2>\n<svg id=\"{id}\" role=\"img\" aria-label=\"{title}\" viewBox=\"0 -8 {WIDTH} {}\">\n{marks}\
             <text x=\"{MARGIN}\" y=\"{foot}\">step {first}</text><text x=\"{WIDTH}\" y=\"{foot}\" text-anchor=\"end\">step {last}</text>\n</svg>\n",
            height + 30.0
        )
    }

    fn step_chart(&self) -> String {
        const HEIGHT: f64 = 120.0;
        let top = self.history.iter().map(|range| range.step_ms).fold(1e-9, f64::max);
        let rules = [0.0, 0.5, 1.0].into_iter().map(|share| {
            let y = HEIGHT * (1.0 - share);
            let label = if share > 0.0 { human_ms(share * top) } else { "0".to_owned() };
            format!("<path class=\"rule\" d=\"M{MARGIN} {y}H{WIDTH}\"/><text x=\"{}\" y=\"{}\" text-anchor=\"end\">{label} ms</text>\n", MARGIN - 8.0, y + 4.0)
        });
        let bars = self.history.iter().enumerate().map(|(at, range)| {
            let height = HEIGHT * range.step_ms.max(0.0) / top;
            let tip = format!("step {}: {} ms", range.first_step, human_ms(range.step_ms));
            format!(
                "<rect class=\"step\" {} y=\"{:.2}\" height=\"{height:.2}\"><title>{tip}</title></rect>\n",
                self.column(at),
                HEIGHT - height
            )
        });
        self.chart("step-time", "Step time over the run", HEIGHT, rules.chain(bars).collect())
    }

    fn heat_map(&self) -> String {
        // With a fixed scale, a healthy job's jitter stays pale.
        let full = self
            .history
            .iter()
            .flat_map(|range| &range.late_ms)
            .copied()
            .fold(0.0, f64::max)
            .min(self.step_ms)
            .max(self.step_ms / 2.0)
            .max(1.0);
        let row_height = (400.0 / self.workers.len() as f64).clamp(3.0, 22.0);
        let mut marks = String::new();
        for (row, worker) in self.workers.iter().enumerate() {
            let band = format!("y=\"{:.1}\" height=\"{:.1}\"", row as f64 * row_height, row_height * 0.92);
            marks +=
                &format!("<rect class=\"ground\" x=\"{MARGIN}\" width=\"{}\" {band}/>\n", WIDTH - MARGIN);
            if row.is_multiple_of((14.0 / row_height).ceil() as usize) {
                marks += &format!(
                    "<text x=\"{}\" y=\"{:.1}\" text-anchor=\"end\">{}</text>\n",
                    MARGIN - 8.0,
                    (row as f64 + 0.5) * row_height + 3.0,
                    worker.node
                );
            }
            for (at, range) in
                self.history.iter().enumerate().filter(|(_, range)| range.late_ms[row] > full / 50.0)
            {
                let late = range.late_ms[row];
                let tip = format!("{}, step {}: {} ms late", worker.node, range.first_step, human_ms(late));
                marks += &format!(
                    "<rect class=\"late\" {} {band} opacity=\"{:.2}\"><title>{tip}</title></rect>\n",
                    self.column(at),
                    (late / full).min(1.0)
                );
            }
        }
        let title = format!("Who is late in each step (full colour is {} ms)", human_ms(full));
        self.chart("lateness", &title, self.workers.len() as f64 * row_height, marks)
    }
}

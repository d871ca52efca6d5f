//! The report as one page, which has no script and loads nothing. The files here work out the figures'
//! geometry, and `../templates` has all the markup and escapes all the text. The dashboard uses some of both.

mod axis;
mod bars;
mod findings;
mod lateness;
mod page;
mod step_chart;
mod tables;
mod workers;

use std::io::Write;
use std::path::Path;

use askama::Template;

pub use self::axis::{LEFT, WIDTH, rounded};
pub use self::bars::{Palette, Segment, percent};
pub use self::findings::Card;
pub use self::lateness::full_colour_ms;
use self::page::Page;
pub use self::tables::PageTable;
use super::report::Report;
use crate::base::{Context, Error, Result};
use crate::timeline::replace_file;

impl Report {
    /// Writes the page to `path`. If that fails, an earlier page stays whole.
    pub fn write_html(&self, path: &Path) -> Result<()> {
        let page = Page::new(self).render().map_err(Error::new)?;
        replace_file(path, |file| file.write_all(page.as_bytes()).map_err(Error::new))
            .context(|| format!("cannot write {}", path.display()))
    }
}

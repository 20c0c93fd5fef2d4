//! Aligned columns of untrusted text.

use anstyle::Style;
use unicode_width::UnicodeWidthStr;

use crate::style::{self, FAINT, HEADING};

pub const PLAIN: Style = Style::new();
/// A longer cell shifts only the rest of its own row, rather than widening the column.
const WIDEST_COLUMN: usize = 48;

pub struct Table {
    title: String,
    rows: Vec<Vec<(Style, String)>>,
    headings: usize,
}

impl Table {
    pub fn new(title: impl Into<String>, headings: &[&str]) -> Self {
        let mut table = Self {
            title: title.into(),
            rows: Vec::new(),
            headings: usize::from(!headings.is_empty()),
        };
        if !headings.is_empty() {
            table.add_styled(headings.iter().map(|&heading| (FAINT, heading)));
        }
        table
    }

    pub fn add(&mut self, cells: impl IntoIterator<Item = String>) {
        self.add_styled(cells.into_iter().map(|cell| (PLAIN, cell)));
    }

    pub fn add_styled(&mut self, cells: impl IntoIterator<Item = (Style, impl AsRef<str>)>) {
        let cells = cells.into_iter();
        let cells = cells.map(|(style, text)| (style, style::sanitize(text.as_ref())));
        self.rows.push(cells.collect());
    }

    /// Renders the table and an empty line, or nothing if the table has no rows.
    pub fn render(&self) -> String {
        if self.rows.len() == self.headings {
            return String::new();
        }
        let width = |column: usize| {
            let widths = self.rows.iter().filter_map(|row| row.get(column));
            let widths = widths.map(|(_, text)| text.width());
            widths.filter(|&it| it <= WIDEST_COLUMN).max().unwrap_or(0)
        };
        let columns = self.rows.iter().map(Vec::len).max().unwrap_or(0);
        let widths: Vec<_> = (0..columns).map(width).collect();
        let mut text = style::paint(HEADING, &self.title) + "\n";
        for row in &self.rows {
            let mut line = String::new();
            for ((style, cell), width) in row.iter().zip(&widths) {
                let padding = " ".repeat(width.saturating_sub(cell.width()));
                line += &format!("  {}{padding}", style::paint(*style, cell));
            }
            text += line.trim_end();
            text += "\n";
        }
        text + "\n"
    }
}

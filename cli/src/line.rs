//! A line of coloured text that can be fitted to a terminal.

use anstyle::Style;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::style::{paint, sanitize};

#[derive(Clone, Default)]
pub struct Line(Vec<(Style, String)>);

impl Line {
    pub fn of(style: Style, text: &str) -> Self {
        Self::default().and(style, text)
    }

    pub fn and(mut self, style: Style, text: &str) -> Self {
        self.0.push((style, sanitize(text)));
        self
    }

    pub fn render(&self, width: usize) -> String {
        let (mut room, mut line) = (width, String::new());
        for (style, text) in &self.0 {
            let text = clip(text, room);
            room = room.saturating_sub(text.width());
            line += &paint(*style, &text);
        }
        line
    }
}

/// Pads or clips the text to exactly `width` columns.
pub fn pad(text: &str, width: usize) -> String {
    let text = clip(&sanitize(text), width);
    let spaces = width.saturating_sub(text.width());
    text + &" ".repeat(spaces)
}

/// Breaks the text between words, and within words that are too long.
pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let (text, mut lines) = (sanitize(text), Vec::new());
    let mut rest = text.as_str();
    while rest.width() > width.max(2) {
        let most = fitting(rest, width.max(2));
        let end = if rest[most.len()..].starts_with(' ') {
            None
        } else {
            most.rfind(' ').filter(|&at| at > 0)
        };
        let (line, after) = rest.split_at(end.unwrap_or(most.len()));
        lines.push(line.to_owned());
        rest = after.trim_start();
    }
    if !rest.is_empty() {
        lines.push(rest.to_owned());
    }
    lines
}

fn clip(text: &str, width: usize) -> String {
    match width {
        _ if text.width() <= width => text.to_owned(),
        0 => String::new(),
        _ => fitting(text, width - 1).to_owned() + "~",
    }
}

fn fitting(text: &str, width: usize) -> &str {
    let mut used = 0;
    let is_over = |c: char| {
        // A variation selector has no width of its own, but it widens the symbol before it.
        used += match c {
            '\u{fe0f}' => 1,
            _ => c.width().unwrap_or(0).min(2),
        };
        used > width
    };
    &text[..text.find(is_over).unwrap_or(text.len())]
}

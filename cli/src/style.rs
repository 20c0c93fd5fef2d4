//! Terminal output: colour only on a terminal, and no control characters from untrusted text.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result};

pub const PLAIN: Style = Style::new();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const HEADING: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dimmed();

/// Styles the text after passing it through [`sanitize`].
pub fn paint(style: Style, text: &str) -> String {
    format!("{style}{}{style:#}", sanitize(text))
}

/// Replaces the characters that would move the cursor or reorder the line.
pub fn sanitize(text: &str) -> String {
    let is_layout = |c| matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.replace(|c: char| c.is_control() || is_layout(c), "?")
}

/// Writes a number and its noun, as in "1 link" and "2 links".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Prints to stdout, without colours unless a terminal wants them. A closed pipe is not an error.
pub fn print(text: impl Display) -> Result<()> {
    let mut stdout = anstream::stdout().lock();
    match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to stdout"),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    // JSON allows these unescaped, and a terminal obeys them.
    let escape = |c: char| match c {
        '\u{7f}'..='\u{9f}' => format!("\\u{:04x}", u32::from(c)),
        _ => c.to_string(),
    };
    let json = serde_json::to_string_pretty(value)?;
    print(json.chars().map(escape).collect::<String>() + "\n")
}

//! Terminal output: colour only on a terminal, and no control characters from untrusted text.

use std::fmt::Display;
use std::io::{ErrorKind, IsTerminal, Write};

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

/// Names the first few items, and counts the rest.
pub fn listed(items: &[impl Display]) -> String {
    const NAMED: usize = 4;
    let mut words: Vec<_> = items.iter().take(NAMED).map(ToString::to_string).collect();
    words.extend((items.len() > NAMED).then(|| format!("{} more", items.len() - NAMED)));
    match words.split_last() {
        Some((last, others @ [_, ..])) => format!("{} and {last}", others.join(", ")),
        _ => words.concat(),
    }
}

/// The terminal's width, unless stdout is a file or a pipe.
pub fn terminal_width() -> Option<usize> {
    let size = std::io::stdout()
        .is_terminal()
        .then(crossterm::terminal::size)?;
    Some(size.ok()?.0.into()).filter(|&columns| columns > 0)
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
    print(json(value)?)
}

/// Indented JSON with a final newline.
pub fn json(value: &impl serde::Serialize) -> Result<String> {
    let mut text = String::new();
    for c in serde_json::to_string_pretty(value)?.chars() {
        match c {
            // JSON allows these unescaped, and a terminal obeys them.
            '\u{7f}'..='\u{9f}' => text += &format!("\\u{:04x}", u32::from(c)),
            _ => text.push(c),
        }
    }
    Ok(text + "\n")
}

//! How a variable's text becomes a value, a warning or an error.

use std::ffi::OsString;

use crate::error::Error;

/// Straight quotes, and the curved ones that word processors and chat programs substitute.
pub(super) const QUOTES: [char; 6] = ['"', '\'', '\u{2018}', '\u{2019}', '\u{201c}', '\u{201d}'];
const SHOWN_CHARS: usize = 200;

#[derive(Default)]
pub struct Diagnostics {
    /// Any of these fails `init`. Only a `BRAID_` variable can cause one.
    pub errors: Vec<Error>,
    /// NCCL's variables that do not do what their author seems to mean, each with its fix.
    pub warnings: Vec<String>,
}

/// The syntax of one kind of setting.
pub(super) struct Form<T> {
    pub accepted: String,
    pub parse: Parser<T>,
}

/// Returns `None` for an invalid text.
type Parser<T> = Box<dyn Fn(&str) -> Option<Parsed<T>>>;

pub(super) struct Parsed<T> {
    pub value: T,
    /// Set if the value is not what the text seems to mean. It says what is used and what to write.
    pub warning: Option<String>,
}

impl<T> Form<T> {
    pub fn new(
        accepted: impl Into<String>,
        parse: impl Fn(&str) -> Option<Parsed<T>> + 'static,
    ) -> Self {
        Self {
            accepted: accepted.into(),
            parse: Box::new(parse),
        }
    }

    /// A form that never warns.
    pub fn plain(accepted: impl Into<String>, parse: impl Fn(&str) -> Option<T> + 'static) -> Self {
        Self::new(accepted, move |text| parse(text).map(Parsed::of))
    }

    /// Parses one variable. As in NCCL, an empty value counts as unset.
    pub fn read(
        &self,
        name: &str,
        default: &str,
        given: Option<OsString>,
        diagnostics: &mut Diagnostics,
    ) -> T {
        let given = given.unwrap_or_default();
        let (whole, is_ours) = (given.to_string_lossy(), name.starts_with("BRAID_"));
        // NCCL takes its variables with their quotes and blanks, and Braid must agree with it.
        let text = if is_ours { unwrapped(&whole) } else { &whole };
        let default_value = || (self.parse)(default).expect("the defaults are valid").value;
        if text.is_empty() {
            return default_value();
        }
        let shown: String = whole.chars().take(SHOWN_CHARS).collect();
        let (shown, accepted) = (format!("{name}={shown:?}"), &self.accepted);
        // Replacing invalid UTF-8 in a `BRAID_` path would name another directory.
        let is_readable = !is_ours || given.to_str().is_some();
        match (self.parse)(text).filter(|_| is_readable) {
            Some(Parsed { value, warning }) => {
                if let Some(warning) = warning {
                    diagnostics.warnings.push(format!("{shown}: {warning}"));
                }
                return value;
            }
            None if is_ours => {
                let message = format!("{shown} is not valid; it takes {accepted}");
                diagnostics.errors.push(Error::usage(message));
            }
            None if seems_to_mean(text, default) => {}
            None => {
                let instead = match default {
                    "" => String::new(),
                    _ => format!(", and {default} is used"),
                };
                let quotes = if text.contains(QUOTES) {
                    ", without quotes"
                } else {
                    ""
                };
                let warning = format!("{shown} is ignored{instead}; write {accepted}{quotes}");
                diagnostics.warnings.push(warning);
            }
        }
        default_value()
    }
}

impl<T> Parsed<T> {
    pub fn of(value: T) -> Self {
        Self {
            value,
            warning: None,
        }
    }

    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Parsed<U> {
        Parsed {
            value: convert(self.value),
            warning: self.warning,
        }
    }
}

pub(super) fn optional<T: 'static>(inner: Form<T>) -> Form<Option<T>> {
    let parse = inner.parse;
    Form::new(inner.accepted, move |text| match text {
        "" => Some(Parsed::of(None)),
        _ => Some(parse(text)?.map(Some)),
    })
}

/// Reads the words that people write for on and off.
pub(super) fn switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "on" | "yes" | "y" | "true" | "enable" | "enabled" => Some(true),
        "0" | "off" | "no" | "n" | "false" | "disable" | "disabled" | "none" => Some(false),
        _ => None,
    }
}

/// Strips the blanks, quotes and separators that a file or a launcher has left around a value.
fn unwrapped(text: &str) -> &str {
    let is_wrapping = |c: char| c.is_whitespace() || QUOTES.contains(&c);
    text.trim_start_matches(is_wrapping)
        .trim_end_matches(|c| is_wrapping(c) || c == ',' || c == ';')
}

fn seems_to_mean(text: &str, default: &str) -> bool {
    let text = unwrapped(text);
    text == default || switch(text).is_some_and(|is_on| switch(default) == Some(is_on))
}

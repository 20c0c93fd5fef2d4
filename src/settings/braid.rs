//! The forms of the `BRAID_` variables. They take every spelling that has only one meaning.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use super::form::{Form, QUOTES, switch};
use super::{GpuDirect, NEVER, Profile, Transports};

const TIMES: &str = "a time from 1ms to a year, such as 500ms, 30s, 2m or 1h";

pub(super) fn duration_or_never() -> Form<Duration> {
    let accepted = format!("off, or {TIMES}; a bare number is seconds");
    Form::plain(accepted, |text| Some(timeout(text, "s")?.unwrap_or(NEVER)))
}

pub(super) fn duration_or_off() -> Form<Option<Duration>> {
    let accepted = format!("off, or {TIMES}; a bare number is milliseconds");
    Form::plain(accepted, |text| timeout(text, "ms"))
}

/// `off` is refused, since it could mean either no limit or no time at all.
pub(super) fn duration_or_zero() -> Form<Duration> {
    let accepted = format!("0, or {TIMES}; a bare number is seconds");
    Form::plain(accepted, |text| time(text, "s"))
}

/// Parses a timeout, with an inner `None` for off. 0 is refused, as it could mean at once or never.
fn timeout(text: &str, bare_unit: &str) -> Option<Option<Duration>> {
    if let Some(time) = time(text, bare_unit) {
        return (!time.is_zero()).then_some(Some(time));
    }
    let words = ["never", "inf", "infinite", "infinity", "unlimited"];
    let is_endless = words.iter().any(|word| text.eq_ignore_ascii_case(word));
    (is_endless || switch(text) == Some(false)).then_some(None)
}

fn time(text: &str, bare_unit: &str) -> Option<Duration> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    // To humantime a capital M is a month.
    let mut text = text.to_ascii_lowercase();
    // humantime wants a digit before the point.
    if text.starts_with('.') {
        text.insert(0, '0');
    }
    if !text.contains(char::is_alphabetic) {
        text.push_str(bare_unit);
    }
    let time = humantime::parse_duration(&text).ok()?;
    (time.is_zero() || (Duration::from_millis(1)..=YEAR).contains(&time)).then_some(time)
}

/// The directory must leave room for a file name, since a socket's path has 107 bytes at most.
pub(super) fn socket_directory() -> Form<PathBuf> {
    Form::plain("an absolute path of up to 80 bytes", |text| {
        (text.starts_with('/') && text.len() <= 80).then(|| text.into())
    })
}

/// A bare word is more likely meant as a switch than as a name.
pub(super) fn directory_or_off() -> Form<Option<PathBuf>> {
    let accepted = "off, or a directory, such as /tmp/traces or ./traces";
    Form::plain(accepted, |text| {
        if text.is_empty() || switch(text) == Some(false) {
            return Some(None);
        }
        (text.contains('/') || text == ".").then(|| Some(text.into()))
    })
}

const SIZES: &str = "a size from 1M to 64G; M and G are powers of 1024";

pub(super) fn size() -> Form<u64> {
    Form::plain(SIZES, bytes)
}

pub(super) fn size_or_off() -> Form<u64> {
    Form::plain(format!("off, or {SIZES}"), |text| match switch(text) {
        Some(false) => Some(0),
        _ => bytes(text),
    })
}

fn bytes(text: &str) -> Option<u64> {
    let text = text.to_ascii_uppercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match unit {
        "" | "B" => 0,
        "K" | "KI" | "KB" | "KIB" => 10,
        "M" | "MI" | "MB" | "MIB" => 20,
        "G" | "GI" | "GB" | "GIB" => 30,
        _ => return None,
    };
    let bytes = (number.trim().parse::<f64>().ok()? * f64::from(1 << shift)) as u64;
    (1 << 20..=64 << 30).contains(&bytes).then_some(bytes)
}

pub(super) fn ports() -> Form<RangeInclusive<u16>> {
    Form::plain("PORT or FIRST-LAST, from 1 to 65535", |text| {
        let separators = ["-", "\u{2013}", ":", ".."];
        let ends = separators.iter().find_map(|it| text.split_once(it));
        let (first, last) = ends.unwrap_or((text, text));
        let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (first > 0 && first <= last).then_some(first..=last)
    })
}

pub(super) fn transports() -> Form<Transports> {
    let accepted = "a comma-separated list of verbs, tcp, shm and cuda-ipc";
    Form::plain(accepted, |text| {
        let mut listed = Transports::default();
        let separates = |c: char| c.is_whitespace() || ",;".contains(c) || QUOTES.contains(&c);
        for name in text.split(separates) {
            match name.to_ascii_lowercase().as_str() {
                "" => {}
                "verbs" => listed.verbs = true,
                "tcp" => listed.tcp = true,
                "shm" => listed.shm = true,
                "cuda-ipc" | "cuda_ipc" | "cudaipc" => listed.cuda_ipc = true,
                _ => return None,
            }
        }
        Some(listed)
    })
}

pub(super) fn profile() -> Form<Profile> {
    Form::plain("none, tcp, wan, shm or cuda-ipc", |text| {
        let letters = |text: &str| text.to_ascii_lowercase().replace(['-', '_', ' '], "");
        let named = (Profile::ALL.into_iter()).find(|it| letters(it.name()) == letters(text));
        named.or((switch(text) == Some(false)).then_some(Profile::None))
    })
}

pub(super) fn on_or_off() -> Form<bool> {
    Form::plain("on or off", switch)
}

pub(super) fn gpu_direct() -> Form<GpuDirect> {
    Form::plain("auto, on or off", |text| match switch(text) {
        Some(true) => Some(GpuDirect::On),
        Some(false) => Some(GpuDirect::Off),
        None => text.eq_ignore_ascii_case("auto").then_some(GpuDirect::Auto),
    })
}

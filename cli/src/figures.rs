//! Rates, counts, times and readings in a few characters.

use braid::tools::report::{Reading, Times};

/// A reading is shown with its age from this many seconds on.
const NOTABLE_AGE: f64 = 5.0;

pub fn reading(reading: &Reading) -> String {
    let mut text = format!(
        "{} while busy, delay {}",
        rate(Some(reading.bytes_per_second)),
        delay(reading.delay_seconds)
    );
    match reading.loss.map(|it| 100.0 * it) {
        None => {}
        Some(0.0) => text += ", loss 0",
        Some(..0.01) => text += ", loss <0.01%",
        Some(percent) => text += &format!(", loss {percent:.2}%"),
    }
    if reading.seconds_ago >= NOTABLE_AGE {
        text += &format!(" ({} ago)", duration(reading.seconds_ago));
    }
    text
}

/// The shares of the time, unless none has passed.
pub fn shares(times: Times) -> Option<String> {
    let (wire, peer, application) = (
        times.wire_seconds,
        times.peer_seconds,
        times.application_seconds,
    );
    let percent = |seconds: f64| 100.0 * seconds / (wire + peer + application);
    let [w, p, a] = [wire, peer, application].map(percent);
    (wire + peer + application > 0.0).then(|| format!("wire {w:.0}%, peer {p:.0}%, app {a:.0}%"))
}

pub fn rate(bytes_a_second: Option<f64>) -> String {
    match bytes_a_second.map(scaled) {
        None => "-".into(),
        Some((number, _)) if number == "0" => number,
        Some((number, prefix)) => format!("{number} {prefix}B/s"),
    }
}

/// Ports are sold by the bit.
pub fn bit_rate(bytes_a_second: f64) -> String {
    let (number, prefix) = scaled(8.0 * bytes_a_second);
    format!("{number} {prefix}bit/s")
}

pub fn count(count: u64) -> String {
    let (number, prefix) = scaled(count as f64);
    match count {
        ..100_000 => count.to_string(),
        _ => number + prefix,
    }
}

pub fn duration(seconds: f64) -> String {
    match seconds as u64 {
        0..10 => format!("{seconds:.1}s"),
        whole @ 10..60 => format!("{whole}s"),
        whole @ 60..3600 => format!("{}m{:02}s", whole / 60, whole % 60),
        whole => format!("{}h{:02}m", whole / 3600, whole / 60 % 60),
    }
}

pub fn delay(seconds: f64) -> String {
    match seconds {
        ..0.001 => format!("{:.0} us", seconds * 1e6),
        ..0.01 => format!("{:.1} ms", seconds * 1e3),
        ..1.0 => format!("{:.0} ms", seconds * 1e3),
        _ => format!("{seconds:.1} s"),
    }
}

/// Returns the value in at most three digits, and its SI prefix.
fn scaled(mut value: f64) -> (String, &'static str) {
    let mut prefixes = ["k", "M", "G", "T", "P", "E"].into_iter();
    let mut prefix = "";
    while value >= 999.5
        && let Some(next) = prefixes.next()
    {
        value /= 1000.0;
        prefix = next;
    }
    let decimals = usize::from(value < 99.95 && !prefix.is_empty());
    (format!("{value:.decimals$}"), prefix)
}

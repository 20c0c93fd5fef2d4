//! The forms that a setting's value may take.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::NameFilter;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transports {
    pub verbs: bool,
    pub tcp: bool,
    pub shm: bool,
    pub cuda_ipc: bool,
}

impl Transports {
    pub const ALL: Self = Self {
        verbs: true,
        tcp: true,
        shm: true,
        cuda_ipc: true,
    };

    pub fn and(self, other: Self) -> Self {
        Self {
            verbs: self.verbs && other.verbs,
            tcp: self.tcp && other.tcp,
            shm: self.shm && other.shm,
            cuda_ipc: self.cuda_ipc && other.cuda_ipc,
        }
    }

    /// Whether one of them works within a machine.
    pub fn is_local(self) -> bool {
        self.shm || self.cuda_ipc
    }
}

/// As `BRAID_TRANSPORTS` takes it.
impl fmt::Display for Transports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = [
            self.verbs.then_some("verbs"),
            self.tcp.then_some("tcp"),
            self.shm.then_some("shm"),
            self.cuda_ipc.then_some("cuda-ipc"),
        ];
        f.write_str(&names.into_iter().flatten().collect::<Vec<_>>().join(","))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuDirect {
    Auto,
    On,
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() {
            Self::V4
        } else {
            Self::V6
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    pub address: IpAddr,
    pub prefix: u32,
}

impl Subnet {
    pub fn contains(&self, address: IpAddr) -> bool {
        let shared_bits = match (self.address, address) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared_bits >= self.prefix
    }
}

impl fmt::Display for Subnet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.prefix)
    }
}

type Parser<T> = Box<dyn Fn(&str) -> Option<T>>;

pub(super) struct Form<T> {
    pub accepted: String,
    pub parse: Parser<T>,
}

fn form<T>(accepted: impl Into<String>, parse: impl Fn(&str) -> Option<T> + 'static) -> Form<T> {
    Form {
        accepted: accepted.into(),
        parse: Box::new(parse),
    }
}

pub(super) fn optional<T: 'static>(inner: Form<T>) -> Form<Option<T>> {
    let parse = inner.parse;
    form(inner.accepted, move |text| match text {
        "" => Some(None),
        _ => parse(text).map(Some),
    })
}

pub(super) fn text(accepted: &str) -> Form<String> {
    form(accepted, |text| Some(text.to_owned()))
}

/// As in NCCL, every integer but 0 is true.
pub(super) fn flag() -> Form<bool> {
    form("0 or 1", |text| c_integer(text).map(|value| value != 0))
}

pub(super) fn integer<T: TryFrom<i64>>(range: RangeInclusive<i64>) -> Form<T> {
    let accepted = match *range.end() {
        end if end >= super::COUNT => format!("an integer from {} up", range.start()),
        end => format!("an integer from {} to {end}", range.start()),
    };
    form(accepted, move |text| {
        c_integer(text)
            .filter(|value| range.contains(value))?
            .try_into()
            .ok()
    })
}

/// An integer, or the one by which NCCL means "not set".
pub(super) fn integer_or<T: TryFrom<i64> + 'static>(
    unset: i64,
    range: RangeInclusive<i64>,
) -> Form<Option<T>> {
    let Form { accepted, parse } = integer(range);
    form(format!("{unset}, or {accepted}"), move |text| {
        if c_integer(text)? == unset {
            Some(None)
        } else {
            parse(text).map(Some)
        }
    })
}

/// Decimal, `0x` hexadecimal or `0` octal, as `strtoll` reads them.
fn c_integer(text: &str) -> Option<i64> {
    let text = text.trim();
    let (sign, digits) = match text.strip_prefix('-') {
        Some(rest) => (-1, rest),
        None => (1, text.strip_prefix('+').unwrap_or(text)),
    };
    let (radix, digits) = match digits.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &digits[2..]),
        [b'0', _, ..] => (8, &digits[1..]),
        _ => (10, digits),
    };
    if digits.starts_with(['+', '-']) {
        return None;
    }
    Some(sign * i64::from_str_radix(digits, radix).ok()?)
}

/// The time that `off` stands for. It is a century, so that it can be added to an `Instant`.
pub const NEVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub(super) fn duration_or_never() -> Form<Duration> {
    let accepted = format!("off, or {TIMES}; a bare number is seconds");
    form(accepted, |text| {
        if text.trim().eq_ignore_ascii_case("off") {
            return Some(NEVER);
        }
        time(text, "s").filter(|time| !time.is_zero())
    })
}

pub(super) fn duration_or_zero() -> Form<Duration> {
    form(format!("0, or {TIMES}; a bare number is seconds"), |text| {
        time(text, "s")
    })
}

pub(super) fn duration_or_off() -> Form<Option<Duration>> {
    form(
        format!("off, or {TIMES}; a bare number is milliseconds"),
        |text| match text.trim().eq_ignore_ascii_case("off") {
            true => Some(None),
            false => time(text, "ms").filter(|time| !time.is_zero()).map(Some),
        },
    )
}

const TIMES: &str = "a time from 1ms to a year, such as 500ms, 30s, 2m or 1h";

/// Also takes 0.
fn time(text: &str, bare_unit: &str) -> Option<Duration> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let seconds = match if unit.is_empty() { bare_unit } else { unit } {
        "ms" => 1e-3,
        "s" => 1.0,
        "m" | "min" => 60.0,
        "h" => 3600.0,
        _ => return None,
    };
    let number = number.trim().parse::<f64>().ok()?;
    let time = Duration::try_from_secs_f64(number * seconds).ok()?;
    (number == 0.0 || (Duration::from_millis(1)..=YEAR).contains(&time)).then_some(time)
}

/// A socket's whole path may have 107 bytes.
pub(super) fn socket_directory() -> Form<PathBuf> {
    form("an absolute path of up to 80 bytes", |text| {
        (text.starts_with('/') && text.len() <= 80).then(|| text.into())
    })
}

/// A bare word is more likely meant as a switch than as a name.
pub(super) fn directory() -> Form<PathBuf> {
    form("a directory, such as /tmp/traces or ./traces", |text| {
        (text.contains('/') || text == ".").then(|| text.into())
    })
}

pub(super) fn size() -> Form<u64> {
    form(
        "a size from 1M to 64G; M and G are powers of 1024",
        |text| {
            let text = text.trim().to_ascii_uppercase();
            let (number, unit) =
                text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
            let shift = match unit {
                "" => 0,
                "K" | "KB" | "KIB" => 10,
                "M" | "MB" | "MIB" => 20,
                "G" | "GB" | "GIB" => 30,
                _ => return None,
            };
            let bytes = number.trim().parse::<u64>().ok()?.checked_mul(1 << shift)?;
            (1 << 20..=64 << 30).contains(&bytes).then_some(bytes)
        },
    )
}

pub(super) fn ports() -> Form<RangeInclusive<u16>> {
    form("PORT or FIRST-LAST, from 1 to 65535", |text| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (first > 0 && first <= last).then_some(first..=last)
    })
}

pub(super) fn transports() -> Form<Transports> {
    form(
        "a comma-separated list of verbs, tcp, shm and cuda-ipc",
        |text| {
            let mut listed = Transports {
                verbs: false,
                tcp: false,
                shm: false,
                cuda_ipc: false,
            };
            for name in text.split(',') {
                match name.trim().to_ascii_lowercase().as_str() {
                    "verbs" => listed.verbs = true,
                    "tcp" => listed.tcp = true,
                    "shm" => listed.shm = true,
                    "cuda-ipc" => listed.cuda_ipc = true,
                    _ => return None,
                }
            }
            Some(listed)
        },
    )
}

pub(super) fn gpu_direct() -> Form<GpuDirect> {
    form("auto, on or off", |text| {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Some(GpuDirect::Auto),
            "on" | "1" => Some(GpuDirect::On),
            "off" | "0" => Some(GpuDirect::Off),
            _ => None,
        }
    })
}

pub(super) fn family() -> Form<Family> {
    form("AF_INET or AF_INET6", |text| match text.trim() {
        "AF_INET" => Some(Family::V4),
        "AF_INET6" => Some(Family::V6),
        _ => None,
    })
}

pub(super) fn subnet() -> Form<Subnet> {
    form(
        "ADDRESS/PREFIX, such as 192.0.2.0/24 or 2001:db8::/32",
        |text| {
            let (address, prefix) = text.trim().split_once('/')?;
            let (address, prefix): (IpAddr, u32) = (address.parse().ok()?, prefix.parse().ok()?);
            (prefix <= if address.is_ipv4() { 32 } else { 128 })
                .then_some(Subnet { address, prefix })
        },
    )
}

pub(super) fn adapter_filter() -> Form<NameFilter> {
    form(
        "[^][=]NAME[:PORT[:RAIL[:PLANE]]],... with up to 32 entries",
        NameFilter::of_adapters,
    )
}

pub(super) fn interface_filter() -> Form<Option<NameFilter>> {
    // NCCL ignores a value of one character.
    form("[^][=]NAME,... with up to 16 entries", |text| {
        match text.len() {
            0 | 1 => Some(None),
            _ => NameFilter::of_interfaces(text).map(Some),
        }
    })
}

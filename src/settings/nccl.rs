//! The forms of NCCL's and RCCL's variables. They read a text as NCCL does, right or wrong, so that a
//! job which runs on NCCL's own transports runs with the same values here.

use std::ffi::CString;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::form::{Form, Parsed};
use super::{Family, NameFilter, Subnet};

/// The most that a C `int` holds.
pub(super) const COUNT: i64 = i32::MAX as i64;
const FLAG: &str = "0 or 1";

/// Truncates a number to a C `int`.
pub(super) fn c_int(number: i64) -> i64 {
    (number as i32).into()
}

pub(super) fn text(accepted: &str) -> Form<String> {
    Form::plain(accepted, |text| Some(text.to_owned()))
}

/// A flag for which every integer but 0 is on.
pub(super) fn flag() -> Form<bool> {
    Form::new(FLAG, |text| {
        Some(number(text, FLAG, |n| n)?.map(|n| n != 0))
    })
}

/// A flag for which only 1 is on.
pub(super) fn strict_flag() -> Form<bool> {
    Form::new(FLAG, |text| {
        Some(number(text, FLAG, |n| (n == 1).into())?.map(|n| n == 1))
    })
}

/// A flag that describes NCCL's own behaviour, and for which off is the safe reading. NCCL 2.30
/// reads a text that is not a number as off, and 2.32 keeps the default.
pub(super) fn flag_off_in_doubt() -> Form<bool> {
    let parse = flag().parse;
    Form::new(FLAG, move |text| {
        Some(parse(text).unwrap_or_else(|| Parsed {
            value: false,
            warning: Some(format!("0 is used; write {FLAG}")),
        }))
    })
}

/// An integer in a range. `outside` maps any other number into the range.
pub(super) fn integer<T: TryFrom<i64>>(
    range: RangeInclusive<i64>,
    outside: fn(i64) -> i64,
) -> Form<T> {
    let accepted = describe(&range);
    Form::new(accepted.clone(), move |text| {
        let fit = |n| if range.contains(&n) { n } else { outside(n) };
        let Parsed { value, warning } = number(text, &accepted, fit)?;
        let value = value.try_into().ok()?;
        Some(Parsed { value, warning })
    })
}

/// An [`integer`], or the value by which NCCL means "not set". `outside` may return that value too.
pub(super) fn integer_or<T: TryFrom<i64>>(
    unset: i64,
    range: RangeInclusive<i64>,
    outside: fn(i64) -> i64,
) -> Form<Option<T>> {
    let accepted = format!("{unset}, or {}", describe(&range));
    Form::new(accepted.clone(), move |text| {
        let is_valid = |n| n == unset || range.contains(&n);
        let fit = |n| if is_valid(n) { n } else { outside(n) };
        let reading = number(text, &accepted, fit)?;
        Some(reading.map(|n| n.try_into().ok().filter(|_| n != unset)))
    })
}

fn describe(range: &RangeInclusive<i64>) -> String {
    match *range.end() {
        COUNT.. => format!("an integer from {} up", range.start()),
        end => format!("an integer from {} to {end}", range.start()),
    }
}

/// Reads the C literal that starts the text, and warns if the result is not what a person would
/// expect.
fn number(text: &str, accepted: &str, fit: impl Fn(i64) -> i64) -> Option<Parsed<i64>> {
    let (written, rest) = leading_integer(text, 0)?;
    let value = fit(written);
    let is_octal = leading_integer(text, 10).is_some_and(|it| it.0 != written && it.0 != 0);
    let rest = rest.trim().trim_end_matches([',', ';']);
    let fix = if is_octal {
        ", without a leading 0"
    } else if !rest.is_empty() && !rest.starts_with('#') {
        ", with nothing after the digits"
    } else if value != written {
        ""
    } else {
        return Some(Parsed::of(value));
    };
    let warning = Some(format!("{value} is used; write {accepted}{fix}"));
    Some(Parsed { value, warning })
}

/// The number that `strtoll` finds, and the text after it. `None` if there is none, or it overflows.
pub(super) fn leading_integer(text: &str, base: i32) -> Option<(i64, &str)> {
    let terminated = CString::new(text).ok()?;
    let (start, mut end) = (terminated.as_ptr(), std::ptr::null_mut());
    // SAFETY: `start` is a C string that outlives the call, and `errno` is this thread's own.
    let (number, error) = unsafe {
        *libc::__errno_location() = 0;
        let number = libc::strtoll(start, &mut end, base);
        (number, *libc::__errno_location())
    };
    let len = end.addr() - start.addr();
    (error == 0 && len > 0).then(|| (number, &text[len..]))
}

pub(super) fn family() -> Form<Family> {
    Form::plain("AF_INET or AF_INET6", |text| match text {
        "AF_INET" => Some(Family::V4),
        "AF_INET6" => Some(Family::V6),
        _ => None,
    })
}

pub(super) fn subnet() -> Form<Subnet> {
    let accepted = "ADDRESS/PREFIX, such as 192.0.2.0/24 or 2001:db8::/32";
    Form::new(accepted, move |text| {
        let (address, prefix) = text.split_once('/')?;
        let address: IpAddr = address.parse().ok()?;
        let (prefix, rest) = leading_integer(prefix, 10)?;
        let bits = if address.is_ipv4() { 32 } else { 128 };
        let prefix = u32::try_from(prefix).ok().filter(|&it| it <= bits)?;
        let value = Subnet { address, prefix };
        let has_more = !rest.trim().is_empty();
        let warning = has_more.then(|| format!("{value} is used; write one {accepted}"));
        Some(Parsed { value, warning })
    })
}

pub(super) fn adapter_filter() -> Form<NameFilter> {
    let most = NameFilter::MAX_ADAPTERS;
    let accepted = format!("[^][=]NAME[:PORT[:RAIL[:PLANE]]],... with up to {most} entries");
    Form::new(accepted, |text| {
        Some(checked(NameFilter::of_adapters(text)))
    })
}

pub(super) fn interface_filter() -> Form<NameFilter> {
    let most = NameFilter::MAX_INTERFACES;
    let accepted =
        format!("[^][=]NAME,... with up to {most} entries, and at least 2 characters in all");
    Form::new(accepted, |text| {
        NameFilter::of_interfaces(text).map(checked)
    })
}

fn checked(filter: NameFilter) -> Parsed<NameFilter> {
    Parsed {
        warning: filter.mistake.clone(),
        value: filter,
    }
}

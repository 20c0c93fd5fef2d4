//! NCCL's lists of device names, as in `NCCL_IB_HCA=^=mlx5_1:1,mlx5_2`.

use std::fmt;

use super::form::QUOTES;
use super::nccl::leading_integer;

#[derive(Clone, Debug)]
pub struct NameFilter {
    text: String,
    excludes: bool,
    whole_names: bool,
    entries: Vec<Entry>,
    /// A warning about the first entry that NCCL reads differently than its author likely meant.
    pub(super) mistake: Option<String>,
}

/// The rail and plane that the filter gives a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    pub rail: Option<i16>,
    pub plane: Option<i16>,
}

#[derive(Clone, Debug)]
struct Entry {
    name: String,
    port: Option<i16>,
    placement: Placement,
}

impl NameFilter {
    pub(super) const MAX_ADAPTERS: usize = 32;
    pub(super) const MAX_INTERFACES: usize = 16;

    pub fn of_adapters(text: &str) -> Self {
        Self::parse(text, Self::MAX_ADAPTERS)
    }

    /// `None` for a value of one byte, which NCCL ignores.
    pub fn of_interfaces(text: &str) -> Option<Self> {
        (text.len() > 1).then(|| Self::parse(text, Self::MAX_INTERFACES))
    }

    pub fn excludes(&self) -> bool {
        self.excludes
    }

    /// The names in the list that match none of `present`.
    pub fn unmatched_names(&self, present: &[String]) -> Vec<&str> {
        let is_unmatched = |entry: &&Entry| !present.iter().any(|name| self.matches(entry, name));
        let unmatched = self.entries.iter().filter(is_unmatched);
        unmatched.map(|entry| entry.name.as_str()).collect()
    }

    /// Returns the port's placement, or `None` if the filter excludes the port.
    pub fn admit(&self, name: &str, port: Option<u8>) -> Option<Placement> {
        let entry = self.entries.iter().find(|entry| {
            self.matches(entry, name) && entry.port.zip(port).is_none_or(|(a, b)| a == i16::from(b))
        });
        let listed = entry.is_some() || self.entries.is_empty();
        (listed != self.excludes).then(|| entry.map(|entry| entry.placement).unwrap_or_default())
    }

    fn matches(&self, entry: &Entry, name: &str) -> bool {
        if self.whole_names {
            name == entry.name
        } else {
            name.starts_with(&entry.name)
        }
    }

    fn parse(text: &str, limit: usize) -> Self {
        let list = text.strip_prefix('^').unwrap_or(text);
        let names = list.strip_prefix('=').unwrap_or(list);
        let mut entries: Vec<_> = names.split(',').filter_map(Entry::parse).collect();
        let excess = entries.split_off(limit.min(entries.len()));
        let too_long = excess.first().map(|first| {
            let name = &first.name;
            format!(
                "the entries from {name:?} on are ignored; list {limit} at most, or use prefixes"
            )
        });
        Self {
            text: text.to_owned(),
            excludes: text.starts_with('^'),
            whole_names: list.starts_with('='),
            entries,
            mistake: names.split(',').find_map(mistake_in).or(too_long),
        }
    }
}

impl Entry {
    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split(':');
        let name = fields.next().filter(|name| !name.is_empty())?;
        let mut number = || {
            let field = fields.next().filter(|field| !field.is_empty())?;
            Some(leading_integer(field, 10).map_or(0, |(number, _)| number as i16))
        };
        Some(Self {
            name: name.to_owned(),
            port: number().filter(|&port| port != -1),
            placement: Placement {
                rail: number().filter(|&rail| rail >= 0),
                plane: number().filter(|&plane| plane >= 0),
            },
        })
    }
}

/// For an entry that is likely a mistake, explains how NCCL reads it and what to write instead.
fn mistake_in(entry: &str) -> Option<String> {
    let mut fields = entry.split(':');
    let name = fields.next()?;
    let is_odd = |c: char| !c.is_ascii_graphic() || "#;*$".contains(c);
    let fix = if name.contains(QUOTES) {
        "remove the quotes"
    } else if name.starts_with(['^', '=']) {
        "write ^ and = once, in that order, before the whole list"
    } else if name.contains(is_odd) {
        "write only names, with a comma and nothing else between them"
    } else {
        let is_number = |field: &str| field.is_empty() || field.trim().parse::<i16>().is_ok();
        let field = fields.find(|field| !is_number(field))?;
        return Some(format!(
            "only the leading digits of {field:?} count, and none count as 0; write a number there"
        ));
    };
    Some(format!(
        "{name:?} is taken for a name, with every character in it; {fix}"
    ))
}

impl fmt::Display for NameFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.text)
    }
}

//! Where commands meet, as users write it.

use std::fmt;

pub const DEFAULT_PORT: u16 = 18620;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// Empty for every address of this host.
    pub host: String,
    pub port: u16,
}

impl Address {
    pub fn parse_peer(text: &str) -> Result<Self, &'static str> {
        let address = Some(Self::parse(text)?).filter(|address| !address.host.is_empty());
        address.ok_or("expected the peer's name or address")
    }

    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let text = text.trim();
        let bracketed = text.strip_prefix('[').and_then(|it| it.split_once(']'));
        let (host, port) = match bracketed {
            Some((host, "")) => (host, None),
            Some((host, rest)) => (host, Some(rest.strip_prefix(':').unwrap_or_default())),
            // A bare IPv6 address.
            None if text.matches(':').count() > 1 => (text, None),
            None => (text.split_once(':')).map_or((text, None), |(host, port)| (host, Some(port))),
        };
        // The resolver would take a bare number for an IPv4 address.
        if host.parse::<u32>().is_ok() {
            return Err("a port needs a colon before it");
        }
        let port = port.map_or(Ok(DEFAULT_PORT), str::parse);
        Ok(Self {
            host: host.into(),
            port: port.map_err(|_| "expected a port from 0 to 65535 after the colon")?,
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_may_leave_out_their_port() {
        for (text, whole) in [
            ("node7", "node7:18620"),
            ("node7:9", "node7:9"),
            ("192.0.2.1", "192.0.2.1:18620"),
            ("2001:db8::1", "[2001:db8::1]:18620"),
            ("[2001:db8::1]", "[2001:db8::1]:18620"),
            ("[fe80::1%eth0]:9", "[fe80::1%eth0]:9"),
            (":9", ":9"),
        ] {
            assert_eq!(Address::parse(text).unwrap().to_string(), whole);
        }
        for text in ["", ":9", "9", "node7:", "node7:65536", "[::1]9"] {
            assert!(Address::parse_peer(text).is_err(), "{text}");
        }
    }
}

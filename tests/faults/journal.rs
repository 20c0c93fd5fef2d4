//! The story of a run, and what one rank's plugin has logged.

use std::fmt::Display;
use std::sync::LazyLock;
use std::time::Instant;

/// Adds a line to the story, which is shown if the run fails.
pub fn note(text: impl Display) {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let line = format!("{:7.3} {text}\n", START.elapsed().as_secs_f64());
    print!("{line}");
}

#[derive(Clone, Default)]
pub struct Log {
    lines: Vec<(bool, String)>,
}

/// A failover or a failback.
#[derive(Debug)]
pub struct Move {
    pub back: bool,
    pub peer: String,
    pub left: Path,
    pub now: Path,
    pub pause_ms: f64,
}

#[derive(Debug, PartialEq)]
pub struct Path {
    pub transport: String,
    pub routes: String,
}

impl Log {
    /// Joins the pieces of a line that was too long for NCCL's logger.
    pub fn push(&mut self, warning: bool, text: String) {
        match (text.strip_prefix("NET/Braid : ... "), self.lines.last_mut()) {
            (Some(rest), Some((_, start))) => *start += rest,
            _ => self.lines.push((warning, text)),
        }
    }

    pub fn containing(&self, part: &str) -> Vec<&str> {
        let texts = self.lines.iter().map(|(_, text)| text.as_str());
        texts.filter(|text| text.contains(part)).collect()
    }

    pub fn warnings(&self) -> Vec<&str> {
        let warnings = self.lines.iter().filter(|(warning, _)| *warning);
        warnings.map(|(_, text)| text.as_str()).collect()
    }

    /// Panics at a line that lacks the peer, a path, the cause or the pause.
    pub fn moves(&self) -> Vec<Move> {
        let parse = |text: &str| {
            let back = text.contains("failback with ");
            let (_, rest) = text.split_once(if back {
                "failback with "
            } else {
                "failover with "
            })?;
            Some(Move::parse(back, rest).unwrap_or_else(|| panic!("a malformed line: {text}")))
        };
        self.warnings().into_iter().filter_map(parse).collect()
    }

    /// The path that the newest link to `peer` began on.
    pub fn first_path(&self, peer: &str) -> Path {
        let start = format!("sending to {peer} over ");
        let lines = self.containing(&start);
        let path = lines.last().and_then(|line| {
            let (_, rest) = line.split_once(&start)?;
            Path::parse(rest.split_once([';', ')'])?.0)
        });
        path.unwrap_or_else(|| panic!("no line says `{start}TRANSPORT (ROUTES`"))
    }
}

impl Move {
    fn parse(back: bool, text: &str) -> Option<Self> {
        let (peer, rest) = text.split_once(": left ")?;
        let (left, rest) = rest.split_once(") since ")?;
        let (cause, rest) = rest.split_once("; now over ")?;
        let (now, rest) = rest.split_once("); paused ")?;
        (!cause.is_empty()).then_some(Self {
            back,
            peer: peer.to_owned(),
            left: Path::parse(left)?,
            now: Path::parse(now)?,
            pause_ms: rest.split_once(" ms")?.0.parse().ok()?,
        })
    }
}

impl Path {
    fn parse(text: &str) -> Option<Self> {
        let (transport, routes) = text.split_once(" (")?;
        Some(Self {
            transport: transport.to_owned(),
            routes: routes.to_owned(),
        })
    }

    /// Whether a route names this interface, or the RDMA device on it.
    pub fn uses(&self, nic: &str) -> bool {
        let device = format!("_{nic}:1");
        let mut words = self.routes.split(' ');
        words.any(|word| word == nic || word.ends_with(&device))
    }
}

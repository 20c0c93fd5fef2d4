//! The table of ranks, their peers, and the paths to those.

use std::cmp::Reverse;

use anstyle::Style;
use braid::tools::report::{
    Counts, Direction, End, Path, PathState, Peer, PeerState, Times, Transport,
};
use unicode_width::UnicodeWidthStr;

use super::findings::name_of;
use super::view::View;
use crate::figures::{self, count, rate};
use crate::line::{Line, pad};
use crate::ranks::Rank;
use crate::style::{BAD, FAINT, GOOD, HEADING, PLAIN, WARNING, sanitize};

const TITLES: [&str; 6] = [
    "RANK, PEER, PATH",
    "STATE",
    "SEND",
    "RECV",
    "RETRIES",
    "FAILOVERS",
];
/// The width of all columns but the first.
const FIGURES_WIDTH: usize = 49;
const MIN_NAME_WIDTH: usize = 12;
const MEASURED_INDENT: &str = "      ";

pub struct Table {
    pub heading: Line,
    pub rows: Vec<Line>,
}

enum Row {
    Figures {
        style: Style,
        name: String,
        /// This replaces `name` if there is room.
        long_name: String,
        state: (Style, &'static str),
        sum: Sum,
    },
    Remark(Style, String),
    /// What was measured of the path above. The parts share a line if there is room.
    Measured(Vec<String>),
}

#[derive(Clone, Copy, Default)]
struct Sum {
    sending: Option<f64>,
    receiving: Option<f64>,
    counts: Counts,
}

impl Table {
    pub fn into_lines(self) -> Vec<Line> {
        [vec![self.heading], self.rows].concat()
    }
}

pub fn of(view: &View, width: usize, with_paths: bool) -> Table {
    of_ranks(view, &view.ranks, width, with_paths)
}

pub fn of_ranks(view: &View, ranks: &[Rank], width: usize, with_paths: bool) -> Table {
    let rows_of = |rank| rank_rows(view, rank, with_paths);
    let rows: Vec<_> = ranks.iter().flat_map(rows_of).collect();
    let widths = rows.iter().map(|row| match row {
        Row::Figures { long_name, .. } => sanitize(long_name).width(),
        Row::Remark(..) | Row::Measured(_) => 0,
    });
    let longest = widths.fold(TITLES[0].len(), usize::max);
    let room = width.saturating_sub(FIGURES_WIDTH).max(MIN_NAME_WIDTH);
    let line = |style, state_style, [name, state, send, receive, retries, failovers]: [&str; 6]| {
        let figures = format!("{send:>9}{receive:>11}{retries:>9}{failovers:>10}");
        (Line::of(style, &pad(name, longest.min(room))))
            .and(state_style, &format!(" {state:<9}"))
            .and(style, &figures)
    };
    let render = |row: &Row| match row {
        Row::Remark(style, text) => vec![Line::of(*style, text)],
        Row::Measured(parts) => {
            let joined = [parts.join("; ")];
            let fits = MEASURED_INDENT.len() + joined[0].len() <= width;
            let lines = if fits { &joined[..] } else { parts };
            let line = |text: &String| Line::of(FAINT, MEASURED_INDENT).and(FAINT, text);
            lines.iter().map(line).collect()
        }
        Row::Figures {
            style,
            name,
            long_name,
            state,
            sum,
        } => {
            let name = if longest <= room { long_name } else { name };
            let [send, receive] = [sum.sending, sum.receiving].map(rate);
            let [retries, failovers] = [sum.counts.retries, sum.counts.failovers].map(count);
            let cells = [name, state.1, &send, &receive, &retries, &failovers];
            vec![line(*style, state.0, cells)]
        }
    };
    let heading = Style::new().invert();
    Table {
        heading: line(heading, heading, TITLES),
        rows: rows.iter().flat_map(render).collect(),
    }
}

fn rank_rows(view: &View, rank: &Rank, with_paths: bool) -> Vec<Row> {
    let mut peers: Vec<_> = rank.peers().iter().collect();
    peers.sort_by_key(|peer| Reverse(peer.state));
    let mut sum = Sum::default();
    for peer in &peers {
        for path in &peer.paths {
            sum.add(view, rank, peer, path);
        }
    }
    // The totals include the peers that have gone.
    sum.counts = Counts::default();
    (rank.report.totals.iter()).for_each(|total| sum.counts += total.counts);
    let mut rows = vec![
        Row::Figures {
            style: HEADING,
            name: rank.name(),
            long_name: rank.name(),
            state: rank_state(rank),
            sum,
        },
        Row::Remark(FAINT, format!("  pid {}: {}", rank.pid, rank.command)),
    ];
    let nics = rank.report.nics.iter();
    let retries = nics.filter_map(|it| Some((&it.name, it.port_retries.filter(|&it| it > 0)?)));
    let retries: Vec<_> = retries
        .map(|(nic, n)| format!("{nic} {}", count(n)))
        .collect();
    if !retries.is_empty() {
        let retries = retries.join(", ");
        let text = format!("  retries by port, for all its users: {retries}");
        rows.push(Row::Remark(FAINT, text));
    }
    for peer in peers {
        let mut sum = Sum::default();
        for path in &peer.paths {
            sum.add(view, rank, peer, path);
        }
        let name = format!("  {}", peer.process);
        rows.push(Row::Figures {
            style: PLAIN,
            long_name: name.clone(),
            name,
            state: peer_state(peer.state),
            sum,
        });
        if with_paths {
            rows.extend(path_rows(view, rank, peer));
        }
    }
    rows
}

/// The two directions of a path share a row.
fn path_rows(view: &View, rank: &Rank, peer: &Peer) -> Vec<Row> {
    fn path_key(path: &Path) -> (Transport, [&String; 4]) {
        let (a, b) = (&path.local, &path.remote);
        (path.transport, [&a.nic, &b.nic, &a.address, &b.address])
    }
    let mut paths: Vec<_> = peer.paths.iter().collect();
    paths.sort_by_key(|path| path_key(path));
    let row = |paths: &[&Path]| {
        let mut sum = Sum::default();
        paths.iter().for_each(|it| sum.add(view, rank, peer, it));
        let states = paths.iter().map(|path| path.state);
        // An idle link stays on a path that the other direction has found dead.
        let is_moving = sum.sending > Some(0.0) || sum.receiving > Some(0.0);
        let state = states.min_by_key(|&state| match state {
            PathState::Silent => (0, state),
            PathState::Down if !is_moving => (1, state),
            PathState::Avoided if !is_moving => (1, state),
            _ => (2, state),
        });
        let (path, transport) = (paths[0], paths[0].transport.name());
        let named = |end: fn(&End) -> String| {
            if path.local.address.is_empty() {
                return format!("    {transport}");
            }
            let (local, remote) = (end(&path.local), end(&path.remote));
            format!("    {transport} {local} > {remote}")
        };
        let impairment = paths.iter().filter_map(|it| it.impairment()).max();
        let figures = Row::Figures {
            style: PLAIN,
            name: named(|end| name_of(end).into()),
            long_name: named(|end| format!("{} {}", end.nic, end.address).trim().to_owned()),
            state: match state.unwrap_or(path.state) {
                PathState::Active => impairment.map_or((GOOD, "active"), |it| (WARNING, it.name())),
                PathState::Silent => (BAD, "silent"),
                PathState::Down => (BAD, "down"),
                PathState::Held => (WARNING, "held"),
                PathState::Avoided => (WARNING, "avoided"),
                PathState::Drained => (WARNING, "drained"),
                PathState::Standby => (FAINT, "standby"),
                PathState::Closed => (FAINT, "closed"),
            },
            sum,
        };
        let measured = paths
            .iter()
            .flat_map(|it| measured_rows(it, view.times(rank, peer, it)));
        Vec::from_iter([figures].into_iter().chain(measured))
    };
    paths
        .chunk_by(|a, b| path_key(a) == path_key(b))
        .flat_map(row)
        .collect()
}

fn measured_rows(path: &Path, times: Option<Times>) -> Vec<Row> {
    let reading = path.reading.as_ref().map(figures::reading);
    // A large job has many idle paths, which need no second line.
    let times = times.filter(|it| reading.is_some() || it.wire_seconds + it.peer_seconds > 0.0);
    let whole = reading.into_iter().chain(times.and_then(figures::shares));
    let slowest = path
        .slowest_flows
        .first()
        .filter(|_| path.measured_flows > 1);
    let flows = slowest.map(|it| {
        format!(
            "slowest of {} flows: {}",
            path.measured_flows,
            figures::reading(it)
        )
    });
    let rows = [Vec::from_iter(whole), Vec::from_iter(flows)].into_iter();
    rows.filter(|parts| !parts.is_empty())
        .map(Row::Measured)
        .collect()
}

impl Sum {
    fn add(&mut self, view: &View, rank: &Rank, peer: &Peer, path: &Path) {
        self.counts += path.counts;
        let total = match path.direction {
            Direction::Send => &mut self.sending,
            Direction::Receive => &mut self.receiving,
        };
        if let Some(rate) = view.rate(rank, peer, path) {
            *total.get_or_insert(0.0) += rate;
        }
    }
}

pub fn rank_state(rank: &Rank) -> (Style, &'static str) {
    match rank.peers().iter().map(|peer| peer.state).max() {
        _ if rank.problem.is_some() => (BAD, "no answer"),
        Some(worst) if worst > PeerState::Closed => peer_state(worst),
        _ if rank.report.has_ended => (FAINT, "ended"),
        _ if rank.report.is_stored => (WARNING, "not ended"),
        Some(_) => peer_state(PeerState::Ok),
        None => (FAINT, "idle"),
    }
}

fn peer_state(state: PeerState) -> (Style, &'static str) {
    match state {
        PeerState::Ok => (GOOD, "ok"),
        PeerState::Closed => (FAINT, "closed"),
        PeerState::Connecting => (WARNING, "set-up"),
        PeerState::Degraded => (WARNING, "degraded"),
        PeerState::Waiting => (WARNING, "waiting"),
        PeerState::Down => (BAD, "down"),
        PeerState::Failed => (BAD, "failed"),
    }
}

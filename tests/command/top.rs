//! `braid top` in a real terminal, which tmux provides.

use std::process::Command;

use testkit::{Case, cases, until};

use crate::layout::{Layout, outcome, quietly};
use crate::ranks::{Rank, needs_namespaces};

pub fn cases() -> Vec<Case> {
    let mut all = cases![without_a_terminal_it_points_to_status];
    all.extend(cases![needs needs_tmux;
        it_follows_a_rank_and_the_keys_and_the_window,
        a_signal_gives_the_terminal_back,
    ]);
    let needs_both = || needs_tmux().map(String::from).or_else(needs_namespaces);
    all.extend(cases![needs needs_both; odd_names_keep_to_their_column]);
    all
}

fn needs_tmux() -> Option<&'static str> {
    let found = Command::new("tmux").arg("-V").output();
    found.err().map(|_| "it needs tmux")
}

/// A window of 80 by 24 in a server of its own. After `top` it shows how the terminal was left.
struct Terminal<'a>(&'a Layout);

impl<'a> Terminal<'a> {
    fn with_top(layout: &'a Layout, rank: &Rank, environment: &str) -> Self {
        let script = format!(
            "before=$(stty -g); {environment} sh -c 'echo $$ >pid; exec release/braid top \
             --interval 0.1 --pid {}'; echo status $?; [ $(stty -g) = $before ] && echo restored; \
             sleep 60",
            rank.pid()
        );
        let this = Self(layout);
        this.tmux(&["new-session", "-d", "-x80", "-y24", &script]);
        this
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        let mut command = self.0.command("tmux");
        command.args(["-u", "-f/dev/null", "-Stmux.socket"]);
        quietly(command.args(arguments).env("SHELL", "/bin/sh"))
    }

    /// The screen, once it is drawn whole and `fits`.
    fn when(&self, what: &str, fits: impl Fn(&str) -> bool) -> String {
        let capture = || self.tmux(&["capture-pane", "-p"]);
        until(what, || {
            Some(capture()).filter(|it| fits(it) && *it == capture())
        })
    }

    fn has_colour(&self) -> bool {
        self.tmux(&["capture-pane", "-pe"]).contains("\x1b[32m")
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        let mut command = self.0.command("tmux");
        let _ = command.args(["-Stmux.socket", "kill-server"]).output();
    }
}

fn without_a_terminal_it_points_to_status() {
    let (code, stdout, stderr) = outcome(&mut Layout::checkout("release").braid(&["top"]));
    assert!(code == Some(1) && stdout.is_empty() && stderr.contains("braid status"));
}

fn it_follows_a_rank_and_the_keys_and_the_window() {
    let (layout, rank) = Rank::in_checkout("tcp");
    let terminal = Terminal::with_top(&layout, &rank, "");
    let screen = terminal.when("a path shows", |it| it.contains(" active "));
    let rows: Vec<_> = screen.lines().collect();
    assert!(rows[0].starts_with("braid top   1 rank"), "{screen}");
    assert!(rows[1].ends_with("RETRIES FAILOVERS") && rows[23].starts_with("q quit"));
    assert!(terminal.has_colour());

    rank.post_receive();
    terminal.when("the wait shows", |it| {
        it.contains(" waiting ") && it.contains("waits to")
    });
    terminal.tmux(&["resize-window", "-x70", "-y6"]);
    terminal.when("it scrolls", |it| it.contains("rows 1 to 2 of 4"));
    terminal.tmux(&["send-keys", "End"]);
    terminal.when("the end shows", |it| {
        it.contains("rows 3 to 4") && it.contains(" active ")
    });
    terminal.tmux(&["send-keys", "p"]);
    terminal.when("the path is hidden", |it| it.contains("rows 2 to 3 of 3"));
    terminal.tmux(&["resize-window", "-x3", "-y2"]);
    terminal.when("it has shrunk", |it| it.starts_with("br~"));
    terminal.tmux(&["resize-window", "-x80", "-y24"]);
    drop(rank);
    terminal.when("the rank is gone", |it| it.contains("No rank"));
    terminal.tmux(&["send-keys", "q"]);
    terminal.when("it has ended", |it| it.trim() == "status 0\nrestored");
}

fn a_signal_gives_the_terminal_back() {
    let (layout, rank) = Rank::in_checkout("tcp");
    let terminal = Terminal::with_top(&layout, &rank, "NO_COLOR=1");
    terminal.when("a path shows", |it| it.contains(" active "));
    assert!(!terminal.has_colour());
    let pid = std::fs::read_to_string(layout.root.join("pid")).unwrap();
    quietly(Command::new("kill").arg(pid.trim()));
    terminal.when("it has ended", |it| it.trim() == "status 0\nrestored");
}

fn odd_names_keep_to_their_column() {
    let layout = Layout::checkout("release");
    let rank = Rank::start_in_odd_container(&layout);
    let terminal = Terminal::with_top(&layout, &rank, "");
    let screen = terminal.when("a path shows", |it| it.contains(" active "));
    let rows: Vec<_> = screen.lines().collect();
    assert!(
        rows[0].starts_with("braid top") && rows[2].contains("?[2J"),
        "{screen}"
    );
    let column = |row: usize, word| {
        let before = &rows[row][..rows[row].find(word).expect(&screen)];
        unicode_width::UnicodeWidthStr::width(before)
    };
    for (row, state) in [(2, " ok "), (4, " ok "), (5, " active ")] {
        assert_eq!(column(row, state), column(1, " STATE"), "{screen}");
    }
}

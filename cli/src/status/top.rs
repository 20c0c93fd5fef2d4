//! `braid top`: draws the screen, handles its keys, and restores the terminal.

use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anstream::{AutoStream, ColorChoice};
use anyhow::{Context, Result, ensure};
use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};

use super::findings;
use super::view::View;
use super::{NO_RANK, seconds, table};
use crate::line::{Line, wrap};
use crate::ranks::{self, Selection};
use crate::style::{FAINT, HEADING, counted};

const KEY_POLL: Duration = Duration::from_millis(50);
const MIN_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(after_help = "\
Keys:
  q, Esc                     quit
  p                          show or hide the paths
  arrows, PgUp, PgDn, Home   scroll

`braid status` prints the same once, with advice, and has --json.")]
pub struct TopOptions {
    #[command(flatten)]
    selection: Selection,
    /// Seconds between updates, 0.1 at the least
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    interval: Duration,
}

struct Screen {
    /// The first row of the table that is shown, and how many fit.
    scroll: usize,
    page: usize,
    shows_paths: bool,
    has_colour: bool,
}

pub fn top(options: &TopOptions) -> Result<()> {
    ensure!(
        std::io::stdout().is_terminal(),
        "top needs a terminal; for a pipe or a file, use `braid status`"
    );
    let is_ending = Arc::new(AtomicBool::new(false));
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGQUIT] {
        signal_hook::flag::register(signal, is_ending.clone())?;
    }
    let mut view = View::new(ranks::survey(&options.selection)?, None);
    // A rank that does not answer must not hold up the keys.
    let (deliver, surveys) = mpsc::sync_channel(0);
    let (selection, interval) = (options.selection.clone(), options.interval);
    std::thread::spawn(move || {
        let mut pause = MIN_INTERVAL;
        loop {
            std::thread::sleep(pause);
            let began = Instant::now();
            if deliver.send(ranks::survey(&selection)).is_err() {
                return;
            }
            pause = interval.saturating_sub(began.elapsed()).max(MIN_INTERVAL);
        }
    });
    let mut screen = Screen::open().context("cannot take over the terminal")?;
    screen.draw(&view)?;
    while !is_ending.load(Ordering::Relaxed) {
        if event::poll(KEY_POLL)? {
            if !screen.handle_event(&event::read()?) {
                break;
            }
        } else if let Ok(ranks) = surveys.try_recv() {
            view = View::new(ranks?, Some(&view));
        } else {
            continue;
        }
        screen.draw(&view)?;
    }
    Ok(())
}

impl Screen {
    fn open() -> Result<Self> {
        terminal::enable_raw_mode()?;
        let mut stdout = std::io::stdout();
        let this = Self {
            scroll: 0,
            page: 1,
            shows_paths: true,
            has_colour: AutoStream::choice(&stdout) != ColorChoice::Never,
        };
        execute!(stdout, terminal::EnterAlternateScreen, cursor::Hide)?;
        Ok(this)
    }

    /// Returns false if the user quits.
    fn handle_event(&mut self, event: &Event) -> bool {
        let Event::Key(key) = event else { return true };
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return false,
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return false,
            KeyCode::Char('p') => self.shows_paths = !self.shows_paths,
            KeyCode::Up | KeyCode::Char('k') => self.scroll = self.scroll.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => self.scroll += 1,
            KeyCode::PageUp => self.scroll = self.scroll.saturating_sub(self.page),
            KeyCode::PageDown | KeyCode::Char(' ') => self.scroll += self.page,
            KeyCode::Home => self.scroll = 0,
            KeyCode::End => self.scroll = usize::MAX,
            _ => {}
        }
        true
    }

    fn draw(&mut self, view: &View) -> Result<()> {
        let (width, height) = match terminal::size()? {
            (0, _) | (_, 0) => (80, 24),
            size => size,
        };
        let mut frame = Vec::new();
        for (row, line) in (0..height).zip(self.compose(view, width.into(), height.into())) {
            let text = line.render(width.into());
            queue!(frame, cursor::MoveTo(0, row), Clear(ClearType::CurrentLine))?;
            if self.has_colour {
                write!(frame, "{text}")?;
            } else {
                write!(frame, "{}", anstream::adapter::strip_str(&text))?;
            }
        }
        let mut stdout = std::io::stdout().lock();
        Ok(stdout.write_all(&frame).and_then(|()| stdout.flush())?)
    }

    /// The table keeps its place while findings come and go below it.
    fn compose(&mut self, view: &View, width: usize, height: usize) -> Vec<Line> {
        let mut table = table::of(view, width, self.shows_paths);
        if view.ranks.is_empty() {
            let lines = wrap(NO_RANK, width).into_iter();
            table.rows.extend(lines.map(|text| Line::of(FAINT, &text)));
        }
        let body = height.saturating_sub(3);
        let room = body.saturating_sub(table.rows.len()).max(body / 3);
        let notes = notes(view, width, room);
        self.page = (body - notes.len()).max(1);
        self.scroll = self.scroll.min(table.rows.len().saturating_sub(self.page));

        let count = counted(view.ranks.len(), "rank");
        let title = format!(
            "   {count}   {}",
            findings::clock(
                view.time
                    .duration_since(UNIX_EPOCH)
                    .unwrap_or_default()
                    .as_secs_f64()
            )
        );
        let mut keys = "q quit   p paths".to_owned();
        if table.rows.len() > self.page {
            let (first, last, all) = (self.scroll + 1, self.scroll + self.page, table.rows.len());
            keys += &format!("   arrows scroll: rows {first} to {last} of {all}");
        }
        let mut lines = vec![
            Line::of(HEADING, "braid top").and(FAINT, &title),
            table.heading,
        ];
        lines.extend(table.rows.into_iter().skip(self.scroll).take(self.page));
        lines.resize(height.saturating_sub(1 + notes.len()), Line::default());
        lines.extend(notes);
        lines.push(Line::of(FAINT, &keys));
        lines
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let mut stdout = std::io::stdout();
        let _ = execute!(stdout, cursor::Show, terminal::LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}

/// The findings, and as many events as still fit in `room` lines.
fn notes(view: &View, width: usize, room: usize) -> Vec<Line> {
    let (findings, mut lines) = (findings::of(view), Vec::new());
    for (index, finding) in findings.iter().enumerate() {
        let (own, left) = (finding.lines(width, false), findings.len() - index);
        if lines.len() + own.len() + usize::from(left > 1) > room {
            if room > 0 {
                lines.push(Line::of(FAINT, &format!("{left} more; see braid status")));
            }
            return lines;
        }
        lines.extend(own);
    }
    for event in findings::events(view) {
        let forms = [true, false].map(|with_details| event.lines(width, with_details));
        let fitting = forms.into_iter().find(|it| lines.len() + it.len() <= room);
        lines.extend(fitting.into_iter().flatten());
    }
    lines
}

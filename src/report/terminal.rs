//! The terminal that the progress bars are drawn on.

use std::io;

use console::Term;
use indicatif::{MultiProgress, ProgressDrawTarget, TermLike};

/// Hidden unless stderr is a terminal.
pub fn bars() -> MultiProgress {
    match MultiProgress::new() {
        hidden if hidden.is_hidden() => hidden,
        _ => {
            let terminal = Box::new(ParkedLeft(Term::buffered_stderr()));
            MultiProgress::with_draw_target(ProgressDrawTarget::term_like_with_hz(terminal, 20))
        }
    }
}

/// indicatif leaves the cursor at the right edge. The `^C` that a terminal echoes there starts a new
/// line, and from then on each clearing misses the first bar. This parks it at the left edge.
#[derive(Debug)]
struct ParkedLeft(Term);

impl TermLike for ParkedLeft {
    fn flush(&self) -> io::Result<()> {
        TermLike::write_str(&self.0, "\r").and_then(|()| self.0.flush())
    }

    fn width(&self) -> u16 {
        self.0.width()
    }

    fn height(&self) -> u16 {
        self.0.height()
    }

    fn move_cursor_up(&self, lines: usize) -> io::Result<()> {
        self.0.move_cursor_up(lines)
    }

    fn move_cursor_down(&self, lines: usize) -> io::Result<()> {
        self.0.move_cursor_down(lines)
    }

    fn move_cursor_right(&self, columns: usize) -> io::Result<()> {
        self.0.move_cursor_right(columns)
    }

    fn move_cursor_left(&self, columns: usize) -> io::Result<()> {
        self.0.move_cursor_left(columns)
    }

    fn write_line(&self, line: &str) -> io::Result<()> {
        self.0.write_line(line)
    }

    fn write_str(&self, text: &str) -> io::Result<()> {
        TermLike::write_str(&self.0, text)
    }

    fn clear_line(&self) -> io::Result<()> {
        self.0.clear_line()
    }
}

//! Progress: bars on a terminal, and anywhere else a line for each change.

use std::collections::HashMap;

use anyhow::Result;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use super::{line, note, one_line, supports_ansi};

/// What one progress bar shows.
pub(crate) struct BarState {
    pub label: String,
    pub done: u64,
    pub total: u64,
    pub text: String,
}

/// The progress bars of one command, and the lines that it prints above them.
pub(crate) struct ProgressBars {
    multi_progress: Option<MultiProgress>,
    bars: Vec<ProgressBar>,
    /// The latest line about each subject.
    last_lines: HashMap<String, String>,
    uses_standard_error: bool,
}

impl ProgressBars {
    pub(crate) fn new() -> Self {
        let multi_progress = supports_ansi(&std::io::stdout());
        let multi_progress =
            multi_progress.then(|| MultiProgress::with_draw_target(ProgressDrawTarget::stdout()));
        Self { multi_progress, bars: Vec::new(), last_lines: HashMap::new(), uses_standard_error: false }
    }

    /// Lines only, for a command whose standard output is for a program.
    pub(crate) fn on_standard_error() -> Self {
        Self { multi_progress: None, bars: Vec::new(), last_lines: HashMap::new(), uses_standard_error: true }
    }

    pub(crate) fn show(&mut self, bars: &[BarState]) -> Result<()> {
        let Some(multi_progress) = &self.multi_progress else {
            // Labels may repeat, as for the pieces of one decision group.
            let print = |(position, bar): (usize, &BarState)| {
                self.print_if_changed(&format!("bar {position}"), format!("  {}: {}", bar.label, bar.text))
            };
            return bars.iter().enumerate().try_for_each(print);
        };
        for gone in self.bars.drain(bars.len().min(self.bars.len())..) {
            multi_progress.remove(&gone);
        }
        let style = ProgressStyle::with_template("  {prefix} [{bar:24}] {wide_msg}")?.progress_chars("=> ");
        self.bars.resize_with(bars.len(), || {
            multi_progress
                .add(ProgressBar::new(1).with_style(style.clone()).with_finish(ProgressFinish::Abandon))
        });
        let width = bars.iter().map(|bar| bar.label.len()).max().unwrap_or(0);
        for (drawn, BarState { label, done, total, text }) in self.bars.iter().zip(bars) {
            drawn.set_prefix(one_line(&format!("{label:width$}")));
            drawn.set_message(one_line(text));
            // A bar of no length would be drawn full.
            drawn.set_length((*total).max(1));
            drawn.set_position(*done);
            drawn.force_draw();
        }
        Ok(())
    }

    /// Prints a line above the bars, unless it equals the last line that was printed about `subject`.
    pub(crate) fn print_if_changed(&mut self, subject: &str, text: String) -> Result<()> {
        if self.last_lines.insert(subject.to_owned(), text.clone()).as_ref() == Some(&text) {
            return Ok(());
        }
        match &self.multi_progress {
            Some(multi_progress) => multi_progress.suspend(|| line(text)),
            None if self.uses_standard_error => {
                note(text);
                Ok(())
            }
            None => line(text),
        }
    }
}

impl Drop for ProgressBars {
    /// The bars stay on the screen, and the cursor is still on the last of them.
    fn drop(&mut self) {
        if !std::mem::take(&mut self.bars).is_empty() {
            let _ = line("");
        }
    }
}

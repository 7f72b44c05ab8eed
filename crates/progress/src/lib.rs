//! Progress on standard error: bars on a terminal, plain lines elsewhere.

use std::{
    io::{self, IsTerminal, Write},
    sync::{Mutex, PoisonError},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};

const SPINNER: &str = "{spinner} {prefix} ({elapsed}) {wide_msg:.dim}";
const BYTES: &str = "{spinner} {prefix} {wide_bar} {bytes}/{total_bytes}";

#[derive(Default)]
pub struct Progress {
    /// The step under way, on a terminal.
    bar: Mutex<Option<ProgressBar>>,
}

impl Progress {
    fn current(&self) -> Option<ProgressBar> {
        self.bar.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn replace(&self, next: Option<ProgressBar>) {
        if let Some(bar) = std::mem::replace(&mut *self.bar.lock().unwrap_or_else(PoisonError::into_inner), next) {
            bar.finish_and_clear();
            say(&format!("  {} ({:.1} s)", bar.prefix(), bar.elapsed().as_secs_f64()));
        }
    }

    /// Ends the last step, and says how it all ended.
    pub fn finish(&self, message: &str) {
        self.replace(None);
        say(message);
    }

    pub fn step(&self, title: &str) {
        if !io::stderr().is_terminal() || std::env::var_os("TERM").is_none_or(|term| term == "dumb") {
            return say(&format!("{title}..."));
        }
        let bar = ProgressBar::new_spinner().with_style(style(SPINNER)).with_prefix(title.to_owned());
        self.replace(Some(bar.clone()));
        bar.enable_steady_tick(Duration::from_millis(120));
    }

    pub fn detail(&self, line: &str) {
        if let Some(bar) = self.current() {
            bar.set_message(line.replace(char::is_control, " "));
        }
    }

    pub fn bytes(&self, done: u64, total: u64) {
        let Some(bar) = self.current() else { return };
        if bar.length().is_none() {
            bar.set_length(total);
            bar.set_style(style(BYTES));
        }
        bar.set_position(done);
    }

    pub fn note(&self, message: &str) {
        match self.current() {
            Some(bar) => bar.suspend(|| say(message)),
            None => say(message),
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.replace(None);
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner())
}

/// A closed standard error must not stop a host half-way up or down.
fn say(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}

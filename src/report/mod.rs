//! What pglock says on stderr and to systemd. Start at `messages`, which has the wording.
//!
//! A thread writes to stderr, because stderr can block for ever and stopping a job must not. Where
//! there is no thread, messages wait for the next [`flush`].

pub mod holders;
pub mod log;
pub mod messages;
mod progress;
pub mod run;
pub mod subject;
pub mod systemd;

use std::fmt::Display;
use std::io::{Write, stderr};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, OnceLock};
use std::time::Duration;

use crate::time::Moment;
use crate::{duration, sys, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verbosity {
    Quiet,
    Normal,
    Verbose,
}

struct Output {
    unwritten: String,
    is_writing: bool,
    has_thread: bool,
}

const CLEAR_LINE: &str = "\r\x1b[K";

static VERBOSITY: OnceLock<Verbosity> = OnceLock::new();
static PASSWORDS: OnceLock<Vec<(String, String)>> = OnceLock::new();
static OUTPUT: Mutex<Output> = Mutex::new(Output {
    unwritten: String::new(),
    is_writing: false,
    has_thread: false,
});
static OUTPUT_CHANGED: Condvar = Condvar::new();
static LAST_STEP: Mutex<Option<Moment>> = Mutex::new(None);
static PROGRESS_SHOWN: AtomicBool = AtomicBool::new(false);

pub fn set_verbosity(verbosity: Verbosity) {
    VERBOSITY.get_or_init(|| verbosity);
    end_step();
}

pub fn verbosity() -> Verbosity {
    VERBOSITY.get().copied().unwrap_or(Verbosity::Normal)
}

pub fn error(message: impl Display) {
    write_line(&line(message));
}

pub fn warn(message: impl Display) {
    if verbosity() != Verbosity::Quiet {
        error(message);
    }
}

/// For `--verbose`: what was just done, and how long it took.
pub fn step(message: impl Display) {
    if verbosity() == Verbosity::Verbose {
        error(format_args!("{message} ({})", duration::brief(end_step())));
    }
}

/// Waits, for at most `timeout` if a thread does the writing, until all messages are written.
pub fn flush(timeout: Duration) {
    let mut output = OUTPUT.lock().unwrap();
    if output.has_thread {
        let is_busy = |output: &mut Output| output.is_writing || !output.unwritten.is_empty();
        drop(OUTPUT_CHANGED.wait_timeout_while(output, timeout, is_busy));
    } else if !output.unwritten.is_empty() {
        let _ = stderr().write_all(std::mem::take(&mut output.unwritten).as_bytes());
    }
}

/// Shows a line at the terminal until the next message, or [`clear_progress`], replaces it.
fn show_progress(message: impl Display) {
    let width = terminal_size::terminal_size_of(stderr()).map_or(80, |(width, _)| width.0);
    let line = text::fit(&line(message), usize::from(width) - 1);
    PROGRESS_SHOWN.store(true, Relaxed);
    write(&format!("{CLEAR_LINE}{line}"));
}

fn clear_progress() {
    if PROGRESS_SHOWN.swap(false, Relaxed) {
        write(CLEAR_LINE);
    }
}

fn line(message: impl Display) -> String {
    fit_to_show(&format!("pglock: {message}"))
}

/// Has any password in these values, which the user gave, hidden in every later message.
pub fn hide_passwords_in(values: impl Iterator<Item = String>) {
    PASSWORDS.get_or_init(|| {
        values
            .flat_map(|value| text::passwords_in(&value))
            .collect()
    });
}

fn fit_to_show(message: &str) -> String {
    text::printable(&text::hide(
        message,
        PASSWORDS.get().map_or(&[], Vec::as_slice),
    ))
}

fn end_step() -> Duration {
    let began = LAST_STEP.lock().unwrap().replace(Moment::now());
    began.map_or(Duration::ZERO, Moment::elapsed)
}

fn write_line(line: &str) {
    clear_progress();
    write(&format!("{line}\n"));
}

fn write(text: &str) {
    let mut output = OUTPUT.lock().unwrap();
    output.unwritten += text;
    output.has_thread = output.has_thread || sys::spawn_thread("stderr", keep_writing).is_ok();
    OUTPUT_CHANGED.notify_all();
}

fn keep_writing() {
    loop {
        let waited =
            OUTPUT_CHANGED.wait_while(OUTPUT.lock().unwrap(), |output| output.unwritten.is_empty());
        let mut output = waited.unwrap();
        let text = std::mem::take(&mut output.unwritten);
        output.is_writing = true;
        drop(output);
        let _ = stderr().write_all(text.as_bytes());
        OUTPUT.lock().unwrap().is_writing = false;
        OUTPUT_CHANGED.notify_all();
    }
}

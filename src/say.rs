//! Everything that pglock writes to stderr.
//!
//! A thread does the writing, because stderr can block for ever and stopping a job must not. It
//! starts with the first message, so a process that will fork has to stay silent until it has.

use std::fmt::Display;
use std::io::{Write, stderr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, mpsc};
use std::time::Duration;

use crate::clock::Moment;
use crate::{duration, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Volume {
    Quiet,
    Normal,
    Verbose,
}

enum Output {
    Text(String),
    Flush(mpsc::Sender<()>),
}

const CLEAR_LINE: &str = "\r\x1b[K";

static VOLUME: OnceLock<Volume> = OnceLock::new();
static WRITER: OnceLock<mpsc::Sender<Output>> = OnceLock::new();
static LAST_STEP: Mutex<Option<Moment>> = Mutex::new(None);
static STATUS_SHOWN: AtomicBool = AtomicBool::new(false);

pub fn set_volume(volume: Volume) {
    VOLUME.get_or_init(|| volume);
    end_step();
}

pub fn volume() -> Volume {
    VOLUME.get().copied().unwrap_or(Volume::Normal)
}

pub fn error(message: impl Display) {
    let clear = if STATUS_SHOWN.swap(false, Relaxed) { CLEAR_LINE } else { "" };
    send(Output::Text(format!("{clear}{}\n", line(message))));
}

pub fn warn(message: impl Display) {
    if volume() != Volume::Quiet {
        error(message);
    }
}

/// For `--verbose`: what was just done, and how long it took.
pub fn step(message: impl Display) {
    if volume() == Volume::Verbose {
        error(format_args!("{message} ({})", duration::brief(end_step())));
    }
}

/// Shows a line at the terminal until the next message, or [`clear_status`], replaces it.
pub fn status(message: impl Display) {
    let width = terminal_size::terminal_size_of(stderr()).map_or(80, |(width, _)| width.0);
    let line = text::fit(&line(message), usize::from(width) - 1);
    STATUS_SHOWN.store(true, Relaxed);
    send(Output::Text(format!("{CLEAR_LINE}{line}")));
}

pub fn clear_status() {
    if STATUS_SHOWN.swap(false, Relaxed) {
        send(Output::Text(CLEAR_LINE.into()));
    }
}

/// Waits, for at most `patience`, until everything said so far is written.
pub fn flush(patience: Duration) {
    if WRITER.get().is_some() {
        let (done, written) = mpsc::channel();
        send(Output::Flush(done));
        let _ = written.recv_timeout(patience);
    }
}

fn line(message: impl Display) -> String {
    text::printable(&text::without_password(&format!("pglock: {message}")))
}

fn end_step() -> Duration {
    let began = LAST_STEP.lock().ok().and_then(|mut last| last.replace(Moment::now()));
    began.map_or(Duration::ZERO, Moment::elapsed)
}

fn send(output: Output) {
    let writer = WRITER.get_or_init(|| {
        let (writer, outputs) = mpsc::channel();
        // With no thread to be had the messages are lost, but the job is still looked after.
        let _ = std::thread::Builder::new().spawn(move || {
            for output in outputs {
                match output {
                    Output::Text(text) => drop(stderr().write_all(text.as_bytes())),
                    Output::Flush(done) => drop(done),
                }
            }
        });
        writer
    });
    let _ = writer.send(output);
}

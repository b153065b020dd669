//! How a run can end.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Usage,
    NoServer,
    Internal,
    CannotRun,
    NotFound,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The command ended by itself, or `--hold` was released.
    Ran(ExitStatus),
    /// A signal ended the wait or the job.
    Stopped(ExitStatus),
    /// `--max-runtime` ran out.
    TimedOut,
    Lost,
    Busy,
    /// A run with this ID has succeeded, or with `--once-per` is running.
    AlreadyDone,
    /// A run with this ID has failed with this status, which is not 0.
    AlreadyFailed(Option<u8>),
    Failed(Failure),
}

impl Outcome {
    /// `busy` is the status of `-E`.
    pub fn status(self, busy: Option<u8>) -> ExitStatus {
        code(match self {
            Self::Ran(status) | Self::Stopped(status) => return status,
            Self::Busy => busy.unwrap_or(1),
            Self::AlreadyDone => 0,
            Self::AlreadyFailed(status) => busy.or(status).unwrap_or(75),
            Self::Failed(Failure::Usage) => 64,
            Self::Failed(Failure::NoServer) => 69,
            Self::Failed(Failure::Internal) => 70,
            Self::Lost => 75,
            Self::TimedOut => 124,
            Self::Failed(Failure::CannotRun) => 126,
            Self::Failed(Failure::NotFound) => 127,
        })
    }

    /// Its name in `--log` and in the record.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ran(_) => "ran",
            Self::Busy | Self::AlreadyDone | Self::AlreadyFailed(_) => "busy",
            Self::Lost => "lost",
            Self::Stopped(_) | Self::TimedOut => "stopped",
            Self::Failed(_) => "error",
        }
    }
}

pub fn code(code: u8) -> ExitStatus {
    ExitStatus::from_raw(i32::from(code) << 8)
}

/// The status as a shell shows it.
pub fn shell_status(status: ExitStatus) -> i32 {
    status
        .code()
        .unwrap_or(128 + status.signal().unwrap_or_default())
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LossReason {
    Disconnected(String),
    /// The lease is about to end.
    NoAnswer,
    /// The connection did not come back within the time of `--survive`.
    OutageTooLong,
    /// It was found out on another connection.
    Revoked,
    Taken,
    Evicted,
    OuterHolderLost,
}

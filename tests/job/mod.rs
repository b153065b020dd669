//! The job's processes: how they start, what reaches them, and how they end.

mod command;
mod containers;
mod endings;
mod hold;
mod nesting;
mod scale;
mod signals;
mod stopping;
mod systemd;
mod terminal;
mod timing;

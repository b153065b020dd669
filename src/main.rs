//! flock(1) for PostgreSQL. docs/architecture.md is the map of this source.

mod backend;
mod cli;
mod commands;
mod connecting;
mod duration;
mod invocation;
mod job;
mod key;
mod lease;
mod list;
mod lock;
mod nest;
mod notice;
mod options;
mod outcome;
mod record;
mod report;
mod script;
mod sessions;
#[cfg(test)]
mod simulation;
mod supervisor;
mod sys;
mod table;
mod text;
mod time;

fn main() {
    let single_threaded = sys::SingleThreaded::take().expect("main runs once");
    sys::use_built_in_name_services();
    sys::survive_file_size_limit();
    sys::exit(commands::main(single_threaded));
}

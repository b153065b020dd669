//! flock(1) for PostgreSQL. docs/architecture.md is the map of this source.

mod cli;
mod clock;
mod commands;
mod control;
mod job;
mod lock;
mod model;
mod pg;
mod report;
mod supervisor;
mod sys;

fn main() {
    let single_threaded = sys::SingleThreaded::take().expect("main runs once");
    sys::use_built_in_name_services();
    sys::survive_file_size_limit();
    sys::exit(commands::main(single_threaded));
}

//! Arguments, defaults, messages and limits.

mod advice;
mod arguments;
mod completions;
mod defaults;
mod flock;
mod low_limits;
mod tool_keys;

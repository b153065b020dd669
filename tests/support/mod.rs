//! Real servers, and the real binary run as a user would type it.

pub mod cancels;
pub mod certificates;
pub mod daemon;
pub mod impostor;
pub mod pause;
pub mod pooler;
pub mod port;
pub mod process;
pub mod psql;
pub mod relay;
pub mod reusing_pooler;
pub mod roles;
pub mod server;
pub mod shell;
pub mod statements;
pub mod terminal;

use std::time::{Duration, Instant};

pub use impostor::Impostor;
pub use nix::sys::signal::Signal::*;
pub use pooler::Pooler;
pub use port::closed_port;
pub use relay::Relay;
pub use reusing_pooler::ReusingPooler;
pub use server::Server;
pub use shell::Shell;
pub use terminal::Terminal;

/// pglock cannot see the server's processes, as in a container.
pub const HIDDEN: &str = "exec unshare --user --map-current-user --pid --fork --mount-proc";

/// Only a failing test ever waits this long.
pub const PATIENCE: Duration = Duration::from_secs(40);

#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < PATIENCE, "gave up waiting for: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// For promises of the form "this stays true for longer than a timeout".
#[track_caller]
pub fn throughout(span: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while began.elapsed() < span {
        assert!(
            condition(),
            "no longer true after {:?}: {what}",
            began.elapsed()
        );
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Runs a test for each case, all at once, since tests mostly wait.
pub fn in_parallel<T: Send>(cases: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    std::thread::scope(|threads| {
        for case in cases {
            threads.spawn(|| test(case));
        }
    });
}

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

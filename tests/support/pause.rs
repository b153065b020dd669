//! A job that can be paused.

use super::process::Process;
use super::{Relay, Server, closed_port, seconds, throughout};

pub const PAUSED: &str = "paused the job";
pub const GOES_ON: &str = "the job goes on";
/// It writes from a session of its own, and cleans up on TERM.
pub const WORKER: &str = "trap 'echo clean-up >>log; exit' TERM; echo $$ >worker; \
    while [ -e alive ] && [ ! -e A.go ]; do echo A >>log; sleep .01; done";

/// A holder behind a link that can fail.
pub struct Scene {
    pub holder: Process,
    pub relay: Relay,
    pub server: Server,
}

impl Scene {
    pub fn new(line: &str) -> Self {
        Self::on(Server::start(), line)
    }

    pub fn on(server: Server, line: &str) -> Self {
        let relay = Relay::to(server.port);
        server.write("work", WORKER);
        let holder = server.over_tcp(relay.port).start(line);
        server.await_file("log");
        Self {
            holder,
            relay,
            server,
        }
    }

    /// The holder hears of it at once, and cannot reconnect.
    pub fn revoke(&self) {
        self.relay.retarget(closed_port());
        self.server.revoke(1);
        self.holder.await_stderr(PAUSED);
    }

    pub fn reconnect(&self) {
        self.relay.retarget(self.server.port);
    }

    #[track_caller]
    pub fn assert_stands_still(&self) {
        let log = self.server.read("log");
        throughout(seconds(1) / 2, "the pause", || {
            self.server.read("log") == log
        });
    }
}

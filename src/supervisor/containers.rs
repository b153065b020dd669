//! A job's Docker clients, such as `docker run`.
//!
//! A container descends from Docker's daemon, so only its client shows that it still runs. pglock
//! must not end that client, by a signal or by a program that passes a signal on.

use std::collections::HashSet;

use libc::{SIGINT, SIGKILL, SIGTERM};
use nix::unistd::Pid;

use super::machine::CONTAINER_POLL;
use crate::job::tree::ancestry;
use crate::sys::{self, Process};
use crate::time::Moment;

#[derive(Default)]
pub struct Containers {
    clients: Vec<DockerClient>,
    /// The signals that wait until a client has gone.
    deferred: Vec<(Process, i32)>,
    /// What the clients have had. The third INT or TERM makes Docker's give up on its container.
    sent: Vec<(Process, i32)>,
    /// When the job may next be scanned, which takes at most a tenth of our time.
    next_scan: Option<Moment>,
}

struct DockerClient {
    process: Process,
    /// Whether it passes a signal on to its container. Otherwise it ends, and the container does not.
    proxies_signals: bool,
    /// Its ancestors that could end it by passing a signal on, such as timeout(1).
    wrappers: Vec<Pid>,
}

impl DockerClient {
    fn find(pid: Pid) -> Option<Self> {
        let name = sys::process_name(pid)?;
        if !["docker", "docker-compose"].contains(&name.as_str()) {
            return None;
        }
        let arguments = sys::arguments(pid)?;
        let (options, command) = split_at_command(&arguments)?;
        let proxies_signals = proxies_signals(&name, options, command);
        let is_wrapper = |&ancestor: &Pid| {
            // make passes on a single TERM, and without it would go on to its next command.
            let is_make = sys::process_name(ancestor).is_some_and(|name| name == "make");
            let is_given_command =
                sys::arguments(ancestor).is_some_and(|theirs| theirs.ends_with(command));
            is_given_command || (is_make && !proxies_signals)
        };
        let ancestors = ancestry(pid).skip(1).map(|process| process.pid);
        Some(Self {
            process: sys::process(pid)?,
            proxies_signals,
            wrappers: ancestors.filter(is_wrapper).collect(),
        })
    }
}

/// `None` for a command such as `docker logs`, which no work depends on.
fn split_at_command(arguments: &[String]) -> Option<(&[String], &[String])> {
    let is_command = |word: &String| ["run", "exec", "start", "up"].contains(&word.as_str());
    Some(arguments.split_at(arguments.iter().position(is_command)?))
}

fn proxies_signals(name: &str, options: &[String], command: &[String]) -> bool {
    // Its child, the plugin, is a client of its own.
    let runs_plugin = name == "docker" && options.iter().any(|word| word == "compose");
    ["run", "up"].contains(&command[0].as_str())
        && !runs_plugin
        && !command.iter().any(|word| word == "--sig-proxy=false")
}

impl Containers {
    /// `list` gives the job's processes. It can miss one whose parent is just ending, so a client
    /// that was found before is looked at too.
    pub fn scan(&mut self, list: impl FnOnce() -> Vec<Pid>) {
        let began = Moment::now();
        let mut pids: HashSet<Pid> = list().into_iter().collect();
        let known = self.clients.iter().map(|client| client.process);
        pids.extend(known.filter(|it| it.is_running()).map(|it| it.pid));
        self.clients = pids.into_iter().filter_map(DockerClient::find).collect();
        self.next_scan = Some(Moment::after(10 * Moment::now().since(began)));
        self.send_deferred();
    }

    pub fn may_scan(&self) -> bool {
        self.next_scan.is_none_or(Moment::has_passed)
    }

    pub fn exist(&self) -> bool {
        !self.clients.is_empty()
    }

    /// When to scan again.
    pub fn due(&self) -> Option<Moment> {
        let next_scan = self.next_scan.filter(|_| self.exist())?;
        Some(next_scan.max(Moment::after(CONTAINER_POLL)))
    }

    /// Passes a signal on to the command. If that has to wait, the containers get it meanwhile.
    pub fn ask_to_end(&mut self, command: Pid, signal: i32) {
        self.deferred.push((Process::find(command), signal));
        if !self.may_signal(command, signal) {
            let proxies = self.clients.iter().filter(|it| it.proxies_signals);
            self.deferred
                .extend(proxies.map(|client| (client.process, signal)));
        }
        self.send_deferred();
    }

    /// Sends each process its signal.
    pub fn stop(&mut self, job: &[Pid], signal_for: impl Fn(Pid) -> i32) {
        let signals = job.iter().map(|&pid| (Process::find(pid), signal_for(pid)));
        self.deferred.extend(signals);
        self.send_deferred();
    }

    fn send_deferred(&mut self) {
        let (due, deferred): (Vec<_>, Vec<_>) = std::mem::take(&mut self.deferred)
            .into_iter()
            .partition(|&(process, signal)| self.may_signal(process.pid, signal));
        self.deferred = deferred;
        for (process, signal) in due {
            let is_repeat = |&(other, earlier): &(Process, i32)| {
                other.is(process) && earlier == signal && [SIGINT, SIGTERM].contains(&signal)
            };
            if !process.is_running() || self.sent.iter().any(is_repeat) {
                continue;
            }
            sys::kill(process.pid, signal);
            if self.client(process.pid).is_some() {
                self.sent.push((process, signal));
            }
        }
    }

    fn client(&self, pid: Pid) -> Option<&DockerClient> {
        self.clients.iter().find(|client| client.process.pid == pid)
    }

    fn may_signal(&self, pid: Pid, signal: i32) -> bool {
        match self.client(pid) {
            Some(client) => client.proxies_signals && signal != SIGKILL,
            None => !self.clients.iter().any(|it| it.wrappers.contains(&pid)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn knows_which_clients_pass_a_signal_on() {
        for (line, expected) in [
            ("docker run --rm image exec", Some(true)),
            ("docker --context far container run image", Some(true)),
            ("docker-compose compose -f jobs.yml run job", Some(true)),
            ("docker-compose up --exit-code-from job", Some(true)),
            ("docker compose -f jobs.yml run job", Some(false)),
            ("docker start -a job", Some(false)),
            ("docker run --sig-proxy=false image", Some(false)),
            ("docker exec app npm run report", Some(false)),
            ("docker-compose exec -T app ./report.sh", Some(false)),
            ("docker logs -f app", None),
        ] {
            let arguments: Vec<String> = line.split(' ').map(str::to_owned).collect();
            let found = split_at_command(&arguments)
                .map(|(options, command)| proxies_signals(&arguments[0], options, command));
            assert_eq!(found, expected, "{line}");
        }
    }
}

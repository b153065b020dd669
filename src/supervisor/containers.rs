//! A job's Docker clients, such as `docker run`.
//!
//! A container descends from Docker's daemon, so only its client shows that it still runs. A signal
//! that could end the client first is deferred until the client has gone.

use std::collections::HashSet;
use std::time::Duration;

use libc::{SIGINT, SIGTERM};
use nix::unistd::Pid;

use crate::job::tree::ancestry;
use crate::script::command_line::shell_input;
use crate::sys::{self, Process};
use crate::time::Moment;

/// How often to look whether a client has gone. It need not be our child.
const POLL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Containers {
    clients: Vec<Client>,
    deferred: Vec<(Process, i32)>,
    /// What the clients have had. The third INT or TERM makes Docker's give up on its container.
    sent: Vec<(Process, i32)>,
    /// When the job may next be scanned, which takes at most a tenth of our time.
    next_scan: Option<Moment>,
}

struct Client {
    process: Process,
    ancestors: Vec<Pid>,
    /// Whether it passes a signal on to its container. Otherwise it dies of it.
    proxies_signals: bool,
}

impl Client {
    fn find(pid: Pid) -> Option<Self> {
        let name = sys::process_name(pid)?;
        if !["docker", "docker-compose"].contains(&name.as_str()) {
            return None;
        }
        let proxies_signals = proxies_signals(&sys::arguments(pid)?)?;
        Some(Self {
            process: sys::process(pid)?,
            ancestors: ancestry(pid).map(|process| process.pid).collect(),
            proxies_signals,
        })
    }

    /// Whether this ancestor is a shell that the client can do without. One that reads its output,
    /// as in `$(docker run …)`, would break the client's pipe by ending.
    fn outlives(&self, pid: Pid) -> bool {
        let is_shell = sys::arguments(pid).is_some_and(|it| shell_input(&it).is_some());
        let inherited = sys::pipes_read(self.process.pid);
        is_shell
            && sys::pipes_read(pid)
                .iter()
                .all(|pipe| inherited.contains(pipe))
    }
}

/// `None` for a command such as `docker logs`, which no work depends on.
fn proxies_signals(arguments: &[String]) -> Option<bool> {
    let command = arguments
        .iter()
        .find(|word| ["run", "start", "up", "exec"].contains(&word.as_str()))?;
    Some(command != "exec" && !arguments.iter().any(|word| word == "--sig-proxy=false"))
}

impl Containers {
    /// `list` gives the job's processes. It can miss one whose parent is just ending, so a client
    /// that was found before is looked at too.
    pub fn scan(&mut self, list: impl FnOnce() -> Vec<Pid>) {
        let began = Moment::now();
        let mut pids: HashSet<Pid> = list().into_iter().collect();
        let known = self.clients.iter().map(|client| client.process);
        pids.extend(known.filter(|it| it.is_running()).map(|it| it.pid));
        self.clients = pids.into_iter().filter_map(Client::find).collect();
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
        Some(next_scan.max(Moment::after(POLL)))
    }

    /// Sends each signal now if that leaves the clients alive, and otherwise once they have gone.
    pub fn signal(&mut self, signals: impl IntoIterator<Item = (Pid, i32)>) {
        let found = signals
            .into_iter()
            .map(|(pid, signal)| (Process::find(pid), signal));
        self.deferred.extend(found);
        self.send_deferred();
    }

    /// For a signal to the command alone. If the command cannot have it yet, its containers get it.
    pub fn signal_command(&mut self, command: Pid, signal: i32) {
        let mut pids = vec![command];
        if !self.may_signal(command) {
            let proxies = self.clients.iter().filter(|it| it.proxies_signals);
            pids.extend(proxies.map(|client| client.process.pid));
        }
        self.signal(pids.into_iter().map(|pid| (pid, signal)));
    }

    fn send_deferred(&mut self) {
        let (due, deferred): (Vec<_>, Vec<_>) = std::mem::take(&mut self.deferred)
            .into_iter()
            .partition(|(process, _)| self.may_signal(process.pid));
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

    fn client(&self, pid: Pid) -> Option<&Client> {
        self.clients.iter().find(|client| client.process.pid == pid)
    }

    /// A script gets its signal, or it would go on to its next command. Any other program might pass
    /// the signal on to a client, kill it, or close a pipe that it writes to.
    fn may_signal(&self, pid: Pid) -> bool {
        if let Some(client) = self.client(pid) {
            return client.proxies_signals;
        }
        match self.clients.iter().find(|it| it.ancestors.contains(&pid)) {
            Some(client) => client.outlives(pid),
            None => !self.exist(),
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
            ("docker compose -f jobs.yml run job", Some(true)),
            ("docker-compose up --exit-code-from job", Some(true)),
            ("docker start -a job", Some(true)),
            ("docker run --sig-proxy=false image", Some(false)),
            ("docker exec app npm run report", Some(false)),
            ("docker compose exec -T app ./report.sh", Some(false)),
            ("docker logs -f app", None),
        ] {
            let arguments: Vec<String> = line.split(' ').map(str::to_owned).collect();
            assert_eq!(proxies_signals(&arguments), expected, "{line}");
        }
    }
}

//! A stretch of network that can go silent or break.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

pub struct Relay {
    pub port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    target: u16,
    /// How long each packet from a client is under way.
    latency: Duration,
    silent: bool,
    dropped: bool,
    /// How many more queries get through before the silence.
    queries_left: Option<u32>,
    /// The silence begins with the first query that has this text.
    silent_at: Option<&'static str>,
    /// Texts to hold a query back for, each with whether one is being held.
    held_texts: Vec<(&'static str, bool)>,
    /// The next query that has this text gets another statement after so many of its own.
    insert_at: Option<(&'static str, usize, &'static str)>,
    /// How many statements the last such query had.
    statements: usize,
    /// How many queries clients have sent.
    queries: usize,
    /// How many of each connection's first packets get another name than pglock's.
    renamed_packets: usize,
    /// Each connection's client side and server side.
    connections: Vec<[TcpStream; 2]>,
    /// Connections below this number tell the server nothing any more.
    abandoned: usize,
    /// Connections below this number are silent for now.
    stalled: usize,
    /// So is this one.
    also_stalled: Option<usize>,
}

impl Relay {
    pub fn to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self {
            port: listener.local_addr().unwrap().port(),
            shared: Arc::default(),
        };
        relay.retarget(target);
        let shared = Arc::clone(&relay.shared);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut state = shared.state.lock().unwrap();
                if state.dropped {
                    return;
                }
                let Ok(server) = TcpStream::connect(("127.0.0.1", state.target)) else {
                    continue;
                };
                let number = state.connections.len();
                for (from, to, upward) in [(&client, &server, true), (&server, &client, false)] {
                    to.set_nodelay(true).unwrap();
                    let (from, to, shared) = (
                        from.try_clone().unwrap(),
                        to.try_clone().unwrap(),
                        shared.clone(),
                    );
                    thread::spawn(move || shared.carry(from, to, upward, number));
                }
                state.connections.push([client, server]);
            }
        });
        relay
    }

    /// Where new connections go.
    pub fn retarget(&self, target: u16) {
        self.change(|state| state.target = target);
    }

    pub fn set_latency(&self, latency: Duration) {
        self.change(|state| state.latency = latency);
    }

    /// While silent it passes on nothing, not even a close, and afterwards catches up as TCP does.
    pub fn set_silent(&self, silent: bool) {
        self.change(|state| state.silent = silent);
    }

    /// The same for the open connections alone.
    pub fn stall_open_connections(&self, stalled: bool) {
        self.change(|state| state.stalled = if stalled { state.connections.len() } else { 0 });
    }

    pub fn stall_last_connection(&self) {
        self.change(|state| state.also_stalled = state.connections.len().checked_sub(1));
    }

    pub fn go_silent_after(&self, queries: u32) {
        self.change(|state| state.queries_left = Some(queries));
    }

    pub fn go_silent_at(&self, text: &'static str) {
        self.change(|state| state.silent_at = Some(text));
    }

    /// Holds back the next query that has this text, and nothing else, until [`Self::pass`].
    pub fn hold_back(&self, text: &'static str) {
        self.change(|state| state.held_texts.push((text, false)));
    }

    pub fn is_holding_back(&self, text: &'static str) -> bool {
        self.shared
            .state
            .lock()
            .unwrap()
            .held_texts
            .contains(&(text, true))
    }

    pub fn pass(&self, text: &'static str) {
        self.change(|state| state.held_texts.retain(|(held, _)| *held != text));
    }

    /// Puts `sql` into the next query with this text, after `position` of its statements and before
    /// its last.
    pub fn insert_within(&self, text: &'static str, position: usize, sql: &'static str) {
        self.change(|state| state.insert_at = Some((text, position, sql)));
    }

    /// Has the server cancel the query at that place.
    pub fn cancel_within(&self, text: &'static str, position: usize) {
        let cancel = "SELECT pg_catalog.pg_cancel_backend(pg_backend_pid()), pg_sleep(9)";
        self.insert_within(text, position, cancel);
    }

    /// How many statements that query had, once it has come.
    pub fn cancelled_statements(&self) -> Option<usize> {
        let state = self.shared.state.lock().unwrap();
        state.insert_at.is_none().then_some(state.statements)
    }

    pub fn queries(&self) -> usize {
        self.shared.state.lock().unwrap().queries
    }

    /// Acts as a pooler that shows the server an application name of its own.
    pub fn rename(&self, packets: usize) {
        self.change(|state| state.renamed_packets = packets);
    }

    /// Like a NAT that forgets: neither side of the open connections hears anything more.
    pub fn forget(&self) {
        self.change(|state| state.abandoned = state.connections.len());
    }

    /// Breaks the open connections for the server, and the clients hear nothing more.
    pub fn reset_for_server(&self) {
        self.change(|state| {
            state.abandoned = state.connections.len();
            for [_, server] in &state.connections {
                let _ = server.shutdown(Shutdown::Both);
            }
        });
    }

    /// Breaks the connections for the clients, and for the server only if it is `told`.
    pub fn reset(&self, told: bool) {
        self.change(|state| {
            state.abandoned = state.connections.len();
            for stream in state
                .connections
                .iter()
                .flat_map(|sides| &sides[..1 + usize::from(told)])
            {
                let _ = stream.shutdown(Shutdown::Both);
            }
        });
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.shared.state.lock().unwrap());
        self.shared.changed.notify_all();
    }
}

impl State {
    fn insert_statement(&mut self, query: &mut Vec<u8>) {
        let text = String::from_utf8_lossy(&query[5..]).into_owned();
        let Some((_, position, sql)) = self
            .insert_at
            .take_if(|(wanted, ..)| text.contains(*wanted))
        else {
            return;
        };
        let mut statements: Vec<&str> = text.trim_end_matches('\0').split(';').collect();
        statements.retain(|statement| !statement.trim().is_empty());
        self.statements = statements.len();
        statements.insert(position.min(self.statements - 1), sql);
        let body = statements.join(";") + "\0";
        let length = (body.len() as u32 + 4).to_be_bytes();
        *query = [b"Q", &length[..], body.as_bytes()].concat();
    }
}

impl Shared {
    fn carry(&self, mut from: TcpStream, mut to: TcpStream, upward: bool, number: usize) {
        let mut buffer = [0; 16384];
        for packet in 0.. {
            let length = from.read(&mut buffer).unwrap_or(0);
            let mut state = self.state.lock().unwrap();
            if upward && length > 0 && buffer[0] == b'Q' {
                state.queries += 1;
                state.silent |= state.queries_left == Some(0);
                state.queries_left = state.queries_left.and_then(|left| left.checked_sub(1));
            }
            let text = String::from_utf8_lossy(&buffer[..length]);
            state.silent |= upward && state.silent_at.take_if(|at| text.contains(*at)).is_some();
            let mut held_for = None;
            for (held, is_holding) in &mut state.held_texts {
                if upward && !*is_holding && text.contains(*held) {
                    *is_holding = true;
                    held_for = Some((*held, true));
                }
            }
            let renamed_length = if upward && packet < state.renamed_packets {
                length
            } else {
                0
            };
            for start in 0..renamed_length {
                if buffer[start..length].starts_with(b"pglock ") {
                    buffer[start..start + 6].copy_from_slice(b"pooler");
                }
            }
            let mut bytes = buffer[..length].to_vec();
            if upward && bytes.starts_with(b"Q") {
                state.insert_statement(&mut bytes);
            }
            let state = self
                .changed
                .wait_while(state, |state| {
                    state.silent
                        || number < state.stalled
                        || state.also_stalled == Some(number)
                        || held_for.is_some_and(|held| state.held_texts.contains(&held))
                })
                .unwrap();
            if number < state.abandoned {
                return;
            }
            let latency = if upward {
                state.latency
            } else {
                Duration::ZERO
            };
            drop(state);
            thread::sleep(latency);
            if length == 0 || to.write_all(&bytes).is_err() {
                let _ = to.shutdown(Shutdown::Write);
                return;
            }
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        // A client reconnects at once, and must not get through.
        self.change(|state| state.dropped = true);
        self.reset(true);
        self.change(|state| state.held_texts.clear());
        self.change(|state| state.also_stalled = None);
        self.change(|state| (state.silent, state.stalled) = (false, 0));
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

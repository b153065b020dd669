//! The command and its descendants, all of which stay under the process that adopts orphans.

use std::ffi::OsString;
use std::fs::File;
use std::io;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgrp};

use super::signals::Inherited;
use super::tree::{self, Tree};
use super::tripwire::Tripwire;
use crate::exit::Exit;
use crate::sys::{self, Launch, Process, Reaped};

/// Where pglock was started, which decides the command's process group.
#[derive(Clone, Copy)]
pub enum Seat {
    /// The command stays in the caller's group, so that Ctrl-C, Ctrl-Z and `| less` work.
    Terminal(Pid),
    /// The command gets a group of its own, which can be killed in one stroke.
    Unattended,
}

impl Seat {
    pub fn find() -> Self {
        match File::open("/dev/tty") {
            Ok(_) => Self::Terminal(getpgrp()),
            Err(_) => Self::Unattended,
        }
    }
}

pub struct Job {
    command: Option<Pid>,
    group: Option<Pid>,
    /// Children that are not part of the job.
    strangers: Vec<Process>,
    /// How the command ended, once it has.
    pub exit: Option<Exit>,
}

impl Job {
    pub fn spawn(
        argv: &[OsString],
        variables: &[(&str, String)],
        seat: Seat,
        inherited: &Inherited,
        tripwire: &Tripwire,
    ) -> io::Result<Self> {
        let launch = Launch {
            group: match seat {
                Seat::Terminal(group) => (group != getpgrp()).then_some(group),
                Seat::Unattended => Some(Pid::from_raw(0)),
            },
            tripwire: tripwire.ends(),
            dispositions: inherited.dispositions.clone(),
            mask: inherited.mask,
        };
        let pid = sys::spawn(argv, variables, launch)?;
        Ok(Self {
            command: Some(pid),
            group: matches!(seat, Seat::Unattended).then_some(pid),
            strangers: Vec::new(),
            exit: None,
        })
    }

    /// The job as the front inherits it from a keeper that died.
    pub fn orphaned(group: Option<Pid>, strangers: Vec<Process>) -> Self {
        Self { command: None, group, strangers, exit: None }
    }

    /// Passes a signal to the command alone, unless its pid may have gone to another process.
    pub fn forward(&self, signal: Signal) {
        if let Some(command) = self.command {
            let _ = kill(command, signal);
        }
    }

    fn members(&self) -> Option<Vec<Process>> {
        let all = sys::processes()?;
        let mut children = children_among(&all);
        children.retain(|child| !self.strangers.iter().any(|stranger| stranger.is(*child)));
        Some(tree::with_descendants(children, &all))
    }
}

/// The children that pglock was born with, such as the logger in `pglock … 2> >(logger)`.
pub fn inherited_children() -> Vec<Process> {
    match sys::reap() {
        Reaped::NoChildren => Vec::new(),
        _ => children_among(&sys::processes().unwrap_or_default()),
    }
}

fn children_among(all: &[Process]) -> Vec<Process> {
    let us = Pid::this();
    all.iter().filter(|process| process.parent == us).copied().collect()
}

impl Tree for Job {
    fn signal(&mut self, signal: Signal) {
        let members = self.members();
        // The kernel signals a group with no race against fork. But the number of a group that has
        // emptied can go to somebody else.
        let in_use =
            |group: &Pid| members.as_ref().is_none_or(|all| all.iter().any(|m| m.group == *group));
        let group = self.group.filter(in_use);
        if let Some(group) = group {
            tree::send(Pid::from_raw(-group.as_raw()), signal);
        }
        match members {
            Some(members) => {
                let outside = members.iter().filter(|member| Some(member.group) != group);
                outside.for_each(|member| tree::send(member.pid, signal));
            }
            None => self
                .command
                .filter(|_| group.is_none())
                .into_iter()
                .for_each(|pid| tree::send(pid, signal)),
        }
    }

    /// Every live descendant hangs from one of our children, so having none is the proof.
    fn is_empty(&mut self) -> bool {
        loop {
            match sys::reap() {
                Reaped::Child(pid, exit) if Some(pid) == self.command => {
                    (self.command, self.exit) = (None, Some(exit));
                }
                Reaped::Child(..) => {}
                Reaped::AllRunning if self.strangers.is_empty() => return false,
                Reaped::AllRunning => {
                    return self.members().is_some_and(|members| members.is_empty());
                }
                Reaped::NoChildren => {
                    return sys::ADOPTS_ORPHANS
                        || self.group.is_none_or(|group| killpg(group, None).is_err());
                }
            }
        }
    }
}

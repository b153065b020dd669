//! Other clients of the server, which take the job's route and have nothing to do with it.

use std::thread::{self, JoinHandle};

use postgres::{Client, Config, NoTls};

use super::setups::{JOB_ROLE, Site};
use super::wait_for;
use crate::support::SIGKILL;
use crate::support::process::Process;

/// How many statements they run at once.
pub const CROWD: u32 = 7;

/// For pglock's role and for the job's, three clients with a long statement and three idle ones. One
/// more is killed in its statement.
pub struct Others {
    name: &'static str,
    victim: Process,
    clients: Vec<JoinHandle<Result<(), postgres::Error>>>,
}

fn logins(site: &Site) -> [Config; 2] {
    [site.shell.variable("LOCK_ROLE"), JOB_ROLE].map(|role| {
        let mut config = Client::configure();
        config
            .host(site.shell.variable("PGHOST"))
            .port(site.shell.variable("PGPORT").parse().unwrap())
            .dbname("postgres")
            .user(role);
        config
    })
}

fn select_one(login: &Config) -> Result<(), postgres::Error> {
    login.connect(NoTls)?.batch_execute("SELECT 1")
}

/// A pooler refuses logins for a moment after the server is back.
pub fn await_logins(site: &Site) -> Result<(), String> {
    wait_for("a login after the restart", || {
        logins(site).iter().all(|login| select_one(login).is_ok())
    })
}

impl Others {
    /// It returns at once, so that they connect at the same time as the job does.
    pub fn start(site: &Site, name: &'static str) -> Self {
        let clients = [(); 3]
            .into_iter()
            .flat_map(|()| logins(site))
            .map(|login| {
                thread::spawn(move || {
                    let mut busy = login.connect(NoTls)?;
                    let mut idle = login.connect(NoTls)?;
                    busy.batch_execute("TABLE start")?;
                    busy.batch_execute(&format!("SELECT wait_for('{name}') AS other"))?;
                    idle.batch_execute("SELECT 1")
                })
            });
        Self {
            name,
            clients: clients.collect(),
            victim: site.shell.start(&format!(
                "psql -c 'TABLE start' -c \"SELECT wait_for('{name}') AS other\""
            )),
        }
    }

    pub fn await_statements(&self, site: &Site) -> Result<(), String> {
        site.await_true(
            &format!(
                "SELECT count(*) = {CROWD} FROM pg_stat_activity \
             WHERE state = 'active' AND query LIKE '%AS other'"
            ),
            || self.clients.iter().any(JoinHandle::is_finished),
        )?;
        self.victim.signal(SIGKILL);
        Ok(())
    }

    /// Lets their statements end, and returns the errors that they got.
    pub fn finish(&mut self, site: &Site) -> Vec<String> {
        site.end_statements(self.name);
        let mut errors = Vec::new();
        for client in self.clients.drain(..) {
            if let Err(error) = client.join().unwrap() {
                errors.push(match error.as_db_error() {
                    Some(error) => error.message().to_owned(),
                    None => error.to_string(),
                });
            }
        }
        errors
    }
}

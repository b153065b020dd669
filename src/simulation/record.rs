//! [`Recording`] on the model server.

use std::time::Duration;

use super::connection::ModelServer;
use super::world::{World, millis};
use crate::connecting::DbError;
use crate::invocation::RunId;
use crate::key::Key;
use crate::key::set::LockSet;
use crate::lock::server::Recording;
use crate::options::Once;
use crate::record::own::OwnRows;
use crate::record::row::{Ending, PastRun, Reading, Unfinished};
use crate::record::trust::Record;

impl ModelServer<'_> {
    /// Writes our rows, if there is a record and `condition` holds.
    fn write_rows(
        &mut self,
        rows: &OwnRows,
        condition: impl Fn(&World) -> bool,
    ) -> Result<bool, DbError> {
        let (invocation, held) = (self.link.thread.invocation, rows.held());
        self.link.ask(|world, _| {
            if world.database.record_created.is_none() || !condition(world) {
                return false;
            }
            let run = invocation.run.numbered(world.random.u32(..));
            for key in held.all_keys() {
                world.database.unfinished.push(Unfinished {
                    run,
                    key,
                    shared: held.shared,
                    slot: held
                        .slots
                        .filter(|slots| slots.key == key)
                        .map(|slots| slots.first),
                    lease: invocation.options.lease.until_expiry(),
                    host: None,
                    pid: None,
                    description: String::new(),
                });
            }
            true
        })
    }
}

fn record_age(world: &World) -> Option<Duration> {
    Some(millis(
        (world.server_time() - world.database.record_created?).max(0) as u64,
    ))
}

impl Recording for ModelServer<'_> {
    fn open_record(&mut self) -> Result<Option<Record>, DbError> {
        if !self.may_have_record {
            return Ok(None);
        }
        self.link
            .ask(|world, _| world.database.record_created.map(|_| Record::default()))
    }

    fn read_record(&mut self, _: &Record, _set: &LockSet) -> Result<Reading, DbError> {
        self.link.ask(|world, _| Reading {
            unfinished: world.database.unfinished.clone(),
            age: record_age(world),
        })
    }

    fn wait_out(&mut self, _: &Record, runs: &[RunId]) -> Result<(), DbError> {
        self.link.ask(|world, _| {
            world.count("runs waited out");
            world
                .database
                .unfinished
                .retain(|row| !runs.contains(&row.run));
        })
    }

    fn hand_on_wait(&mut self, _: &Record, remaining: &[Unfinished]) -> Result<(), DbError> {
        self.link.ask(|world, _| {
            world.count("waits handed on");
            for rest in remaining {
                let copy = rest.run.numbered(world.random.u32(..));
                for row in &mut world.database.unfinished {
                    if (row.run, row.key) == (rest.run, rest.key) {
                        (row.run, row.lease) = (copy, rest.lease + millis(1));
                    }
                }
            }
        })
    }

    fn write_start(&mut self, _: &Record, rows: &OwnRows) -> Result<(), DbError> {
        self.write_rows(rows, |_| true).map(drop)
    }

    fn write_start_if_clear(&mut self, _: &Record, rows: &OwnRows) -> Result<bool, DbError> {
        let start_delay = self.link.thread.invocation.options.lease.start_delay();
        self.write_rows(rows, |world| {
            record_age(world).is_some_and(|age| age >= start_delay)
                && !world
                    .database
                    .unfinished
                    .iter()
                    .any(|run| run.conflicts_with(rows.held()))
        })
    }

    fn runs_with_id(&mut self, _key: Key, _once: &Once) -> Result<Vec<PastRun>, DbError> {
        unreachable!("no schedule has --once")
    }

    fn is_record_being_restored(&mut self) -> bool {
        unreachable!("the model record rejects nothing")
    }

    fn keep_rows(&mut self, rows: &OwnRows) -> Result<bool, DbError> {
        let own = self.link.thread.invocation.run;
        self.write_rows(rows, |world| {
            !world
                .database
                .unfinished
                .iter()
                .any(|row| row.run.is_of_same_process(own))
        })
    }

    fn write_end(&mut self, rows: &OwnRows, _ending: Ending) -> Result<(), DbError> {
        rows.note_end();
        let own = self.link.thread.invocation.run;
        if self
            .link
            .thread
            .with(|world| world.database.record_created.is_none())
        {
            return Ok(());
        }
        self.link.ask(|world, _| {
            world
                .database
                .unfinished
                .retain(|row| !row.run.is_of_same_process(own))
        })
    }
}

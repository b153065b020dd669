//! [`Recording`] on the model server.

use std::time::Duration;

use super::link::ModelServer;
use super::world::{World, millis};
use crate::connecting::DbError;
use crate::invocation::{Invocation, RunId};
use crate::key::Key;
use crate::key::set::LockSet;
use crate::lock::server::Recording;
use crate::options::Once;
use crate::record::own::OwnRows;
use crate::record::row::{Ending, PastRun, Reading, Unfinished};
use crate::record::trust::Record;

const WAITED_OUT: Ending = Ending {
    outcome: "lost",
    status: None,
};

impl ModelServer<'_> {
    /// Writes our rows, if there is a record and `condition` holds.
    fn write_rows(
        &mut self,
        rows: &OwnRows,
        condition: impl Fn(&World) -> bool,
    ) -> Result<bool, DbError> {
        let (invocation, held) = (self.thread.invocation, rows.held());
        self.ask(|world, _| {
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
                    description: String::new(),
                });
            }
            if let Some(key) = key_of_id(invocation) {
                let row = PastRun {
                    run,
                    outcome: "running".into(),
                    ..PastRun::default()
                };
                world.database.runs_with_id.push((key, row));
            }
            true
        })
    }
}

/// KEY, under `--once` or `--once-per`.
pub fn key_of_id(invocation: &Invocation) -> Option<Key> {
    invocation.options.once.as_ref()?;
    invocation.options.keys[0].known()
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
        self.ask(|world, _| world.database.record_created.map(|_| Record::default()))
    }

    fn read_record(&mut self, _: &Record, _set: &LockSet) -> Result<Reading, DbError> {
        self.ask(|world, _| Reading {
            unfinished: world.database.unfinished.clone(),
            age: record_age(world),
        })
    }

    fn wait_out(&mut self, _: &Record, runs: &[RunId]) -> Result<(), DbError> {
        self.ask(|world, _| {
            world.count("runs waited out");
            let is_meant = |run| runs.contains(&run);
            world.database.end_runs(is_meant, WAITED_OUT);
        })
    }

    fn hand_on_wait(&mut self, _: &Record, remaining: &[Unfinished]) -> Result<(), DbError> {
        self.ask(|world, _| {
            world.count("waits handed on");
            for rest in remaining {
                world
                    .database
                    .set_outcome(|run| run == rest.run, WAITED_OUT);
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
        let start_delay = self.thread.invocation.options.lease.start_delay();
        let key_of_id = key_of_id(self.thread.invocation);
        self.write_rows(rows, |world| {
            let has_run = |(key, _): &(Key, PastRun)| Some(*key) == key_of_id;
            record_age(world).is_some_and(|age| age >= start_delay)
                && !world.database.runs_with_id.iter().any(has_run)
                && !world
                    .database
                    .unfinished
                    .iter()
                    .any(|run| run.conflicts_with(rows.held()))
        })
    }

    fn runs_with_id(&mut self, key: Key, _once: &Once) -> Result<Vec<PastRun>, DbError> {
        self.ask(|world, _| {
            let rows = world.database.runs_with_id.iter().rev();
            rows.filter(|(other, _)| *other == key)
                .map(|(_, row)| row.clone())
                .collect()
        })
    }

    fn is_record_being_restored(&mut self) -> bool {
        unreachable!("the model record rejects nothing")
    }

    fn keep_rows(&mut self, rows: &OwnRows) -> Result<bool, DbError> {
        let own = self.thread.invocation.run;
        self.write_rows(rows, |world| {
            !world
                .database
                .unfinished
                .iter()
                .any(|row| row.run.is_of_same_process(own))
        })
    }

    fn write_end(&mut self, rows: &OwnRows, ending: Ending) -> Result<(), DbError> {
        rows.note_end();
        let own = self.thread.invocation.run;
        if self
            .thread
            .with(|world| world.database.record_created.is_none())
        {
            return Ok(());
        }
        let is_ours = |run: RunId| run.is_of_same_process(own);
        self.ask(|world, _| world.database.end_runs(is_ours, ending))
    }
}

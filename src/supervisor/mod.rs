//! The two processes that stand between the caller and the job. Only here do locks and jobs meet.
//!
//! Start at [`run`]. `machine` decides, `monitor` feeds it and carries out its actions, and
//! `parent` is the process that the caller sees.

mod channel;
mod job_handle;
pub mod lock_handle;
pub mod machine;
mod monitor;
mod notify_relay;
mod parent;
mod plan;
mod real_system;

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::job::dead_man_switch::DeadManSwitch;
use crate::job::signals::Inherited;
use crate::job::spared::Spared;
use crate::sys::{self, SingleThreaded};
use crate::{job, report};
use channel::ToParent;
pub use plan::{Plan, Work};

/// Forks the monitor, and returns in the parent with the status to end with.
pub fn run(plan: &Plan, single_threaded: SingleThreaded) -> Result<ExitStatus> {
    let inherited = Inherited::block().context("cannot block signals")?;
    let spared = Spared {
        inherited: job::command::inherited_children(),
        ..Spared::default()
    };
    let switch = DeadManSwitch::new().context(job::NO_UNIX_SOCKET)?;
    let (to_monitor, to_parent) = channel::pair().context(job::NO_UNIX_SOCKET)?;
    sys::become_subreaper().context(job::NO_SUBREAPER)?;
    if let Some(monitor) = single_threaded
        .fork()
        .context("cannot start the monitor process")?
    {
        drop(to_parent);
        let parent = parent::Parent {
            plan,
            monitor,
            channel: to_monitor,
            switch,
            spared,
        };
        return parent.run(single_threaded);
    }
    drop(to_monitor);
    job::monitor_name::take();
    single_threaded.allow_threads();
    let outcome = monitor::run(plan, &to_parent, &switch, inherited);
    report::flush(Duration::from_secs(2));
    to_parent.send(ToParent::Done(plan.status_of(outcome).into_raw()));
    sys::exit(ExitStatus::default())
}

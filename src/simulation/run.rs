//! Playing schedules.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use corosensei::Coroutine;

use super::link::Thread;
use super::schedule::any_invocation;
use super::system::Mailbox;
use super::world::{Happening, ScheduleKind, World};
use crate::lock;
use crate::lock::messages::Task;
use crate::lock::worker::Worker;
use crate::options::LockOptions;
use crate::supervisor::machine::Event;
use crate::time::{Moment, WaitPolicy};

const END: Moment = Moment(Duration::from_secs(150));
/// No schedule needs this many steps, unless something spins.
const MOST_STEPS: usize = 1_000_000;

const KINDS: [ScheduleKind; 9] = [
    ScheduleKind::NoRevocation,
    ScheduleKind::Revocation,
    ScheduleKind::Surviving,
    ScheduleKind::Mixed,
    ScheduleKind::Record,
    ScheduleKind::NewRecord,
    ScheduleKind::ShortOutage,
    ScheduleKind::Revocation,
    ScheduleKind::Once,
];

/// A simulation that never got to these would prove nothing.
const COVERAGE: [&str; 17] = [
    "jobs",
    "jobs under two keys",
    "kills",
    "pauses",
    "waits for a container",
    "jobs that went on",
    "give-backs",
    "survived outages",
    "hand-overs",
    "leases run out",
    "runs waited out",
    "waits handed on",
    "blocked waiters cancelled",
    "IDs skipped",
    "IDs retried",
    "loans after a reclaim",
    "overlaps within the limits",
];

#[test]
fn every_schedule_keeps_the_promise() {
    let setting = |name| {
        std::env::var(name)
            .ok()
            .map(|value| value.parse::<u64>().unwrap())
    };
    let only = setting("SIMULATION_SEED");
    let seeds = match only {
        Some(seed) => seed..seed + 1,
        None => 0..setting("SIMULATION_SCHEDULES").unwrap_or(2000),
    };
    let mut counts = BTreeMap::<&str, u32>::new();
    for seed in seeds {
        let world = play(seed, false);
        if let Some(violation) = world.violation {
            let trace = play(seed, true).trace.unwrap_or_default().join("\n");
            panic!(
                "{trace}\nSIMULATION_SEED={seed} ({:?}): {violation}",
                world.kind
            );
        }
        for (what, count) in world.counts {
            *counts.entry(what).or_default() += count;
        }
    }
    println!("{counts:#?}");
    for what in COVERAGE {
        assert!(
            only.is_some() || counts.contains_key(what),
            "no schedule had {what}"
        );
    }
}

fn play(seed: u64, with_trace: bool) -> World {
    // The workers' own jitter.
    fastrand::seed(seed);
    let world = Rc::new(RefCell::new(World::new(
        KINDS[seed as usize % KINDS.len()],
        seed,
        with_trace,
    )));
    world.borrow_mut().fill();
    let mut threads: Vec<(usize, Coroutine<(), (), ()>)> = Vec::new();
    loop {
        let Some(happening) = next_happening(&mut world.borrow_mut()) else {
            break;
        };
        let Happening::WakeThreads(woken) = happening else {
            happen(&mut world.borrow_mut(), happening);
            continue;
        };
        let spawned = std::mem::take(&mut world.borrow_mut().contenders[woken].lock.system.spawned);
        for (task, mailbox) in spawned {
            threads.push((woken, start_thread(Rc::clone(&world), woken, task, mailbox)));
        }
        for (who, thread) in &mut threads {
            if *who == woken && !world.borrow().contenders[woken].has_ended {
                thread.resume(());
            }
        }
        // A process that has ended takes its threads with it, which closes their connections.
        let has_ended = world.borrow().contenders[woken].has_ended;
        threads.retain(|(who, thread)| !(thread.done() || (*who == woken && has_ended)));
    }
    drop(threads);
    let mut world = Rc::into_inner(world).unwrap().into_inner();
    for who in 0..world.contenders.len() {
        world.require(world.contenders[who].has_ended, who, "never ended");
        world.require(!world.holds(who), who, "left a lock behind");
    }
    world
}

fn start_thread(
    world: Rc<RefCell<World>>,
    who: usize,
    task: Task,
    mailbox: Rc<RefCell<Mailbox>>,
) -> Coroutine<(), (), ()> {
    Coroutine::new(move |yielder, ()| {
        let mut invocation = Rc::clone(&world.borrow().contenders[who].invocation);
        if mailbox.borrow().is_nested {
            let options = LockOptions {
                wait: WaitPolicy::Leader,
                ..invocation.options.clone()
            };
            invocation = Rc::new(any_invocation(options, who + 100));
        }
        let thread = Thread {
            world: &world,
            yielder,
            invocation: &invocation,
            who,
            mailbox: &mailbox,
        };
        lock::run(&Worker::new(&invocation, &thread), task);
    })
}

/// Moves the clock on to what is due next. `None` is the end of the schedule.
fn next_happening(world: &mut World) -> Option<Happening> {
    let ((time, _), happening) = world.agenda.pop_first()?;
    if world.violation.is_some() || time >= END || world.counter >= MOST_STEPS {
        return None;
    }
    if time > world.now {
        world.judge_overlaps();
    }
    world.now = time;
    Some(happening)
}

fn happen(world: &mut World, happening: Happening) {
    if !matches!(happening, Happening::Timer(_) | Happening::IdleTimeout(_)) {
        world.log(|| format!("{happening:?}"));
    }
    match happening {
        Happening::Arrive(who) => world.arrive(who),
        Happening::Timer(who) => world.on_timer(who),
        Happening::Deliver(who, run, event) => world.deliver(who, run, event),
        Happening::CommandEnds(who, run, status) => world.command_ends(who, run, status),
        Happening::DescendantsEnd(who, run) => world.descendants_end(who, run),
        Happening::Nest(who, run) => world.nest(who, run),
        Happening::Signal(who, number, origin) => world.signal(who, number, origin),
        Happening::KillParent(who) => world.relay(who, Event::ParentDied),
        Happening::IdleTimeout(pid) => world.check_idle(pid),
        Happening::Close(pid) => world.close_sessions(&[pid]),
        Happening::Strike(fault) => world.strike(fault),
        Happening::TerminateHolders => world.terminate_holders(),
        Happening::MakeRecord => world.make_record(0),
        Happening::WakeThreads(_) => unreachable!("`play` has the threads"),
    }
}

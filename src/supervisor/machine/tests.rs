//! Orders of events that the simulation has no model for.

use super::*;
use crate::model::event::Predecessor;

fn at(seconds: u64) -> Moment {
    Moment(Duration::from_secs(seconds))
}

fn machine(wait: WaitPolicy, lock_delay: u64) -> Machine {
    Machine::new(Policy {
        lease: Lease::new(None, None, None).unwrap(),
        wait,
        connect_until: None,
        lock_delay: Duration::from_secs(lock_delay),
        min_hold: Duration::ZERO,
        stop_signal: None,
        ignored: Vec::new(),
        work: Work::Command { wait_all: false, max_runtime: None, at_terminal: false },
    })
}

fn batch(
    machine: &mut Machine,
    now: Moment,
    events: impl IntoIterator<Item = Event>,
) -> Vec<Action> {
    events.into_iter().chain([Event::Tick]).flat_map(|event| machine.handle(now, event)).collect()
}

#[test]
fn an_outer_holder_that_is_lost_just_before_the_grant_starts_nothing() {
    let events = [Event::OuterHolderLost, Event::Lock(LockEvent::Borrowed)];
    let actions = batch(&mut machine(WaitPolicy::NoWait, 0), at(0), events);
    assert!(!actions.iter().any(|action| matches!(action, Action::StartJob)));
    assert!(matches!(
        actions.last(),
        Some(Action::RunEnded { outcome: Outcome::Lost, last: true })
    ));
}

#[test]
fn giving_the_lock_back_after_the_time_to_wait_is_busy_and_no_outage() {
    let mut machine = machine(WaitPolicy::Until(at(1)), 20);
    let acquired = LockEvent::Acquired {
        sent_at: at(0),
        predecessor: Predecessor::Gone,
        earlier_sessions: false,
    };
    batch(&mut machine, at(0), [Event::Lock(acquired)]);
    batch(
        &mut machine,
        at(10),
        [Event::Lock(LockEvent::Checked { sent_at: at(10), wanted_back: true })],
    );
    let actions = batch(&mut machine, at(10), [Event::Lock(LockEvent::Busy)]);
    assert!(matches!(
        actions.last(),
        Some(Action::RunEnded { outcome: Outcome::Busy, last: true })
    ));
}

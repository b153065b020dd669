//! When a server last answered, on any connection. It tells a slow server from one that is gone.

use std::sync::Mutex;

use crate::time::Moment;

static LAST_ANSWER_AT: Mutex<Option<Moment>> = Mutex::new(None);

/// When a server last got on with a login or answered a query, on any connection.
pub fn last_answer_at() -> Option<Moment> {
    *LAST_ANSWER_AT.lock().unwrap()
}

pub(super) fn note_answer() {
    *LAST_ANSWER_AT.lock().unwrap() = Some(Moment::now());
}

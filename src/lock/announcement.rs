//! The notifications on a key's channel. Hosts on different versions must agree on them.

use crate::key::Key;

/// The payload of a pglock that runs no job under the key, and knows nothing of the others' jobs.
const LEFT: &str = "left";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Announcement {
    /// The sender is out of the line. It has started its job, unless it goes on to say otherwise.
    Ticket(Key),
    Left,
    /// An exclusive holder's job has ended, so no job runs under the key. Under `--survive` it
    /// names the backend that may skip the start delay.
    Released {
        next: Option<i32>,
    },
}

impl Announcement {
    pub fn payload(self) -> String {
        match self {
            Self::Ticket(ticket) => ticket.to_string(),
            Self::Left => LEFT.into(),
            Self::Released {
                next: Some(backend),
            } => format!("next {backend}"),
            Self::Released { next: None } => String::new(),
        }
    }

    pub fn parse(payload: &str) -> Self {
        let next = payload
            .strip_prefix("next ")
            .and_then(|rest| rest.parse().ok());
        match payload.parse() {
            Ok(ticket) => Self::Ticket(Key::Single(ticket)),
            Err(_) if payload == LEFT => Self::Left,
            Err(_) => Self::Released { next },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vectors() {
        let expected = [
            Announcement::Ticket(Key::Single(-5)),
            Announcement::Left,
            Announcement::Released { next: None },
            Announcement::Released { next: Some(77) },
        ];
        let payloads = ["-5", "left", "", "next 77"];
        assert_eq!(payloads.map(Announcement::parse), expected);
        assert_eq!(expected.map(Announcement::payload), payloads);
    }
}

//! Whether a socket awaits an answer. There is no I/O here.
//!
//! The kernel times sends and receives in ticks of up to 10 ms. A quick statement and its answer
//! mostly fall within one tick, and so do an answer and the next statement. Only the
//! acknowledgements and the counts of segments then tell which came last.

use std::cmp::Ordering;
use std::time::Duration;

use crate::sys::TcpInfo;

/// The handshake brings one bare acknowledgement, and the first send another.
const FIRST_BARE_ACKS: u32 = 2;
/// By then the kernel has sent any acknowledgement that it has delayed.
const LONGEST_ACK_DELAY: Duration = Duration::from_millis(250);

/// Whether a socket has received anything since it last sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exchange {
    Awaited,
    Answered,
    /// Most likely awaited. That is reason to wait for a statement, and not to cancel it.
    Unclear,
}

/// What the earlier readings of one socket have shown.
#[derive(Clone, Default)]
pub struct ExchangeHistory {
    /// How many more segments it has at least received than sent, once its last send is answered.
    surplus: i64,
    /// How many bare acknowledgements it had received when its state was last clear.
    bare_acks: u32,
    /// Its state, which holds for as long as these counts of segments sent and received do.
    known: Option<([u32; 2], Exchange)>,
}

impl ExchangeHistory {
    /// `is_interactive` says whether the socket is in the kernel's interactive mode, and is slow.
    pub fn add(&mut self, info: &TcpInfo, is_interactive: impl FnOnce() -> bool) -> Exchange {
        let segments = [info.segments_sent, info.segments_received];
        if let Some((known_segments, exchange)) = self.known
            && known_segments == segments
        {
            return exchange;
        }

        let surplus = i64::from(info.segments_received) - i64::from(info.segments_sent);
        // A statement shows by its missing or late acknowledgement, or by there being a segment
        // more sent than received.
        let is_awaited = info.has_unacknowledged
            || info.since_acknowledged < info.since_received
            || surplus < self.surplus;
        // After a slow answer in several segments, it shows by none of those. But it has had a
        // bare acknowledgement, and it has left the socket interactive. Some answers do both too.
        let has_bare_ack = info.bare_acks_received > self.bare_acks.max(FIRST_BARE_ACKS);
        let exchange = match info.since_sent.cmp(&info.since_received) {
            Ordering::Less => Exchange::Awaited,
            Ordering::Greater => Exchange::Answered,
            Ordering::Equal if is_awaited => Exchange::Awaited,
            Ordering::Equal if has_bare_ack && is_interactive() => Exchange::Unclear,
            Ordering::Equal => Exchange::Answered,
        };

        if exchange != Exchange::Unclear {
            self.surplus = surplus + i64::from(exchange == Exchange::Awaited);
            self.bare_acks = info.bare_acks_received;
        }
        if exchange != Exchange::Unclear || info.since_received > LONGEST_ACK_DELAY {
            self.known = Some((segments, exchange));
        }
        exchange
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The last send, receive and acknowledgement all came in one tick, `age` milliseconds ago.
    fn tie(age: u64, sent: u32, received: u32, bare_acks: u32) -> TcpInfo {
        let age = Duration::from_millis(age);
        TcpInfo {
            since_sent: age,
            since_received: age,
            since_acknowledged: age,
            has_unacknowledged: false,
            bytes_received: 1000,
            segments_sent: sent,
            segments_received: received,
            bare_acks_received: bare_acks,
        }
    }

    fn first(info: &TcpInfo, is_interactive: bool) -> Exchange {
        ExchangeHistory::default().add(info, || is_interactive)
    }

    #[test]
    fn a_tie_is_unclear_only_with_a_bare_acknowledgement_on_an_interactive_socket() {
        assert_eq!(first(&tie(300, 3, 2, 3), true), Exchange::Awaited);
        assert_eq!(first(&tie(300, 4, 7, 4), true), Exchange::Unclear);
        assert_eq!(first(&tie(300, 4, 5, 4), false), Exchange::Answered);
        assert_eq!(first(&tie(300, 3, 5, 2), true), Exchange::Answered);
    }

    #[test]
    fn an_unclear_tie_is_looked_at_again_until_a_delayed_acknowledgement_is_due() {
        let mut idle = ExchangeHistory::default();
        assert_eq!(idle.add(&tie(10, 4, 5, 4), || true), Exchange::Unclear);
        assert_eq!(idle.add(&tie(60, 4, 5, 4), || false), Exchange::Answered);
        assert_eq!(idle.add(&tie(10, 5, 6, 4), || true), Exchange::Answered);

        let mut busy = ExchangeHistory::default();
        assert_eq!(busy.add(&tie(10, 4, 7, 4), || true), Exchange::Unclear);
        assert_eq!(busy.add(&tie(300, 4, 7, 4), || true), Exchange::Unclear);
        assert_eq!(
            busy.add(&tie(900, 4, 7, 4), || unreachable!()),
            Exchange::Unclear
        );
    }

    #[test]
    fn the_acknowledgement_of_a_keepalive_is_not_that_of_a_statement() {
        let mut history = ExchangeHistory::default();
        assert_eq!(
            history.add(&tie(300, 3, 3, 2), || false),
            Exchange::Answered
        );
        let later = TcpInfo {
            since_acknowledged: Duration::from_millis(100),
            ..tie(15_100, 3, 3, 3)
        };
        assert_eq!(history.add(&later, || false), Exchange::Answered);
    }
}

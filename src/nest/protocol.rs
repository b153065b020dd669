//! The control socket's protocol, which is shared between versions.
//!
//! The holder sends one line of JSON, `[relation, info]`. A client may then send `u`, and gets `f`
//! once the lock is free.

use nix::sys::socket::UnixAddr;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::job::local_socket;

/// How many locks one script can have under `--hold` at a time.
pub const MAX_HOLDS: usize = 32;
pub const UNLOCK: &[u8] = b"u";
pub const FREED: &[u8] = b"f";

/// What the client is to the holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Relation {
    /// Under the process that the lock covers.
    Inside,
    /// Under the one that took the lock for another, with `--pid`.
    Caller,
    SameUser,
}

pub fn addresses(pid: Pid) -> Vec<UnixAddr> {
    local_socket::addresses(&pid.to_string(), MAX_HOLDS)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nest::info::LockInfo;

    #[test]
    fn format_1_is_read_and_written() {
        let line = concat!(
            r#"["Inside",{"holdings":[{"key":{"Pair":[100,-42]},"backend":7,"application":"a"}],"#,
            r#""shared":true,"slot":[{"Single":5},2],"token":9,"hold":{"typed":["5"],"place":"d@h:1"}}]"#
        );
        let read: (Relation, LockInfo) = serde_json::from_str(line).unwrap();
        assert_eq!(serde_json::to_string(&read).unwrap(), line);
    }
}

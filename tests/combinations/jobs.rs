//! The kinds of job. Each runs `scripts/work` in its own way.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Job {
    Shell,
    Threads,
    ForkStorm,
    Make,
    Script,
    Runuser,
    Replication,
    Migration,
    Nested,
    /// A Docker client writes to a pipe beside the work.
    Pipeline,
    Hold,
    /// A `--hold` script that becomes a program with threads.
    HoldThreads,
}

impl Job {
    pub const ALL: [Self; 12] = [
        Self::Shell,
        Self::Threads,
        Self::ForkStorm,
        Self::Make,
        Self::Script,
        Self::Runuser,
        Self::Replication,
        Self::Migration,
        Self::Nested,
        Self::Pipeline,
        Self::Hold,
        Self::HoldThreads,
    ];

    /// The bash script that runs it under the key 1. `lease` has the options that suit a nested
    /// pglock too, and `limit` those that do not.
    pub fn script(self, lease: &str, limit: &str) -> String {
        let lock = format!("-U \"$LOCK_ROLE\" {lease}");
        let run = format!("exec pglock {lock} {limit} 1 --");
        let hold = format!("pglock {lock} --hold 1 || exit;");
        let work = "bash work statement";
        let threads = format!("/usr/bin/python3 -S threads.py {work}");
        match self {
            Self::Shell => format!("{run} {work}"),
            Self::Threads => format!("{run} {threads}"),
            Self::ForkStorm => format!("{run} bash work forks"),
            Self::Make => format!("{run} make -j2"),
            Self::Script => format!("{run} script -qec '{work}' /dev/null"),
            Self::Runuser => format!("{run} runuser -u nobody -- {work}"),
            Self::Replication => format!("{run} bash work replication"),
            Self::Migration => format!("{run} bash work migration"),
            // One borrows the key. The other takes a second key, and has another file name.
            Self::Nested => format!("{run} pglock {lock} 1 -- renamed {lock} 2 -- {work}"),
            Self::Pipeline => format!(
                "{run} bash -c './docker exec | (trap \"\" TERM; exec cat >piped) & \
                 {work}; status=$?; wait; exit $status'"
            ),
            Self::Hold => format!("{hold} source ./work statement"),
            Self::HoldThreads => format!("{hold} exec {threads}"),
        }
    }

    pub fn uses_hold(self) -> bool {
        matches!(self, Self::Hold | Self::HoldThreads)
    }

    pub fn sends_statements(self) -> bool {
        !matches!(self, Self::ForkStorm | Self::Replication)
    }

    /// A query that is true once the job's connection, if it has one, is at work.
    pub fn is_at_work(self) -> &'static str {
        match self {
            Self::ForkStorm => "SELECT true",
            Self::Replication => {
                "SELECT count(*) = 1 FROM pg_stat_replication WHERE state = 'streaming'"
            }
            _ => {
                "SELECT count(*) = 1 FROM pg_stat_activity \
                 WHERE state = 'active' AND query LIKE '%AS job'"
            }
        }
    }
}

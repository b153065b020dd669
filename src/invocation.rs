//! One call of pglock: its options, and the names by which the server and other pglocks know it.

use std::fmt;
use std::str::FromStr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::key::Key;
use crate::options::LockOptions;
use crate::sessions::tag::run_tag;

pub struct Invocation {
    pub options: LockOptions,
    /// The database and every host that the settings name.
    pub location: String,
    pub application: String,
    /// The name of the command or the script, and the pid that `--list` shows.
    pub program: String,
    pub pid: u32,
    /// What this process's runs have in common.
    pub run: RunId,
    /// Whether anybody would read a warning.
    pub warns: bool,
    pub nesting: Nesting,
}

/// What is known beforehand of the pglocks that this one may run under.
pub struct Nesting {
    /// Whether there is likely to be one, which makes it worth asking before the first try.
    pub is_likely: bool,
    /// Whether one may appear while we wait, as when a script runs two `--hold` side by side.
    pub may_appear: bool,
}

impl Invocation {
    /// Under `--tag-sessions`, the tag for KEY in this database.
    pub fn tag(&self, key: Key, database: &str) -> Option<String> {
        self.options
            .tag_sessions
            .then(|| run_tag(key, database, &self.run.to_string()))
    }
}

/// Random for each process, apart from the last 32 bits, which count its runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RunId(pub u128);

impl RunId {
    /// A number that no row of this process has had.
    pub fn next(self) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        self.numbered(COUNT.fetch_add(1, Relaxed))
    }

    /// Its first digits, which tell one pglock's name from another's.
    pub fn mark(self) -> String {
        format!("{:06x}", self.0 >> 104)
    }

    pub fn is_of_same_process(self, other: Self) -> bool {
        self.numbered(0) == other.numbered(0)
    }

    pub fn numbered(self, number: u32) -> Self {
        Self(self.0 >> 32 << 32 | u128::from(number))
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl FromStr for RunId {
    type Err = std::num::ParseIntError;

    fn from_str(uuid: &str) -> Result<Self, Self::Err> {
        u128::from_str_radix(&uuid.replace('-', ""), 16).map(Self)
    }
}

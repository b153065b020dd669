//! A PostgreSQL server for one test. It is also the shell whose PG* variables point at it.

use std::ops::Deref;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use nix::unistd::{Uid, User};
use postgres::{Client, NoTls, SimpleQueryMessage};

use super::process::Process;
use super::shell::Cleanup;
use super::{Shell, until};

pub struct Server {
    _stop: Cleanup,
    shell: Shell,
    bin: PathBuf,
    pub port: u16,
}

fn find_programs(arguments: &[&str]) -> PathBuf {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/find-postgres");
    let found = Command::new(script).args(arguments).output().unwrap();
    assert!(
        found.status.success(),
        "no PostgreSQL {arguments:?}; scripts/test installs it"
    );
    String::from_utf8(found.stdout).unwrap().trim_end().into()
}

/// Servers refuse to run as root.
pub fn unprivileged(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    if Uid::effective().is_root() {
        let nobody = User::from_name("nobody").unwrap().unwrap();
        command.uid(nobody.uid.as_raw()).gid(nobody.gid.as_raw());
    }
    command
        .env_clear()
        .env("PATH", "/usr/local/bin:/usr/bin:/bin:/usr/sbin")
        .current_dir("/");
    command
}

impl Server {
    pub fn start() -> Self {
        Self::with_settings("")
    }

    pub fn with_settings(settings: &str) -> Self {
        let server = Self::unstarted(settings);
        server.control("start");
        server
    }

    pub fn unstarted(settings: &str) -> Self {
        static TEMPLATE: LazyLock<Server> =
            LazyLock::new(|| Server::initialised(find_programs(&[])));
        let server = Self::empty(TEMPLATE.bin.clone());
        server.as_owner(&format!("cp -a {}/data data", TEMPLATE.dir.display()));
        server.configure(settings);
        server
    }

    /// With a record that is older than any start delay.
    pub fn with_record() -> Self {
        let server = Self::start();
        server.ok("pglock --init");
        server.sql("UPDATE pglock.format_1 SET created = now() - interval '1 year'");
        server
    }

    /// One whose clock [`Self::set_clock`] can step.
    pub fn with_false_clock() -> Self {
        let server = Self::unstarted("");
        server.set_clock(0.0);
        server.as_owner(
            "LD_PRELOAD=$(faketime -f +0 printenv LD_PRELOAD) FAKETIME_TIMESTAMP_FILE=$PWD/clock \
             FAKETIME_NO_CACHE=1 FAKETIME_DONT_FAKE_MONOTONIC=1 pg_ctl start -w -D data -l server.log",
        );
        server
    }

    /// Seconds ahead of ours.
    pub fn set_clock(&self, offset: f64) {
        self.write("clock.new", &format!("{offset:+}\n"));
        std::fs::rename(self.dir.join("clock.new"), self.dir.join("clock")).unwrap();
    }

    /// On whichever installation has the extension.
    pub fn with_repack() -> Self {
        let server = Self::initialised(find_programs(&["--repack"]));
        server.configure("autovacuum = off");
        server.control("start");
        server
    }

    pub fn standby(&self) -> Self {
        let standby = Self::empty(self.bin.clone());
        let source = format!("-h 127.0.0.1 -p {} -U postgres", self.port);
        standby.as_owner(&format!(
            "pg_basebackup {source} -D data -R -c fast --no-sync"
        ));
        standby.configure("");
        standby.control("start");
        standby
    }

    fn empty(bin: PathBuf) -> Self {
        let shell = Shell::new();
        let port = shell.reserve_port();
        let shell = shell.with(
            "PATH",
            format!("{}:{}", bin.display(), shell.variable("PATH")),
        );
        let stop = format!(
            "{}/pg_ctl stop -m immediate -D {}/data",
            bin.display(),
            shell.dir.display()
        );
        Self {
            _stop: Cleanup::new(unprivileged("sh"), &stop),
            shell: shell.with("PGPORT", port).with("PGUSER", "postgres"),
            bin,
            port,
        }
    }

    fn initialised(bin: PathBuf) -> Self {
        let server = Self::empty(bin);
        server.as_owner(
            "initdb -D data -U postgres -A trust -E UTF8 --locale=C --no-sync --wal-segsize=1",
        );
        server
    }

    pub fn configure(&self, settings: &str) {
        let (dir, port) = (self.dir.display(), self.port);
        let ours = format!(
            "listen_addresses = '127.0.0.1'\nport = {port}\nunix_socket_directories = '{dir}'\n\
             fsync = off\nshared_buffers = 8MB\ndynamic_shared_memory_type = mmap\n{settings}\n"
        );
        self.write(
            "data/postgresql.conf",
            &(self.read("data/postgresql.conf") + &ours),
        );
    }

    #[track_caller]
    pub fn as_owner(&self, script: &str) {
        let script = format!(
            "PATH={}:$PATH; cd {}; {script}",
            self.bin.display(),
            self.dir.display()
        );
        let output = unprivileged("sh").args(["-ec", &script]).output().unwrap();
        assert!(output.status.success(), "{output:?}\n{}", self.log());
    }

    /// `start`, `stop`, `restart -m immediate`, `promote` and so on.
    #[track_caller]
    pub fn control(&self, action: &str) {
        self.as_owner(&format!("pg_ctl {action} -w -D data -l server.log"));
    }

    pub fn log(&self) -> String {
        self.read("server.log")
    }

    pub fn tcp(&self) -> Shell {
        self.over_tcp(self.port)
    }

    /// This server and then the other, as a list of hosts.
    pub fn host_list(&self, other: &Self) -> Shell {
        self.with("PGHOST", "127.0.0.1,127.0.0.1")
            .with("PGPORT", format!("{},{}", self.port, other.port))
    }

    pub fn client(&self) -> Client {
        let mut config = Client::configure();
        config
            .host_path(&self.dir)
            .port(self.port)
            .user("postgres")
            .application_name("bystander");
        config.connect(NoTls).unwrap()
    }

    /// A session that has run `sql` and stays open.
    pub fn session(&self, sql: &str) -> Client {
        let mut client = self.client();
        client.batch_execute(sql).unwrap();
        client
    }

    /// The rows, as `psql -At` would print them.
    #[track_caller]
    pub fn sql(&self, sql: &str) -> String {
        let messages = self.client().simple_query(sql).unwrap();
        let rows = messages.iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(
                (0..row.len())
                    .map(|index| row.get(index).unwrap_or(""))
                    .collect::<Vec<_>>()
                    .join("|"),
            ),
            _ => None,
        });
        rows.collect::<Vec<_>>().join("\n")
    }

    #[track_caller]
    pub fn await_sql(&self, sql: &str, expected: impl ToString) {
        until(&format!("{sql} = {}", expected.to_string()), || {
            self.sql(sql) == expected.to_string()
        });
    }

    /// Cancels the statements that a `SELECT count(*)` counts, and returns a row for each.
    #[track_caller]
    pub fn cancel(&self, count: &str) -> String {
        self.sql(&count.replace("count(*)", "pg_cancel_backend(pid)"))
    }

    pub fn version(&self) -> u32 {
        self.sql("SHOW server_version_num").parse::<u32>().unwrap() / 10_000
    }

    pub fn advisory_locks(&self) -> usize {
        self.sql("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'")
            .parse()
            .unwrap()
    }

    /// The backends that hold this small bigint key.
    pub fn holders(&self, key: u32) -> String {
        self.sql(&format!(
            "SELECT pid FROM pg_locks WHERE (locktype, classid, objid, granted) = ('advisory', 0, {key}, true)"
        ))
    }

    /// Terminates its one holder.
    pub fn revoke(&self, key: u32) {
        assert_eq!(
            self.sql(&format!(
                "SELECT pg_terminate_backend({})",
                self.holders(key)
            )),
            "t"
        );
    }

    /// Starts `line`, and returns once it has a place in some queue.
    #[track_caller]
    pub fn queue(&self, line: &str) -> Process {
        self.queue_from(self, line)
    }

    #[track_caller]
    pub fn queue_from(&self, shell: &Shell, line: &str) -> Process {
        let waiter = shell.start(line);
        let ticket = format!(
            "SELECT count(*) > 0 FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE locktype = 'advisory' \
             AND (classid <> 0 AND objsubid = 1 AND objid >= 65536 OR NOT granted) \
             AND application_name ~ ':{}( |$)'",
            waiter.pid()
        );
        self.await_sql(&ticket, "t");
        waiter
    }

    /// Waits until no pglock has a backend.
    #[track_caller]
    pub fn await_no_pglock(&self) {
        self.await_sql(
            "SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE 'pglock%'",
            0,
        );
    }
}

impl Deref for Server {
    type Target = Shell;

    fn deref(&self) -> &Shell {
        &self.shell
    }
}

//! The set-ups: a server for one case, the way to it, and a directory with the job's scripts.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use nix::sys::signal::kill;
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;

use super::wait_for;
use crate::support::*;

pub const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/combinations/scripts");
pub const JOB_ROLE: &str = "app";

/// Neither role is a superuser. `wait_for` is a statement that lasts until the test ends it. Clients
/// read `start` just before that, so a lock on it has them send that statement at the same moment.
const SCHEMA: &str = "
    CREATE ROLE app LOGIN REPLICATION;
    CREATE ROLE locker LOGIN;
    CREATE TABLE accounts (id int);
    ALTER TABLE accounts OWNER TO app;
    CREATE TABLE ended (name text);
    CREATE TABLE start ();
    GRANT SELECT ON ended, start TO PUBLIC;
    CREATE FUNCTION wait_for(wanted text) RETURNS text LANGUAGE plpgsql AS $$ BEGIN
        WHILE NOT EXISTS (SELECT FROM ended WHERE name = wanted) LOOP
            PERFORM pg_sleep(.05);
        END LOOP;
        RETURN 'done';
    END $$";

/// How the lock, the job and the other clients reach the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Socket,
    Tcp,
    Proxy,
    PgBouncer,
    /// These reach the server by its Unix socket, so pglock cannot see that link.
    RemoteProxy,
    RemotePgBouncer,
}

impl Route {
    pub fn is_pooled(self) -> bool {
        matches!(self, Self::PgBouncer | Self::RemotePgBouncer)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    WithRecord,
    NoRecord,
}

/// Whether pglock logs in as the job's role.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Roles {
    OneRole,
    TwoRoles,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Input {
    Terminal,
    NoTerminal,
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub route: Route,
    pub record: Record,
    pub roles: Roles,
    pub input: Input,
}

impl Setup {
    pub fn all() -> Vec<Self> {
        let mut all = Vec::new();
        for route in [
            Route::Socket,
            Route::Tcp,
            Route::Proxy,
            Route::PgBouncer,
            Route::RemoteProxy,
            Route::RemotePgBouncer,
        ] {
            for record in [Record::WithRecord, Record::NoRecord] {
                for roles in [Roles::OneRole, Roles::TwoRoles] {
                    for input in [Input::Terminal, Input::NoTerminal] {
                        all.push(Self {
                            route,
                            record,
                            roles,
                            input,
                        });
                    }
                }
            }
        }
        all
    }
}

/// A set-up that is running.
pub struct Site {
    /// Its PG* variables lead along the route, as the job's role.
    pub shell: Shell,
    _proxy: Option<Relay>,
    _pooler: Option<Pooler>,
    pub server: Server,
}

impl Site {
    /// `binary` is what the shell runs for `pglock`.
    pub fn start(setup: Setup, binary: &Path) -> Self {
        let server = match setup.record {
            Record::WithRecord => Server::with_record(),
            Record::NoRecord => Server::start(),
        };
        server.sql(SCHEMA);
        install(&server, binary);

        let (mut proxy, mut pooler) = (None, None);
        let shell = match setup.route {
            Route::Socket => Shell::clone(&server),
            Route::Tcp => server.tcp(),
            Route::Proxy => server.over_tcp(proxy.insert(Relay::to(server.port)).port),
            Route::PgBouncer | Route::RemotePgBouncer => {
                server.over_tcp(pooler.insert(start_pooler(&server, setup.route)).port)
            }
            Route::RemoteProxy => {
                server.over_tcp(pooler.insert(Pooler::remote_haproxy(&server)).port)
            }
        };
        // Before 1.23, PgBouncer refuses replication clients, so they go around it.
        let replication_port = match setup.route {
            route if route.is_pooled() => server.port.to_string(),
            _ => shell.variable("PGPORT").to_owned(),
        };
        let lock_role = match setup.roles {
            Roles::OneRole => JOB_ROLE,
            Roles::TwoRoles => "locker",
        };
        let path = format!("{}/bin:{}", server.dir.display(), server.variable("PATH"));
        Self {
            shell: shell
                .with("PATH", path)
                .with("PGDATABASE", "postgres")
                .with("PGUSER", JOB_ROLE)
                .with("LOCK_ROLE", lock_role)
                .with("REPLICATION_PORT", replication_port),
            _proxy: proxy,
            _pooler: pooler,
            server,
        }
    }

    /// Ends the statements that wait for this name.
    pub fn end_statements(&self, name: &str) {
        self.server
            .sql(&format!("INSERT INTO ended VALUES ('{name}')"));
    }

    /// Waits until `query` is true, or until `is_moot`.
    pub fn await_true(&self, query: &str, mut is_moot: impl FnMut() -> bool) -> Result<(), String> {
        let mut client = self.server.client();
        wait_for(query, || {
            client.query_one(query, &[]).unwrap().get(0) || is_moot()
        })
    }
}

impl Drop for Site {
    /// A case that failed can leave stopped processes. Only ours work in this directory.
    fn drop(&mut self) {
        until("the end of the case's processes", || {
            let left = self.shell.pids();
            for &pid in &left {
                let _ = kill(pid, SIGKILL);
            }
            left.is_empty()
        });
    }
}

/// The scripts are copied, since runuser's user may not be able to read the source tree.
fn install(shell: &Shell, binary: &Path) {
    for script in fs::read_dir(SCRIPTS).unwrap() {
        let script = script.unwrap();
        fs::copy(script.path(), shell.dir.join(script.file_name())).unwrap();
    }
    fs::create_dir(shell.dir.join("bin")).unwrap();
    for name in ["bin/pglock", "bin/renamed"] {
        symlink(binary, shell.dir.join(name)).unwrap();
    }
    shell.write("log", "");
    mkfifo(&shell.dir.join("pipe"), Mode::empty()).unwrap();
    for name in ["log", "pipe"] {
        fs::set_permissions(shell.dir.join(name), Permissions::from_mode(0o666)).unwrap();
    }
}

fn start_pooler(server: &Server, route: Route) -> Pooler {
    server.write("roles.txt", "\"app\" \"\"\n\"locker\" \"\"\n");
    let (dir, port) = (server.dir.display(), server.port);
    let mut settings = format!("auth_file = {dir}/roles.txt");
    if route == Route::RemotePgBouncer {
        settings += &format!("\n[databases]\npostgres = host={dir} port={port}");
    }
    Pooler::with_settings(server, &settings)
}

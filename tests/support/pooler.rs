//! A pooler in front of a test's server. It is also the shell whose PG* variables point at it.

use std::ops::Deref;

use super::server::unprivileged;
use super::shell::Cleanup;
use super::{Server, Shell, until};

pub struct Pooler {
    process: Option<Cleanup>,
    shell: Shell,
    pub port: u16,
}

impl Pooler {
    pub fn start(server: &Server, mode: &str, size: u32) -> Self {
        Self::with_settings(
            server,
            &format!("pool_mode = {mode}\ndefault_pool_size = {size}"),
        )
    }

    /// It reaches the server by the Unix socket, so the server shows no client address.
    pub fn over_socket(server: &Server, size: u32) -> Self {
        let database = format!(
            "postgres = host={} port={}",
            server.dir.display(),
            server.port
        );
        Self::with_settings(
            server,
            &format!("default_pool_size = {size}\n[databases]\n{database}"),
        )
    }

    /// Later settings override earlier ones.
    pub fn with_settings(server: &Server, settings: &str) -> Self {
        let (port, dir) = (server.reserve_port(), server.dir.display());
        server.write("users.txt", "\"postgres\" \"sesame\"\n\"odd\" \"\"\n");
        let settings = format!(
            "[databases]\n* = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {port}\nunix_socket_dir =\nauth_type = trust\nauth_file = {dir}/users.txt\n\
             admin_users = postgres\npool_mode = transaction\nserver_login_retry = 0.1\n\
             logfile = {dir}/{port}.log\n{settings}\n",
            server.port
        );
        server.write(&format!("{port}.ini"), &settings);
        let mut pooler = Self {
            process: None,
            shell: server.over_tcp(port),
            port,
        };
        pooler.restart();
        pooler
    }

    /// Kills it, if it runs, and starts it.
    pub fn restart(&mut self) {
        let (log, dir, port) = (
            format!("{}.log", self.port),
            self.dir.display().to_string(),
            self.port,
        );
        let starts = self.read(&log).matches("process up").count();
        self.process = None;
        let start = format!("pgbouncer {dir}/{port}.ini &");
        self.process = Some(Cleanup::around(
            unprivileged("sh"),
            &start,
            "kill -9 $!; wait",
        ));
        until("PgBouncer, which scripts/test installs", || {
            self.read(&log).matches("process up").count() > starts
        });
    }

    /// Pgpool-II, which sends every query that it may to the standby.
    pub fn pgpool(primary: &Server, standby: &Server, settings: &str) -> Self {
        let (port, dir) = (primary.reserve_port(), primary.dir.display());
        let backends = [primary, standby].into_iter().zip(0..).map(|(server, n)| {
            format!("backend_hostname{n} = '127.0.0.1'\nbackend_port{n} = {}\nbackend_weight{n} = {n}\n", server.port)
        });
        let settings = format!(
            "backend_clustering_mode = 'streaming_replication'\nlisten_addresses = '127.0.0.1'\nport = {port}\n\
             pcp_listen_addresses = ''\npcp_port = {port}\nsocket_dir = '{dir}'\npcp_socket_dir = '{dir}'\n\
             unix_socket_directories = '{dir}'\npid_file_name = '{dir}/{port}.pid'\nlogdir = '{dir}'\n\
             pool_passwd = ''\nsr_check_user = 'postgres'\nnum_init_children = 16\nmax_pool = 2\n\
             enable_shared_relcache = off\n{}{settings}\n",
            backends.collect::<String>()
        );
        primary.write(&format!("{port}.conf"), &settings);
        let start =
            format!("pgpool -n -D -f {dir}/{port}.conf -F /dev/null >{dir}/{port}.log 2>&1 &");
        // It can hang as it shuts down. The shell has a process group of its own.
        let stop = "pid=$!; kill -QUIT $pid; (sleep 5; kill -9 0) & wait $pid; kill -9 0";
        let process = Some(Cleanup::around(unprivileged("sh"), &start, stop));
        let pooler = Self {
            process,
            shell: primary.over_tcp(port),
            port,
        };
        until("Pgpool-II, which scripts/test installs", || {
            pooler
                .run("psql -Atc 'SELECT inet_server_port()'")
                .stdout
                .trim()
                == standby.port.to_string()
        });
        pooler
    }

    /// HAProxy, which gives each client a backend of its own.
    pub fn haproxy(server: &Server) -> Self {
        Self::haproxy_to(server, &format!("127.0.0.1:{}", server.port))
    }

    /// It reaches the server by the Unix socket, so pglock cannot see that link, as on another host.
    pub fn remote_haproxy(server: &Server) -> Self {
        Self::haproxy_to(
            server,
            &format!("{}/.s.PGSQL.{}", server.dir.display(), server.port),
        )
    }

    fn haproxy_to(server: &Server, address: &str) -> Self {
        let (port, dir) = (server.reserve_port(), server.dir.display());
        let settings = format!(
            "global\nmaxconn 200\nlisten postgres\nbind 127.0.0.1:{port}\nserver one {address}\n"
        );
        server.write(&format!("{port}.cfg"), &settings);
        let start = format!("haproxy -f {dir}/{port}.cfg &");
        let proxy = Self {
            process: Some(Cleanup::around(
                unprivileged("sh"),
                &start,
                "kill -9 $!; wait",
            )),
            shell: server.over_tcp(port),
            port,
        };
        until("HAProxy, which scripts/test installs", || {
            proxy.run("psql -c ''").status == 0
        });
        proxy
    }

    /// Returns once a client is waiting for a backend.
    pub fn await_queued_client(&self) {
        until("the queue", || {
            self.ok("psql -d pgbouncer -Atc 'SHOW clients'")
                .contains("|waiting|")
        });
    }

    pub fn logins(&self) -> usize {
        self.read(&format!("{}.log", self.port))
            .matches("login attempt")
            .count()
    }
}

impl Deref for Pooler {
    type Target = Shell;

    fn deref(&self) -> &Shell {
        &self.shell
    }
}

//! PgBouncer in parent of a test's server. It is also the shell whose PG* variables point at it.

use std::ops::Deref;

use super::server::unprivileged;
use super::shell::Cleanup;
use super::{Server, Shell, free_port, until};

pub struct Pooler {
    _process: Cleanup,
    shell: Shell,
    pub port: u16,
    log: String,
}

impl Pooler {
    pub fn start(server: &Server, mode: &str, size: u32) -> Self {
        let (port, dir) = (free_port(), server.dir.display());
        server.write("users.txt", "\"postgres\" \"\"\n\"odd\" \"\"\n");
        let settings = format!(
            "[databases]\n* = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {port}\nunix_socket_dir =\nauth_type = trust\nauth_file = {dir}/users.txt\n\
             pool_mode = {mode}\ndefault_pool_size = {size}\nserver_login_retry = 0.1\n\
             logfile = {dir}/{port}.log\n",
            server.port
        );
        server.write(&format!("{port}.ini"), &settings);
        let process = Cleanup::around(
            unprivileged("sh"),
            &format!("pgbouncer {dir}/{port}.ini &"),
            "kill -9 $!; wait",
        );
        let log = format!("{port}.log");
        until("PgBouncer, which scripts/test installs", || {
            server.read(&log).contains("process up")
        });
        Self { _process: process, shell: server.over_tcp(port), port, log }
    }

    pub fn logins(&self) -> usize {
        self.read(&self.log).matches("login attempt").count()
    }
}

impl Deref for Pooler {
    type Target = Shell;

    fn deref(&self) -> &Shell {
        &self.shell
    }
}

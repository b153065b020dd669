//! How long after an ordinary job pglock exits, beside 60 busy clients on the job's route.

use std::env;
use std::fs;
use std::process::{Command, Stdio};
use std::time::{SystemTime, UNIX_EPOCH};

use super::{PGLOCK, Transport, command, median, stamp, with_other};

/// scripts/bench starts these. The remote ones reach the server by its Unix socket.
const ROUTES: [(&str, Option<u16>); 6] = [
    ("Unix socket", None),
    ("TCP", Some(0)),
    ("local PgBouncer", Some(3)),
    ("remote PgBouncer", Some(4)),
    ("local HAProxy", Some(5)),
    ("remote HAProxy", Some(6)),
];

/// The route's port is `offset` above the server's.
fn on_route(offset: Option<u16>, wrapper: &str, job: &str) -> Command {
    let Some(offset) = offset else {
        return command(Transport::Socket, wrapper, job);
    };
    let port: u16 = env::var("PGPORT").unwrap().parse().unwrap();
    let mut command = command(Transport::Prefer, wrapper, job);
    command.env("PGPORT", (port + offset).to_string());
    command
}

fn delay(offset: Option<u16>, wrapper: &str, status: i32) -> f64 {
    let job = format!("sh ordinary {status}");
    let mut holder = on_route(offset, wrapper, &job).spawn().unwrap();
    assert_eq!(holder.wait().unwrap().code(), Some(status));
    let exited = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    exited.as_secs_f64() * 1000.0 - stamp(&mut holder)
}

pub fn measure() {
    fs::write(
        "ordinary",
        "psql -qo /dev/null -c 'SELECT pg_sleep(.3)'; stamp; exit $1",
    )
    .unwrap();
    fs::write("busy.sql", "SELECT pg_sleep(random() * 3)").unwrap();
    println!(
        "\nFrom a job's end to pglock's beside 60 busy clients, after a success and a failure, median of 11"
    );
    for (route, offset) in ROUTES {
        let mut pgbench = on_route(offset, "pgbench -n -c 60 -T 3600 -f busy.sql", "");
        let mut crowd = pgbench.stdout(Stdio::null()).spawn().unwrap();
        for (name, wrapper) in with_other(&[("pglock", PGLOCK)]) {
            let [success, failure] = [0, 3]
                .map(|status| median((0..11).map(|_| delay(offset, wrapper, status)).collect()));
            println!("  {route:<18}{name:<16}{success:9.1} ms {failure:9.1} ms");
        }
        crowd.kill().unwrap();
        crowd.wait().unwrap();
    }
}

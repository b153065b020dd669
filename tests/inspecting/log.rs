//! `--log` and `--check`.

use serde_json::Value;

use crate::support::*;

fn lines(server: &Server) -> Vec<Value> {
    server
        .read("runs")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn each_run_is_one_line_with_its_outcome() {
    let server = Server::start();
    let _holder = server.hold("2", "other");
    let shell = server.with("PGLOCK_OPTIONS", "--log runs");
    shell
        .run("pglock nightly sh -c 'sleep .2; exit 3' secret")
        .exits(3);
    shell.run("pglock -w 1 -E0 2 true").exits(0);
    shell.run("pglock --max-runtime .1 1 gate slow").exits(124);
    shell.run("pglock -p 1 1 true").exits(69);
    shell.run("pglock -p 0 1 true").exits(64);
    shell.run("pglock @rails missing").exits(127);
    for (name, strike) in [("a", 0), ("b", 1), ("c", 2)] {
        let holder = shell.hold("1", name);
        match strike {
            0 => holder.signal(SIGTERM),
            1 => server.revoke(1),
            _ => holder.signal_monitor(SIGKILL),
        }
        holder.finish();
    }
    shell.ok("pglock --hold 1; pglock -u 1");

    let lines = lines(&server);
    let outcomes: Vec<String> = lines
        .iter()
        .map(|it| format!("{} {}", it["outcome"].as_str().unwrap(), it["status"]))
        .collect();
    assert_eq!(
        outcomes.join(", "),
        "ran 3, busy 0, stopped 124, error 69, error 64, error 127, stopped 143, lost 75, error 70, ran 0"
    );
    let (ran, busy) = (&lines[0], &lines[1]);
    assert_eq!(
        [&ran["key"], &ran["name"], &ran["database"]],
        [
            &server.ok("pglock --print-key nightly"),
            "nightly",
            "postgres"
        ]
    );
    assert_eq!(ran["host"], server.ok("uname -n"));
    assert!(humantime::parse_rfc3339(ran["time"].as_str().unwrap()).is_ok());
    assert!(ran["ran_seconds"].as_f64() >= Some(0.2) && ran.as_object().unwrap().len() == 9);
    assert!(busy["waited_seconds"].as_f64() >= Some(0.5) && busy["ran_seconds"].is_null());
    assert_eq!(lines[5]["key"], server.ok("pglock --print-key @rails"));
    assert!(!server.read("runs").contains("secret"));
}

#[test]
fn writers_side_by_side_never_mix_their_lines() {
    let server = Server::start();
    let writers: Vec<_> = (0..6)
        .map(|_| server.start("for i in {1..5}; do pglock --log runs -s 1 true; done"))
        .collect();
    for writer in writers {
        writer.finish().exits(0).is_silent();
    }
    assert_eq!(lines(&server).len(), 30);
}

#[test]
fn a_log_that_cannot_be_written_is_a_warning() {
    let server = Server::start();
    server.ok("mkfifo unread");
    for file in ["/dev/full", "missing/runs", "unread"] {
        server
            .run(&format!("pglock --log {file} 1 -c 'exit 3'"))
            .exits(3)
            .says("cannot write to the log");
    }
    let said = server
        .run("pglock -q --log - postgres://u:sesame@h/d true")
        .exits(0)
        .stderr;
    assert!(serde_json::from_str::<Value>(&said).is_ok() && !said.contains("sesame"));
    server
        .run("pglock -v 1 -c 'exit 3'")
        .says("ended with status 3");
    server
        .run("pglock -v 1 -c 'kill $$'")
        .says("ended by SIGTERM");
}

#[test]
#[ignore = "needs PgBouncer"]
fn check_agrees_with_a_try_and_takes_no_lock() {
    let server = Server::with_settings("log_statement = all\nlog_line_prefix = '%a '");
    let pooler = Pooler::start(&server, "transaction", 3);
    let holds = ["1", "-s 2", "--slots 1 3", "-s 4"]
        .into_iter()
        .zip(["a", "b", "c", "d"]);
    let _holders: Vec<_> = holds.map(|(lock, name)| server.hold(lock, name)).collect();
    let _writer = server.queue("pglock 4 true");
    for shell in [&*server, &*pooler] {
        for key in 1..=5 {
            for mode in ["", "-s", "--slots 1", "--slots 2", "-s --also 1"] {
                let status = shell.run(&format!("pglock --check {mode} {key}")).status;
                assert_eq!(
                    status,
                    i32::from(shell.is_busy(&format!("{mode} {key}"))),
                    "{mode} {key}"
                );
            }
        }
    }
    server
        .run("pglock --check -E 7 1")
        .exits(7)
        .says("held by pglock gate@");
    server.run("pglock 6 pglock --check 6").exits(0).is_silent();
    server.run("pglock --check -p 1 1").exits(69);
    let log = server.log().len();
    server.ok("pglock --check 5");
    let statements = &server.log()[log..];
    let is_check = |line: &&str| line.starts_with("pglock pglock@");
    assert!(statements.lines().any(|line| is_check(&line)));
    assert!(
        statements
            .lines()
            .filter(is_check)
            .all(|line| !line.contains("_advisory_"))
    );
}

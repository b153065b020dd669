//! The same flags give flock(1) and pglock the same statuses.

use crate::support::*;

#[test]
fn statuses_match_whoever_holds_the_lock() {
    let server = Server::start();
    let _holders = [
        server.hold("exclusive", "a"),
        server.hold("-s shared", "b"),
        server.start("flock exclusive gate c"),
        server.start("flock -s shared gate d"),
    ];
    server.await_file("c.in");
    server.await_file("d.in");
    for key in ["free", "exclusive", "shared"] {
        for flags in [
            "-n",
            "--nb -s",
            "--nonblock --shared",
            "--nonblocking --exclusive",
            "-n -s -x",
            "-n -e -s",
            "-sn",
            "--nonbl --s",
            "--time .1 --conflict=5 --ex",
            "-w 0",
            "-w .1 -s",
            "--wait 0.1",
            "--timeout=.1 -E 9",
            "-w 1000 -n",
            "-nE0",
            "-n --conflict-exit-code 255",
            "-n -o --close",
        ] {
            let status = |tool| {
                server
                    .run(&format!("{tool} {flags} {key} -c 'exit 7'"))
                    .status
            };
            assert_eq!(status("pglock"), status("flock"), "{flags} {key}");
        }
    }
}

#[test]
fn mistakes_match_apart_from_the_named_differences() {
    let server = Server::start();
    for (arguments, of_flock, of_pglock) in [
        ("", 64, 64),
        ("-w x k true", 64, 64),
        ("-E 300 k true", 64, 64),
        ("--nonsense k true", 64, 64),
        ("k -c", 64, 64),
        ("k -c true more", 64, 64),
        ("k --command 'exit 3'", 3, 3),
        ("-V", 0, 0),
        ("-h", 0, 0),
        ("k no-such-program", 69, 127),
        ("k ./alive", 69, 126),
        ("-F k true", 0, 64),
        ("k -c 'kill $$'", 143, -15),
    ] {
        let status = |tool| server.run(&format!("{tool} {arguments}")).status;
        assert_eq!(
            (status("flock"), status("pglock")),
            (of_flock, of_pglock),
            "{arguments}"
        );
    }
}

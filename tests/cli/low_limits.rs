//! Low limits give a message, never a panic, and leave no lock.

use crate::support::process::Output;
use crate::support::*;

/// Returns whether it succeeded.
#[track_caller]
fn assert_orderly(server: &Server, output: Output) -> bool {
    assert!(
        [0, 1, 69, 70, 126].contains(&output.status) && !output.stderr.contains("panic"),
        "{output:?}"
    );
    assert!(
        output.status == 0 || output.stderr.starts_with("pglock: "),
        "{output:?}"
    );
    until("only the bystander's lock", || server.advisory_locks() == 1);
    output.status == 0
}

#[test]
fn few_descriptors() {
    let server = Server::start();
    let _other = server.session("SELECT pg_advisory_lock(2)");
    for arguments in ["1 true", "--list"] {
        let limits = (5..20).chain(40..48);
        let run = |limit| {
            assert_orderly(
                &server,
                server.run(&format!("ulimit -n {limit}; pglock {arguments}")),
            )
        };
        let results: Vec<bool> = limits.map(run).collect();
        assert!(
            !results[0] && results.is_sorted() && results.contains(&true),
            "{results:?}"
        );
    }
}

#[test]
#[ignore = "needs namespaces"]
fn few_processes() {
    let server = Server::start();
    let _other = server.session("SELECT pg_advisory_lock(2)");
    server.ok("cp \"$(command -v pglock)\" copy");
    // The limit does not bind root, and in a user namespace only our own processes count.
    let as_user = if nix::unistd::Uid::effective().is_root() {
        "setpriv --reuid nobody unshare --user --map-current-user"
    } else {
        "unshare --user --map-current-user"
    };
    for arguments in [
        "1 /bin/true",
        "-v 1 /bin/true",
        "--server-queue -w .2 2 /bin/true",
    ] {
        let run = |limit| {
            let output = server.run(&format!(
                "{as_user} prlimit --nproc={limit} ./copy {arguments}"
            ));
            let status = output.status;
            assert_orderly(&server, output);
            status
        };
        let statuses: Vec<i32> = (1..8).map(run).collect();
        assert!(statuses[0] == 70 && statuses[6] <= 1, "{statuses:?}");
    }
    for limit in 2..8 {
        server.ok("rm -f status script.*");
        let script =
            format!("prlimit --nproc={limit} ./copy --hold 1; echo $? >status; exec sleep 60");
        let script = server.start(&format!("{as_user} sh -c '{script}'"));
        match server.await_file("status").as_str() {
            "0" => assert!(server.is_busy("1")),
            _ => assert!(
                !server.is_busy("1") && script.stderr().starts_with("pglock: "),
                "{}",
                script.stderr()
            ),
        }
        drop(script);
        until("only the bystander's lock", || server.advisory_locks() == 1);
    }
}

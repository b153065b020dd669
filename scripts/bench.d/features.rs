//! Each feature through the binary, at a usual size and at ten times that.

use std::process::{Child, Command, Stdio};

use super::{Transport, binaries, command, compare, milliseconds, output, read_line};

/// Shell lines, in which `$P` is the binary and `$N` the size. `$ALSO` has that many keys, and
/// `$NESTED` that many pglocks.
const FEATURES: [(&str, &str); 24] = [
    ("a plain run", "$P job true"),
    ("--no-record", "$P --no-record job true"),
    ("a busy key, -n", "$P -nE0 held1 true"),
    ("--shared", "$P -s job true"),
    ("--also", "$P $ALSO job true"),
    ("--slots", "$P --slots $N job true"),
    ("nested, each with its key", "$NESTED true"),
    ("nested, on one key", "$P job $P job true"),
    ("--hold and -u", "$P --hold job && $P -u job"),
    ("--once", "$P --once run$$ job true"),
    ("--once-per, skipping", "$P --once-per 1month periodic true"),
    ("--xact", "$P --xact job true"),
    ("--fence", "$P --fence job true"),
    ("--tag-sessions", "$P --tag-sessions job psql -Atc ''"),
    ("--log", "$P --log features.log job true"),
    (
        "--password-command",
        "$P --password-command 'echo x' job true",
    ),
    (
        "a stop",
        "$P job -c 'for n in $(seq $N); do sleep 60 & done; kill -TERM $$' || true",
    ),
    (
        "--evict",
        "$P job -c 'echo; exec sleep 60' | { read -r _; $P --evict job; }",
    ),
    ("--list", "$P --list"),
    ("--check", "$P --check job"),
    ("--status", "$P --status"),
    ("--history KEY --json", "$P --history 1 --json"),
    ("--init, again", "$P --init"),
    ("--print-key", "$P --print-key job"),
];

fn shell(line: &str, binary: &str, size: usize) -> Command {
    let words = |word: &dyn Fn(usize) -> String| (1..=size).map(word).collect::<String>();
    let mut shell = command(Transport::Socket, "sh -c", "");
    shell
        .arg(line)
        .env("PGDATABASE", format!("size_{size}"))
        .env("P", format!("{binary} -q"))
        .env("N", size.to_string())
        .env("ALSO", words(&|n| format!("--also also{n} ")))
        .env("NESTED", words(&|n| format!("{binary} -q nested{n} ")));
    shell
}

/// Other jobs, which end when their input does.
fn holders(size: usize) -> Vec<Child> {
    let start = |number| {
        let line = format!("exec $P held{number} -c 'echo ready; cat'");
        let mut holder = shell(&line, "pglock", size);
        let mut holder = holder.stdin(Stdio::piped()).spawn().unwrap();
        assert_eq!(read_line(&mut holder), "ready");
        holder
    };
    (1..=size).map(start).collect()
}

pub fn measure() {
    let binaries = binaries();
    for size in [3, 30] {
        let holders = holders(size);
        output(shell("$P --once-per 1month periodic true", "pglock", size));
        for (name, line) in FEATURES {
            compare(&format!("{name}, size {size}"), &binaries, 21, |binary| {
                milliseconds(shell(line, binary, size))
            });
        }
        for mut holder in holders {
            assert!(holder.wait().unwrap().success());
        }
    }
}

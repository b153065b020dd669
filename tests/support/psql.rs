//! Comparing where pglock and psql land.

use super::{Server, process};

/// Who is connected, to what, by which transport, and whether with TLS.
const LANDING: &str = "SELECT usename, datname, client_addr IS NULL, ssl FROM pg_stat_activity JOIN pg_stat_ssl USING (pid) WHERE pid =";

/// Each case is variables, flags, and where it lands: `user|database|by socket|with TLS`, or `-`.
/// `$DIR` and `$PORT` are the server's.
#[track_caller]
pub fn compare_with_psql(server: &Server, cases: &[(&str, &str, &str)]) {
    let (dir, port) = (server.dir.display(), server.port);
    let shell = server.with("DIR", &dir).with("PORT", port);
    let observer = format!("env -i PATH=\"$PATH\" psql -h {dir} -p {port} -U postgres");
    server.write(
        "observe",
        &format!("{observer} -Atc \"{LANDING} $PGLOCK_BACKEND_PID\""),
    );
    // Before 15, libpq looks for these in the account's home, whatever $HOME says.
    let for_psql = match server.version() {
        ..15 => shell
            .with("PGPASSFILE", ".pgpass")
            .with("PGSERVICEFILE", ".pg_service.conf"),
        _ => shell.clone(),
    };
    for (variables, flags, expected) in cases {
        let psql = for_psql.run(&format!(
            "{variables} psql -w {flags} -Atc \"{LANDING} pg_backend_pid()\""
        ));
        let pglock = shell.run(&format!("{variables} pglock {flags} 1 sh observe"));
        let landing = |output: &process::Output| match output.status {
            0 => output.stdout.trim_end().to_owned(),
            _ => "-".to_owned(),
        };
        assert_eq!(
            [landing(&psql), landing(&pglock)],
            [*expected; 2],
            "\n{psql:?}\n{pglock:?}"
        );
        assert!(
            [0, 64, 69].contains(&pglock.status) && !pglock.stderr.contains("sesame"),
            "{pglock:?}"
        );
    }
}

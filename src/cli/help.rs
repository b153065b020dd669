//! The short help and the manual page. The long help comes from the options' definitions.

pub const SHORT: &str = "\
flock(1) for PostgreSQL: run a command under an advisory lock

Usage: pglock [OPTIONS] KEY [--] COMMAND [ARG]...

  pglock 12345 -- ./repack.sh                wait for the lock, then run
  pglock --wait 5m migrate -- ./migrate.sh   give up after five minutes
  pglock --once-per 1d report -- ./report    once a day, on one of many hosts

KEY is a number, a pair (100,42) or a name. DUR is such as 30s, 5m or 2h.

  -n, --nonblock         Do not wait if the key is busy
  -w, --wait DUR         Stop waiting after DUR
  -s, --shared           Share the key with other -s holders
  -c, --command TEXT     Run TEXT with $SHELL -c
      --max-runtime DUR  Stop the job after DUR and exit 124
      --leader           Keep one copy running; rerun after a lost lock
      --list             Show who holds and who waits
      --evict KEY        Have the pglocks that hold KEY stop and let go
      --init             Create a table of runs, which the next three need
      --once-per DUR     Run once in each DUR for this KEY; one job to a key
      --status [KEY]     Show which jobs have failed or are overdue
      --history [KEY]    Show past runs
  -d, --dbname DB        Name, URI or keywords, as for psql; -h, -p and -U,
                         PG* variables and DATABASE_URL work too
  -v, -q                 Tell each step; print only errors
      --help             Show every option

The exit status is the command's, or else: 1 busy, 64 bad arguments,
69 no usable server, 75 the lock was lost and the job stopped.
";

/// The page is this text, with the reference's options where it says so.
const MANUAL: &str = include_str!("manual.roff");
const REFERENCE: &str = include_str!("../../docs/reference.md");

pub fn manual() -> String {
    let section = REFERENCE
        .lines()
        .skip_while(|line| *line != "## Options")
        .skip(1);
    let mut options = String::new();
    for line in section.take_while(|line| !line.starts_with("## ")) {
        if let Some(heading) = line.strip_prefix("### ") {
            options += &format!(".SS {heading}\n");
        } else if let ["", names, meaning, ""] = line.split('|').collect::<Vec<_>>()[..]
            && names.starts_with(" `")
        {
            options += &format!(".TP\n{}\n\\&{}.\n", to_roff(names), to_roff(meaning));
        }
    }
    MANUAL
        .replace("@VERSION@", env!("CARGO_PKG_VERSION"))
        .replace("@OPTIONS@\n", &options)
}

/// A table's cell. Code becomes bold, and a link becomes its text.
fn to_roff(markdown: &str) -> String {
    let mut pieces = markdown.trim().split("](");
    let first = pieces.next().unwrap_or_default();
    let after_links = pieces.filter_map(|piece| Some(piece.split_once(')')?.1));
    let text: String = [first].into_iter().chain(after_links).collect();
    let text = text
        .replace('[', "")
        .replace('\\', "\\e")
        .replace('-', "\\-")
        .replace('\'', "\\(aq");
    let fonts = ["\\fR", "\\fB"].into_iter().cycle();
    text.split('`')
        .zip(fonts)
        .map(|(part, font)| format!("{font}{part}"))
        .collect()
}

//! A scratch directory, and command lines run in it with a clean environment and no terminal.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use nix::unistd::Pid;

use super::port::Port;
use super::process::{Output, Process};
use super::until;

fn unique() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Runs a script when dropped, and also when the test program dies without dropping it.
pub struct Cleanup(Child);

impl Cleanup {
    pub fn new(shell: Command, script: &str) -> Self {
        Self::around(shell, "", script)
    }

    /// `first` runs at once, in the same shell.
    pub fn around(mut shell: Command, first: &str, script: &str) -> Self {
        shell
            .arg("-c")
            .arg(format!("{first}\nread -r _; {script}"))
            .process_group(0);
        Self(
            shell
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        )
    }
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}

#[derive(Clone)]
pub struct Shell {
    pub dir: PathBuf,
    variables: Vec<(String, String)>,
    _removal: Arc<Cleanup>,
    ports: Arc<Mutex<Vec<Port>>>,
}

impl Shell {
    /// Until it is pointed at a server, its PGHOST is a directory with no socket in it.
    pub fn new() -> Self {
        let dir = PathBuf::from(format!(
            "/tmp/pglock-test.{}.{}",
            std::process::id(),
            unique()
        ));
        fs::create_dir(&dir).unwrap();
        fs::set_permissions(&dir, Permissions::from_mode(0o777)).unwrap();
        let name = dir.to_str().unwrap().to_owned();
        let binaries = Path::new(env!("CARGO_BIN_EXE_pglock"))
            .parent()
            .unwrap()
            .display();
        let jobs = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/jobs");
        let path = format!(
            "{binaries}:{jobs}:{}:/usr/sbin",
            std::env::var("PATH").unwrap()
        );
        // A pglock whose server has gone would go on reconnecting. Only a process that this shell
        // has started has its TEST_DIRECTORY.
        let removal = format!(
            "grep -lzFx TEST_DIRECTORY={name} /proc/[0-9]*/environ | cut -d/ -f3 | xargs -r sh -c 'kill -9 \"$@\"' sh
             rm -rf {name} || {{ sleep 1; rm -rf {name}; }}"
        );
        let shell = Self {
            dir,
            variables: vec![],
            _removal: Arc::new(Cleanup::new(Command::new("sh"), &removal)),
            ports: Arc::default(),
        };
        shell.write("alive", "");
        shell
            .with("PATH", path)
            .with("HOME", &name)
            .with("TEST_DIRECTORY", &name)
            .with("PGSYSCONFDIR", &name)
            .with("PGHOST", &name)
    }

    /// It stays reserved for as long as the directory lasts.
    pub fn reserve_port(&self) -> u16 {
        let port = Port::reserve();
        let number = port.number;
        self.ports.lock().unwrap().push(port);
        number
    }

    /// The same directory, with one more variable.
    pub fn with(&self, name: &str, value: impl ToString) -> Self {
        let mut shell = self.without(name);
        shell.variables.push((name.into(), value.to_string()));
        shell
    }

    /// The same variables in a new directory, for a second terminal.
    pub fn in_subdirectory(&self) -> Self {
        let shell = Self {
            dir: self.dir.join(unique().to_string()),
            ..self.clone()
        };
        shell.write("alive", "");
        shell
    }

    pub fn without(&self, name: &str) -> Self {
        let mut shell = self.clone();
        shell.variables.retain(|(other, _)| other != name);
        shell
    }

    pub fn variable(&self, name: &str) -> &str {
        &self
            .variables
            .iter()
            .find(|(other, _)| other == name)
            .unwrap()
            .1
    }

    pub fn over_tcp(&self, port: u16) -> Self {
        self.with("PGHOST", "127.0.0.1").with("PGPORT", port)
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .env_clear()
            .envs(self.variables.iter().cloned())
            .current_dir(&self.dir);
        command.stdin(Stdio::null());
        command
    }

    /// Starts a line of bash in a session of its own. A lone command keeps bash's pid.
    pub fn start(&self, line: &str) -> Process {
        let [stdout, stderr] =
            ["out", "err"].map(|kind| self.dir.join(format!(".{}.{kind}", unique())));
        let mut command = self.command("setsid");
        // A test program started in the background has INT and QUIT ignored.
        command.args(["env", "--default-signal", "bash", "--norc", "-c", line]);
        command
            .stdout(File::create(&stdout).unwrap())
            .stderr(File::create(&stderr).unwrap());
        Process::new(line, command.spawn().unwrap(), stdout, stderr)
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> Output {
        self.start(line).finish()
    }

    /// Runs a line that must succeed, and returns what it printed.
    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        self.run(line).exits(0).stdout.trim_end().to_owned()
    }

    /// Starts `pglock OPTIONS -- gate NAME`, and returns once it is inside the lock.
    #[track_caller]
    pub fn hold(&self, options: &str, name: &str) -> Process {
        let holder = self.start(&format!("pglock {options} -- gate {name}"));
        self.await_file(&format!("{name}.in"));
        holder
    }

    /// Lets the job of this name end.
    pub fn open(&self, name: &str) {
        self.write(&format!("{name}.go"), "");
    }

    /// Whether `pglock -n OPTIONS` is refused as busy.
    #[track_caller]
    pub fn is_busy(&self, options: &str) -> bool {
        let output = self.run(&format!("pglock -n {options} -- true"));
        assert!([0, 1].contains(&output.status), "{output:?}");
        output.status == 1
    }

    pub fn write(&self, name: &str, contents: &str) {
        let path = self.dir.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.dir.join(name)).unwrap_or_default()
    }

    pub fn has(&self, name: &str) -> bool {
        self.dir.join(name).exists()
    }

    #[track_caller]
    pub fn await_file(&self, name: &str) -> String {
        until(name, || self.read(name).ends_with('\n'));
        self.read(name).trim_end().to_owned()
    }

    /// Who wrote to the log, with each unbroken run counted once: "A B" if they took turns.
    pub fn turns(&self) -> String {
        let log = self.read("log");
        let mut writers: Vec<&str> = log.lines().collect();
        writers.dedup();
        writers.join(" ")
    }

    /// All processes that work in this directory.
    pub fn pids(&self) -> Vec<Pid> {
        let mut pids = Vec::new();
        for entry in fs::read_dir("/proc").unwrap().flatten() {
            if let Ok(pid) = entry.file_name().to_string_lossy().parse()
                && fs::read_link(entry.path().join("cwd")).is_ok_and(|cwd| cwd == self.dir)
            {
                pids.push(Pid::from_raw(pid));
            }
        }
        pids
    }

    /// Their command lines.
    pub fn processes(&self) -> Vec<String> {
        let pids = self.pids().into_iter();
        pids.filter_map(|pid| fs::read_to_string(format!("/proc/{pid}/cmdline")).ok())
            .collect()
    }
}

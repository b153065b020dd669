//! The first job and its pglock, started from a terminal or without one.

use super::cases::Case;
use super::events::Event;
use super::judges::Ending;
use super::setups::{Input, Site};
use super::wait_for;
use crate::support::process::{Process, state};
use crate::support::*;

enum Caller {
    Test(Process),
    InteractiveShell(Terminal),
}

pub struct Holder {
    caller: Caller,
    case: Case,
    shell: Shell,
}

impl Holder {
    pub fn start(site: &Site, case: Case) -> Self {
        let shell = site.shell.clone();
        let script = case.job.script(case.event.lease(), case.event.limit());
        shell.write("job", &script);
        let caller = match case.setup.input {
            Input::NoTerminal => Caller::Test(shell.start("exec bash job >stdout 2>stderr")),
            Input::Terminal => {
                // tmux continues its own child if that is stopped, which is a stated limit. With sh in
                // between, bash is treated as under sshd or any other terminal.
                let terminal = Terminal::running(&shell, "sh -c 'PS1=ready bash --norc; exit'");
                terminal.await_text("ready");
                // After Ctrl-C, bash would not run a command that followed on the line.
                terminal.enter("PROMPT_COMMAND='echo $? >status'; bash job >stdout 2>stderr");
                Caller::InteractiveShell(terminal)
            }
        };
        Self {
            caller,
            case,
            shell,
        }
    }

    /// Ctrl-C at a terminal, and otherwise TERM.
    pub fn interrupt(&self) {
        match &self.caller {
            Caller::InteractiveShell(terminal) => terminal.press("C-c"),
            // No pglock stands above a `--hold` script to stop its children.
            Caller::Test(script) if self.case.job.uses_hold() => script.signal_group(SIGTERM),
            Caller::Test(pglock) => pglock.signal(SIGTERM),
        }
    }

    pub fn has_said(&self, text: &str) -> bool {
        self.shell.read("stderr").contains(text)
    }

    /// The state of the process that runs `scripts/work`.
    pub fn worker_state(&self) -> Option<char> {
        self.state_of("worker.pid")
    }

    /// The state of that process's child, which has the job's connection.
    pub fn child_state(&self) -> Option<char> {
        self.state_of("child.pid")
    }

    fn state_of(&self, pid_file: &str) -> Option<char> {
        state(self.shell.read(pid_file).strip_suffix('\n')?)
    }

    /// Whether its caller has got a status.
    pub fn has_returned(&mut self) -> bool {
        match &mut self.caller {
            Caller::Test(process) => !process.is_running(),
            Caller::InteractiveShell(_) => self.shell.read("status").ends_with('\n'),
        }
    }

    /// On a busy machine, `--max-runtime` can stop the job before it is at work.
    pub fn is_out_of_time(&mut self) -> bool {
        let is_child_gone =
            self.shell.read("child.pid").ends_with('\n') && self.child_state().is_none();
        self.case.event == Event::MaxRuntime && (is_child_gone || self.has_returned())
    }

    pub fn finish(mut self) -> Result<Ending, String> {
        wait_for("the end of the job", || self.has_returned())?;
        let status = match self.caller {
            Caller::Test(process) => process.finish().status,
            Caller::InteractiveShell(_) => self.shell.read("status").trim().parse().unwrap(),
        };
        let stderr = self.shell.read("stderr");
        let own_lines = stderr.lines().filter(|line| !line.starts_with("pglock:"));
        Ok(Ending {
            status,
            stdout: self.shell.read("stdout"),
            stderr: own_lines.collect::<Vec<_>>().join("\n"),
        })
    }
}

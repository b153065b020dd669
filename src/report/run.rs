//! Telling of a run as it goes: on stderr, at the terminal and to systemd.

use super::messages;
use super::progress::ProgressLine;
use super::subject::Subject;
use super::systemd::Systemd;
use crate::lock::messages::Progress;
use crate::notice::Notice;
use crate::time::Moment;

pub struct RunReport {
    pub subject: Subject,
    /// While the job has yet to start.
    progress: Option<ProgressLine>,
    pub systemd: Systemd,
}

impl RunReport {
    pub fn new(subject: Subject, systemd: Systemd) -> Self {
        Self {
            subject,
            progress: None,
            systemd,
        }
    }

    pub fn wait_begins(&mut self, may_be_nested: bool) {
        self.progress = Some(ProgressLine::new(&self.subject, may_be_nested));
        self.systemd.command_ended();
    }

    pub fn run_ended(&mut self) {
        self.progress = None;
    }

    pub fn due(&self) -> Option<Moment> {
        let progress = self.progress.as_ref().and_then(ProgressLine::due);
        progress.into_iter().chain(self.systemd.due()).min()
    }

    /// Shows what is due. Returns whether to ask who holds the lock, for [`Self::describe`].
    pub fn tick(&mut self) -> bool {
        let for_systemd = self.systemd.tick();
        self.progress
            .as_mut()
            .is_some_and(|progress| progress.tick(&self.subject) || for_systemd)
    }

    pub fn describe(&mut self, progress: &Progress) {
        if let Some(line) = &mut self.progress {
            line.show(&self.subject, progress);
            self.systemd.waiting(&self.subject, progress);
        }
    }

    pub fn tell(&mut self, notice: &Notice) {
        if let Some(progress) = &mut self.progress {
            self.systemd.hear(&self.subject, notice);
            match notice {
                Notice::Delaying(time, delay) => progress.delay(&self.subject, *time, delay),
                Notice::GivingBack | Notice::Retrying(_) => progress.resume(&self.subject),
                Notice::Locked => self.progress = None,
                _ => {}
            }
        }
        messages::show(&self.subject, notice);
    }
}

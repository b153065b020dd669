//! Completion, by pressing Tab in real shells.

use crate::support::*;

fn completes(start: &str, setup: &str) {
    let shell = Shell::new();
    let terminal = Terminal::running(&shell, start);
    terminal.enter(&format!("{setup}; clear; expr 6 '*' 7000"));
    terminal.await_text("42000");
    for (typed, completed) in [
        ("pglock @node", "pglock @node-pg-migrate"),
        ("pglock -nE 0 @rai", "pglock -nE 0 @rails"),
        ("pglock 1 --also @sqit", "pglock 1 --also @sqitch"),
        ("pglock 1 --tag-s", "pglock 1 --tag-sessions"),
        (
            "pglock -w 5 @rails -- stubbo",
            "pglock -w 5 @rails -- stubborn",
        ),
        ("pglock 1 stubbo", "pglock 1 stubborn"),
        ("pglock 1 -- cat ali", "pglock 1 -- cat alive"),
    ] {
        terminal.type_text(typed);
        terminal.await_text(typed);
        terminal.press("Tab");
        terminal.await_text(completed);
        terminal.press("C-u");
        // The terminal itself has echoed whatever was typed before the shell's first prompt.
        terminal.press("C-l");
        until("an empty line", || !terminal.screen().contains(typed));
    }
}

#[test]
#[ignore = "needs tmux"]
fn bash() {
    completes("bash --norc", "source <(pglock --completions bash)");
}

#[test]
#[ignore = "needs tmux and zsh"]
fn zsh() {
    completes(
        "zsh -f",
        "autoload compinit; compinit -uD; bindkey -e; source <(pglock --completions zsh)",
    );
}

#[test]
#[ignore = "needs fish and tmux"]
fn fish() {
    completes(
        "fish --no-config",
        "set fish_autosuggestion_enabled 0; pglock --completions fish | source",
    );
}

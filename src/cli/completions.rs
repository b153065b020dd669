//! Shell completions.

use clap_complete::Shell;

pub fn generate(shell: Shell, mut definition: clap::Command) -> Vec<u8> {
    let mut text = Vec::new();
    clap_complete::generate(shell, &mut definition, "pglock", &mut text);
    text
}

//! A stand-in for Docker's daemon, for the client in `jobs/docker`.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::thread;
use std::time::Duration;

use super::Shell;

/// Listens at `socket` in the shell's directory, for as long as that lasts.
pub fn start(shell: &Shell, socket: &str) {
    let listener = UnixListener::bind(shell.dir.join(socket)).unwrap();
    listener.set_nonblocking(true).unwrap();
    let dir = shell.dir.clone();
    thread::spawn(move || {
        while dir.join("alive").exists() {
            if let Ok((stream, _)) = listener.accept() {
                let dir = dir.clone();
                thread::spawn(move || serve(stream, &dir));
            }
            thread::sleep(Duration::from_millis(10));
        }
    });
}

/// An idle connection is closed when its client shuts it down. One that names a container gets
/// numbered lines until NAME.go appears, whatever becomes of the client.
fn serve(mut stream: UnixStream, dir: &Path) {
    let Some(Ok(name)) = BufReader::new(&stream).lines().next() else {
        return;
    };
    let mut line = 0;
    while dir.join("alive").exists() && !dir.join(format!("{name}.go")).exists() {
        line += 1;
        let _ = stream.write_all(format!("{line}\n").as_bytes());
        thread::sleep(Duration::from_millis(20));
    }
    let _ = stream.write_all(b"end\n");
}

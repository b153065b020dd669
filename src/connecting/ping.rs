//! Asking a server whether it is shutting down, as pg_isready does. It takes no password.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::socket::Address;

const TIMEOUT: Duration = Duration::from_secs(1);
const PROTOCOL_3: u32 = 3 << 16;
/// The SQLSTATE field of an error: cannot_connect_now.
const REFUSAL: &[u8] = b"\0C57P03\0";

/// A server that is starting gives the same answer, but has no clients.
pub fn is_shutting_down(address: &Address, user: &str, database: &str) -> bool {
    let parameters = format!("user\0{user}\0database\0{database}\0\0");
    let length = 8 + parameters.len() as u32;
    let startup = [
        &length.to_be_bytes()[..],
        &PROTOCOL_3.to_be_bytes(),
        parameters.as_bytes(),
    ];
    let answer = ask(address, &startup.concat()).unwrap_or_default();
    answer.starts_with(b"E") && answer.windows(REFUSAL.len()).any(|it| it == REFUSAL)
}

fn ask(address: &Address, request: &[u8]) -> io::Result<Vec<u8>> {
    match address {
        Address::Tcp(address) => {
            let stream = TcpStream::connect_timeout(address, TIMEOUT)?;
            stream.set_read_timeout(Some(TIMEOUT))?;
            exchange(stream, request)
        }
        Address::Unix(file) => {
            let stream = UnixStream::connect(file)?;
            stream.set_read_timeout(Some(TIMEOUT))?;
            exchange(stream, request)
        }
    }
}

fn exchange(mut stream: impl Read + Write, request: &[u8]) -> io::Result<Vec<u8>> {
    stream.write_all(request)?;
    let mut answer = vec![0; 1024];
    let length = stream.read(&mut answer)?;
    answer.truncate(length);
    Ok(answer)
}

//! A server that speaks just enough of the protocol to log a client in and answer its queries.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use super::Shell;

/// One row, as names and values.
pub type Row = Vec<(&'static str, &'static str)>;

pub struct Impostor {
    port: u16,
}

impl Impostor {
    /// `answer` returns `None` to reject the query.
    pub fn start(answer: impl Fn(&str) -> Option<Row> + Clone + Send + 'static) -> Self {
        Self::with_complaint(answer, "not supported")
    }

    pub fn rejecting(complaint: &'static str) -> Self {
        Self::with_complaint(|_| None, complaint)
    }

    fn with_complaint(
        answer: impl Fn(&str) -> Option<Row> + Clone + Send + 'static,
        complaint: &'static str,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let answer = answer.clone();
                std::thread::spawn(move || serve(client, answer, complaint));
            }
        });
        Self { port }
    }

    pub fn shell(&self) -> Shell {
        Shell::new()
            .over_tcp(self.port)
            .with("PGSSLMODE", "disable")
    }

    /// What a primary answers to a first round trip that wins the lock.
    pub fn startup(product: &'static str, version: &'static str) -> Row {
        vec![
            ("backend", "7"),
            ("product", product),
            ("version", version),
            ("encoding", "UTF8"),
            ("database", "app"),
            ("first_name", ""),
            ("slot", "0"),
        ]
    }
}

pub fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind], &(body.len() as u32 + 4).to_be_bytes()[..], body].concat()
}

fn serve(
    mut client: TcpStream,
    answer: impl Fn(&str) -> Option<Row>,
    complaint: &str,
) -> Option<()> {
    let mut buffer = [0; 65536];
    client.read(&mut buffer).ok().filter(|&length| length > 0)?;
    let mut reply = message(b'R', &[0; 4]);
    loop {
        client
            .write_all(&[reply, message(b'Z', b"I")].concat())
            .ok()?;
        let length = client.read(&mut buffer).ok().filter(|&length| length > 5)?;
        reply = match answer(&String::from_utf8_lossy(&buffer[5..length])) {
            Some(row) => {
                let count = (row.len() as u16).to_be_bytes();
                let names = row
                    .iter()
                    .flat_map(|(name, _)| [name.as_bytes(), &[0; 19]].concat());
                let values = row.iter().flat_map(|(_, value)| {
                    [&(value.len() as u32).to_be_bytes(), value.as_bytes()].concat()
                });
                let description: Vec<u8> = count.into_iter().chain(names).collect();
                let data: Vec<u8> = count.into_iter().chain(values).collect();
                [message(b'T', &description), message(b'D', &data)].concat()
            }
            None => message(
                b'E',
                format!("SERROR\0VERROR\0C0A000\0M{complaint}\0\0").as_bytes(),
            ),
        };
    }
}

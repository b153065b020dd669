//! A transaction pooler that rolls a dead client's transaction back and gives its backend to the next
//! client, as Odyssey, PgCat and pgagroal can. It knows only the simple protocol.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use super::impostor::message;

pub struct ReusingPooler {
    pub port: u16,
}

struct Pool {
    server_port: u16,
    idle: Mutex<Vec<TcpStream>>,
}

impl ReusingPooler {
    pub fn to(server_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let pool = Arc::new(Pool {
            server_port,
            idle: Mutex::default(),
        });
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let pool = Arc::clone(&pool);
                thread::spawn(move || pool.serve(client));
            }
        });
        Self { port }
    }
}

impl Pool {
    fn serve(&self, mut client: TcpStream) -> io::Result<()> {
        client.set_nodelay(true)?;
        // A request for TLS or for GSSAPI has only its code.
        while read_body(&mut client)?.len() == 4 {
            client.write_all(b"N")?;
        }
        let settings = [&b"server_version\x0015.0\0"[..], b"client_encoding\0UTF8\0"];
        let mut welcome = message(b'R', &[0; 4]);
        welcome.extend(settings.into_iter().flat_map(|it| message(b'S', it)));
        client.write_all(&[welcome, message(b'Z', b"I")].concat())?;

        let mut pinned = None;
        while let Ok((b'Q', query)) = read_message(&mut client) {
            let mut backend = match pinned.take() {
                Some(backend) => backend,
                None => self.take()?,
            };
            backend.write_all(&message(b'Q', &query))?;
            let answer = read_answer(&mut backend)?;
            if answer.ends_with(b"I") {
                self.idle.lock().unwrap().push(backend);
            } else {
                pinned = Some(backend);
            }
            let _ = client.write_all(&answer);
        }
        if let Some(mut backend) = pinned {
            backend.write_all(&message(b'Q', b"ROLLBACK\0"))?;
            read_answer(&mut backend)?;
            self.idle.lock().unwrap().push(backend);
        }
        Ok(())
    }

    fn take(&self) -> io::Result<TcpStream> {
        if let Some(backend) = self.idle.lock().unwrap().pop() {
            return Ok(backend);
        }
        let mut backend = TcpStream::connect(("127.0.0.1", self.server_port))?;
        backend.set_nodelay(true)?;
        let login = message(0, b"\0\x03\0\0user\0postgres\0application_name\0pool\0\0");
        // The first message has no kind.
        backend.write_all(&login[1..])?;
        read_answer(&mut backend)?;
        Ok(backend)
    }
}

/// Every message up to ReadyForQuery, whose last byte is the state of the transaction.
fn read_answer(backend: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut answer = Vec::new();
    loop {
        let (kind, body) = read_message(backend)?;
        answer.extend(message(kind, &body));
        if kind == b'Z' {
            return Ok(answer);
        }
    }
}

fn read_message(stream: &mut TcpStream) -> io::Result<(u8, Vec<u8>)> {
    let mut kind = [0];
    stream.read_exact(&mut kind)?;
    Ok((kind[0], read_body(stream)?))
}

fn read_body(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut body = vec![0; u32::from_be_bytes(length) as usize - 4];
    stream.read_exact(&mut body)?;
    Ok(body)
}

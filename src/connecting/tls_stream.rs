//! The TLS handshake and stream, in the shape that the `postgres` crate asks for.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::x509::X509VerifyResult;
use postgres::Socket;
use postgres::tls::{ChannelBinding, MakeTlsConnect, TlsConnect, TlsStream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_openssl::SslStream;

use super::certificate::is_issued_to;
use super::error::{DbError, DbErrorKind};
use super::last_answer::note_answer;
use super::tls::{self, Tls, TlsMode};
use crate::sys;

/// Runs `connected` once the socket is connected and before a byte is sent, with or without TLS.
/// It is the only point at which the crate calls our code inside its runtime.
pub struct Connector<F> {
    pub connected: F,
    pub handshake: Handshake,
}

#[derive(Clone)]
pub struct Handshake {
    pub tls: Tls,
    pub host: String,
    /// Set once the server has agreed to TLS.
    pub begun: Arc<AtomicBool>,
}

pub struct Stream(SslStream<Socket>);

impl<F: FnMut() -> Result<(), DbError>> MakeTlsConnect<Socket> for Connector<F> {
    type Stream = Stream;
    type TlsConnect = Handshake;
    type Error = DbError;

    fn make_tls_connect(&mut self, _address: &str) -> Result<Handshake, DbError> {
        (self.connected)()?;
        Ok(self.handshake.clone())
    }
}

impl TlsConnect<Socket> for Handshake {
    type Stream = Stream;
    type Error = DbError;
    type Future = Pin<Box<dyn Future<Output = Result<Stream, DbError>> + Send>>;

    fn connect(self, socket: Socket) -> Self::Future {
        Box::pin(self.perform(socket))
    }
}

impl Handshake {
    async fn perform(self, socket: Socket) -> Result<Stream, DbError> {
        self.begun.store(true, Relaxed);
        note_answer();
        let refused = |why: &str| DbErrorKind::Refused.because(format_args!("TLS failed: {why}"));
        let ssl = self
            .tls
            .prepare(&self.host)
            .map_err(|error| DbErrorKind::Settings.because(error))?;
        let mut stream =
            SslStream::new(ssl, socket).map_err(|stack| refused(tls::reason(&stack)))?;
        if let Err(error) = Pin::new(&mut stream).connect().await {
            let verdict = stream.ssl().verify_result();
            let verifying = !stream.ssl().verify_mode().is_empty();
            return Err(match error.ssl_error().map(tls::reason) {
                _ if verifying && verdict != X509VerifyResult::OK => refused(&format!(
                    "the server's certificate is not trusted: {verdict}"
                )),
                Some(reason) => DbErrorKind::Declined.because(format_args!("TLS failed: {reason}")),
                None => DbErrorKind::Unreachable
                    .because(format_args!("TLS failed: {}", tls::explain(&error))),
            });
        }
        note_answer();
        let ssl = stream.ssl();
        if self.tls.mode == TlsMode::VerifyFull
            && !ssl
                .peer_certificate()
                .is_some_and(|theirs| is_issued_to(&theirs, &self.host))
        {
            return Err(refused(&format!(
                "the server's certificate is not for {}",
                self.host
            )));
        }
        if self.tls.direct && ssl.selected_alpn_protocol().is_none() {
            return Err(refused(
                "the server did not identify itself as PostgreSQL by ALPN",
            ));
        }
        Ok(Stream(stream))
    }
}

impl TlsStream for Stream {
    /// RFC 5929: the certificate under its own signature's hash, but at least SHA-256.
    fn channel_binding(&self) -> ChannelBinding {
        let end_point = self.0.ssl().peer_certificate().and_then(|certificate| {
            let hash = match sys::signature_digest(&certificate)? {
                Nid::MD5 | Nid::SHA1 => MessageDigest::sha256(),
                other => MessageDigest::from_nid(other)?,
            };
            Some(certificate.digest(hash).ok()?.to_vec())
        });
        end_point.map_or_else(ChannelBinding::none, ChannelBinding::tls_server_end_point)
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}

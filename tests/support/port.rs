//! Ports on loopback that nobody else gets.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::LazyLock;

use nix::sys::socket::sockopt::ReuseAddr;
use nix::sys::socket::{
    AddressFamily, SockFlag, SockType, SockaddrIn, bind, getsockname, setsockopt, socket,
};

/// While this socket is bound, the kernel chooses its port for no other. It does not listen, so a
/// server that sets SO_REUSEADDR can, and connections are refused while that is down.
pub struct Port {
    _socket: OwnedFd,
    pub number: u16,
}

impl Port {
    pub fn reserve() -> Self {
        let socket = socket(
            AddressFamily::Inet,
            SockType::Stream,
            SockFlag::SOCK_CLOEXEC,
            None,
        )
        .unwrap();
        bind(socket.as_raw_fd(), &SockaddrIn::new(127, 0, 0, 1, 0)).unwrap();
        setsockopt(&socket, ReuseAddr, &true).unwrap();
        let address: SockaddrIn = getsockname(socket.as_raw_fd()).unwrap();
        Self {
            _socket: socket,
            number: address.port(),
        }
    }
}

/// A port that refuses every connection.
pub fn closed_port() -> u16 {
    static PORT: LazyLock<Port> = LazyLock::new(Port::reserve);
    PORT.number
}

//! Free loopback ports that stay free until the process they are meant for listens on them.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::TcpSocket;

/// A port that the kernel hands to nobody else while this lives.
///
/// On Linux, a socket that is bound with `SO_REUSEADDR` but never listens keeps its port out of the
/// automatic choice, yet lets a server that asks for it by number listen there. Go and Rust servers set that
/// option too. Other systems would refuse the server, so there the port is only known to have been free.
pub(crate) struct Port {
    pub(crate) address: SocketAddr,
    _reservation: Option<TcpSocket>,
}

impl Port {
    pub(crate) fn reserve() -> io::Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        Ok(Self { address: socket.local_addr()?, _reservation: cfg!(target_os = "linux").then_some(socket) })
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::collections::HashSet;
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_reserved_port_is_not_handed_out_again_and_takes_a_listener() {
        // Were the ports released, this many draws would almost surely repeat one.
        let ports: Vec<_> = (0..500).map(|_| Port::reserve().unwrap()).collect();
        let distinct: HashSet<_> = ports.iter().map(|port| port.address).collect();
        assert_eq!(distinct.len(), ports.len());
        drop(TcpListener::bind(ports[0].address).unwrap());
    }
}

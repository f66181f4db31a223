//! Waits for a debugger to connect.

use std::net::{SocketAddr, SocketAddrV4, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use crate::procfs;

pub struct Listener(TcpListener);

impl Listener {
    pub fn bind(address: SocketAddrV4) -> Result<Self> {
        let listener = TcpListener::bind(address).with_context(|| {
            format!("cannot listen on {address} (with `-s 0`, a free port is picked)")
        })?;
        Ok(Self(listener))
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.0.local_addr()?)
    }

    pub fn accept(&self) -> Result<TcpStream> {
        loop {
            if let Some(stream) = self.accept_within(None)? {
                return Ok(stream);
            }
        }
    }

    /// A trace is private to its owner, so other users of this machine are turned away.
    pub fn accept_within(&self, timeout: Option<Duration>) -> Result<Option<TcpStream>> {
        let timeout = timeout.map(TryInto::try_into).transpose()?;
        let mut watched = [PollFd::new(&self.0, PollFlags::IN)];
        if retry_on_intr(|| poll(&mut watched, timeout.as_ref()))? == 0 {
            return Ok(None);
        }
        let (stream, peer) = self.0.accept().context("cannot accept a debugger's connection")?;
        let (us, here) = (rustix::process::geteuid().as_raw(), stream.local_addr()?);
        Ok(owner(peer, here).is_none_or(|user| user == us || user == 0).then_some(stream))
    }
}

/// The user whose socket connects `from` with `to`, where the kernel tells.
fn owner(from: SocketAddr, to: SocketAddr) -> Option<u32> {
    let (SocketAddr::V4(from), SocketAddr::V4(to)) = (from, to) else { return None };
    procfs::tcp_socket_owner(from, to)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_owner_of_a_connection_is_found() {
        let listener = Listener::bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let client = TcpStream::connect(listener.address().unwrap()).unwrap();
        let found = owner(client.local_addr().unwrap(), listener.address().unwrap());
        assert_eq!(found, Some(rustix::process::geteuid().as_raw()));
    }
}

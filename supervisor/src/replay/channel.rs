//! The socket that carries objects to the tasks, which cannot open anything themselves.

use std::fs::File;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{
    AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags,
    SocketType, recv, sendmsg, socketpair,
};

/// All tasks share the receiving end, since only one of them runs at a time.
pub struct Channel {
    sender: OwnedFd,
    pub receiver: OwnedFd,
}

impl Channel {
    /// How many objects may wait in it at once.
    pub const CAPACITY: usize = 32;

    pub fn new() -> io::Result<Self> {
        let (sender, receiver) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok(Self { sender, receiver })
    }

    pub fn send(&self, file: &File) -> io::Result<()> {
        let descriptors = [file.as_fd()];
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut rights = SendAncillaryBuffer::new(&mut room);
        rights.push(SendAncillaryMessage::ScmRights(&descriptors));
        sendmsg(&self.sender, &[IoSlice::new(&[0])], &mut rights, SendFlags::DONTWAIT)?;
        Ok(())
    }

    /// Sends a message with no object.
    pub fn wake(&self) -> io::Result<()> {
        Ok(rustix::io::write(&self.sender, &[0]).map(drop)?)
    }

    /// Drops what no task took.
    pub fn clear(&self) {
        while recv(&self.receiver, &mut [0], RecvFlags::DONTWAIT).is_ok() {}
    }
}

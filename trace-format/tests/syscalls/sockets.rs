//! Calls on sockets. Each talks only to a peer that the test made.

use std::io::Write;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::unix::net::UnixDatagram;

use linux_raw_sys::{ioctl as request, net};
use syscalls::Sysno::*;

use crate::harness::{Program, alike, in_place, optional, steady, varying};
use crate::raw::syscall;

const TRUNCATE: u64 = net::MSG_TRUNC as u64;

/// A `msghdr` with new buffers, and room to be an `mmsghdr`.
fn header(p: &Program, name: u64, data: &[u64], control: u64) -> [u64; 8] {
    [p.out(), name, p.vectors(data), data.len() as u64, p.out(), control, 0x5555, 0x6666]
}

/// A socket with a name, which has sent itself three datagrams.
fn mailbox(p: &Program, own: &UnixDatagram) -> u64 {
    own.set_nonblocking(true).unwrap();
    while own.recv(&mut []).is_ok() {}
    own.set_nonblocking(false).unwrap();
    for text in ["the first datagram", "second", ""] {
        own.send_to_addr(text.as_bytes(), &own.local_addr().unwrap()).unwrap();
    }
    p.keep(own.try_clone().unwrap())
}

#[test]
fn datagrams() {
    let directory = tempfile::tempdir().unwrap();
    let named = &UnixDatagram::bind(directory.path().join("mailbox")).unwrap();
    for room in [0_u32, 5, 16, 1000] {
        steady(recvfrom, |p| [mailbox(p, named), p.out(), 100, 0, p.out(), p.put(&room)]);
        steady(getsockname, |p| [mailbox(p, named), p.out(), p.put(&(room + 1))]);
        let header = |p: &Program| header(p, room.into(), &[4, 3], 64);
        steady(recvmsg, |p| [mailbox(p, named), p.put(&header(p)[..7])]);
        steady(recvmmsg, |p| [mailbox(p, named), p.put(&[(); 3].map(|()| header(p))), 3]);
    }
    assert_eq!(alike(recvfrom, |p| [mailbox(p, named), p.out(), 4, TRUNCATE]).result, 18);
    varying(recvmmsg, |p| {
        [mailbox(p, named), p.put(&header(p, 16, &[50], 0)), 1, 0, p.put(&[5_u64, 0])]
    });
    let some = alike(recvmmsg, |p| {
        let headers = [(); 5].map(|()| header(p, 16, &[50], 0));
        [mailbox(p, named), p.put(&headers), 5, net::MSG_DONTWAIT.into()]
    });
    assert_eq!(some.result, 3);
}

#[test]
fn control_messages() {
    let sent = |p: &Program| {
        let (sender, receiver) = UnixDatagram::pair().unwrap();
        let [sender, receiver] = [p.keep(sender), p.keep(receiver)];
        syscall(setsockopt, &[receiver, 1, net::SO_PASSCRED.into(), p.put(&1_u32), 4]);
        let rights = p.put(&[20, 1 | 1 << 32, p.file(b"")]);
        let message = p.put(&[0, 0, p.put(&[p.text("hello"), 5]), 1, rights, 24, 0]);
        assert_eq!(syscall(sendmsg, &[sender, message]), 5);
        receiver
    };
    // There is room for the credentials and their padding, then for the descriptor too.
    steady(recvmsg, |p| [sent(p), p.put(&header(p, 0, &[9], 32))]);
    varying(recvmsg, |p| [sent(p), p.put(&header(p, 0, &[9], 200))]);

    steady(sendmmsg, |p| {
        let (sender, receiver) = UnixDatagram::pair().unwrap();
        p.keep(receiver);
        let entry = |length| [0, 0, p.vectors(&[length]), 1, 0, 0, 0, u64::MAX];
        [p.keep(sender), p.put(&[entry(3), entry(9)]), 2]
    });
}

#[test]
fn streams() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let called = |p: &Program| {
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        client.write_all(b"some bytes").unwrap();
        p.keep(client);
        p.keep(listener.try_clone().unwrap())
    };
    let connected = |p: &Program| p.open(accept, &[called(p)]);

    varying(accept, |p| [called(p), p.out(), p.put(&128_u32)]);
    varying(accept4, |p| [called(p), p.out(), p.put(&3_u32), 0]);
    varying(getpeername, |p| [connected(p), p.out(), p.put(&128_u32)]);
    varying(socketpair, |p| [net::AF_UNIX.into(), net::SOCK_STREAM.into(), 0, p.out()]);
    steady(recvfrom, |p| [connected(p), p.out(), 100, 0, p.out(), p.put(&128_u32)]);
    varying(getsockopt, |p| [connected(p), 6, net::TCP_INFO.into(), p.out(), p.put(&1000_u32)]);
    steady(getsockopt, |p| [connected(p), 1, net::SO_TYPE.into(), p.out(), p.put(&100_u32)]);
    for code in [request::SIOCATMARK, request::SIOCGPGRP, request::TIOCOUTQ, 0x894b] {
        steady(ioctl, |p| [connected(p), code.into(), p.out()]);
    }

    let discarded = alike(recvfrom, |p| [connected(p), p.out(), 100, TRUNCATE]);
    assert_eq!((discarded.result, discarded.changed), (10, 0));
    steady(recvmsg, |p| [connected(p), p.put(&header(p, 16, &[50], 0)), TRUNCATE]);
}

#[test]
fn a_filter_is_measured_in_instructions() {
    steady(getsockopt, |p| {
        let own = p.keep(UnixDatagram::unbound().unwrap());
        let filter = p.put(&[3, p.put(&[6_u64; 3])]);
        assert_eq!(syscall(setsockopt, &[own, 1, net::SO_ATTACH_FILTER.into(), filter, 16]), 0);
        [own, 1, net::SO_GET_FILTER.into(), p.out(), p.put(&3_u32)]
    });
}

#[test]
fn interfaces() {
    use request::*;
    let udp = |p: &Program| p.keep(UdpSocket::bind("127.0.0.1:0").unwrap());
    for code in [SIOCGIFINDEX, SIOCGIFFLAGS, SIOCGIFADDR, SIOCGIFNETMASK, SIOCGIFMTU, SIOCGIFHWADDR]
    {
        steady(ioctl, |p| [udp(p), code.into(), p.text("lo")]);
    }
    optional(ioctl, |p| [udp(p), SIOCGIFNAME.into(), p.put(&[0_u32, 0, 0, 0, 1])]);
    let list = in_place(ioctl, |p| [udp(p), SIOCGIFCONF.into(), p.put(&[1024, p.out()])]);
    assert!(list.result == 0 && list.changed > 16);
}

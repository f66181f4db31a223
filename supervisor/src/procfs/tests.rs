//! Compares what is read of this process with what it has set up, or can ask the kernel for.

use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;

use linux_raw_sys::general::{O_ACCMODE, O_RDWR, RLIMIT_STACK};
use rustix::process::{Resource, geteuid, getrlimit};

use super::{FdInfo, ProcDir, machine_memory, processes, tcp_socket_owner};

fn this_thread() -> ProcDir {
    ProcDir(rustix::thread::gettid().as_raw_pid())
}

#[test]
fn a_name_that_looks_like_fields_misleads_nothing() {
    const PARENT: usize = 4;
    let (thread, parent) = (this_thread(), std::os::unix::process::parent_id());
    rustix::thread::set_name(c"a) Z 1\nTgid: 1").unwrap();
    assert_eq!(thread.comm().unwrap(), b"a) Z 1\nTgid: 1");
    assert!(!thread.is_zombie());
    assert_eq!(thread.stat_field(PARENT).unwrap(), u64::from(parent));
    assert_eq!(thread.thread_group().unwrap(), ProcDir::own().0);
    assert_eq!(thread.tid_in_own_namespace().unwrap() as i32, thread.0);
}

#[test]
fn limits_and_sizes_are_read() {
    let (own, memory) = (ProcDir::own(), machine_memory().unwrap());
    let stack = getrlimit(Resource::Stack).current.unwrap_or(u64::MAX);
    assert_eq!(own.limits(RLIMIT_STACK).unwrap()[0], stack);
    let filled = std::hint::black_box(vec![1u8; 4 << 20]);
    for bytes in [own.peak_resident_bytes().unwrap(), own.rollup_bytes("Anonymous").unwrap()] {
        assert!((filled.len() as u64..memory.total).contains(&bytes), "{bytes}");
    }
    assert!(processes().any(|process| process == own));
}

#[test]
fn a_descriptor_has_its_position_and_flags() {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&[0; 19]).unwrap();
    let FdInfo { position, flags } = ProcDir::own().fd_info(file.as_raw_fd() as u32).unwrap();
    assert_eq!((position, flags & O_ACCMODE), (19, O_RDWR));
}

#[test]
fn the_owner_of_a_connection_is_found() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let [from, to] = [client.local_addr(), client.peer_addr()].map(|end| match end.unwrap() {
        SocketAddr::V4(end) => end,
        SocketAddr::V6(end) => panic!("{end} is not IPv4"),
    });
    assert_eq!(tcp_socket_owner(from, to), Some(geteuid().as_raw()));
}

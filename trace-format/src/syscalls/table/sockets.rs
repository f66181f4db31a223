//! Sockets.

use linux_raw_sys::net::{
    MSG_DONTWAIT, MSG_TRUNC, SO_GET_FILTER, SOL_IP, SOL_IPV6, SOL_PACKET, SOL_SOCKET, SOL_TCP,
    SOL_XDP, TCP_ZEROCOPY_RECEIVE,
};

use super::vocabulary::*;

const fn receiving(row: Syscall, flags: u8) -> Syscall {
    row.waits(Wait::UntilReadable).unless_flag(flags, MSG_DONTWAIT)
}

const RECVFROM: Syscall =
    receiving(call(recvfrom, &[Fd, bytes(2), Size, Flags, socket_address(5), LENGTH]), 3);
const RECVMSG: Syscall = receiving(call(recvmsg, &[Fd, Out(Output::Message), Flags]), 2);
const RECVMMSG: Syscall =
    receiving(call(recvmmsg, &[Fd, Out(Output::Messages), Unsigned, Flags, edit(16)]), 3);

#[rustfmt::skip]
pub const ROWS: &[Syscall] = &[
    call(socket, &[Int, Flags, Int]),
    // The descriptors are written before the sockets are made, so even if that fails.
    instant(socketpair, &[Int, Flags, Int, edit(8)]),
    call(bind, &[Fd, GIVEN, Int]),
    call(listen, &[Fd, Int]),
    blocking(connect, &[Fd, GIVEN, Int]),
    reading(accept, &[Fd, socket_address(2), LENGTH]),
    reading(accept4, &[Fd, socket_address(2), LENGTH, Flags]),
    call(shutdown, &[Fd, Int]),
    instant(getsockname, &[Fd, socket_address(2), LENGTH]),
    instant(getpeername, &[Fd, socket_address(2), LENGTH]),
    get_option(1).except(&[GET_OPTION]),
    SET.except(&[SET_OPTION]),

    writing(sendto, &[Fd, Sent, Size, Flags, GIVEN, Int]).unless_flag(3, MSG_DONTWAIT),
    writing(sendmsg, &[Fd, SentMessage, Flags]).unless_flag(2, MSG_DONTWAIT),
    call(sendmmsg, &[Fd, SENT_MESSAGES, Unsigned, Flags]).waits(Wait::UntilWritable).unless_flag(3, MSG_DONTWAIT),
    // With `MSG_TRUNC`, TCP counts bytes that it throws away.
    RECVFROM.except(&[choice!(3 & MSG_TRUNC { MSG_TRUNC => RECVFROM.with_gaps() })]),
    RECVMSG.except(&[choice!(2 & MSG_TRUNC { MSG_TRUNC => RECVMSG.with_gaps() })]),
    RECVMMSG.except(&[choice!(3 & MSG_TRUNC { MSG_TRUNC => RECVMMSG.with_gaps() })]),
];

const SOL_SCTP: u32 = 132;
const SOL_RDS: u32 = 276;

const fn get_option(unit: u8) -> Syscall {
    instant(getsockopt, &[Fd, Int, Int, edit_in(Room::Pointed { arg: 4, unit }), LENGTH])
}

#[rustfmt::skip]
const GET_OPTION: Choice = choice!(1 {
    // The length counts instructions.
    SOL_SOCKET => get_option(1).except(&[choice!(2 { SO_GET_FILTER => get_option(8) })]),
    // Some options hold a pointer to their output.
    SOL_SCTP | SOL_RDS => instant(getsockopt, &[Fd, Int, Int, Pointer, Pointer]).undescribed(),
    SOL_TCP => get_option(1).except(&[choice!(2 { TCP_ZEROCOPY_RECEIVE => get_option(1).refused(ENOPROTOOPT, "it maps packets into memory") })]),
});

const SET: Syscall = call(setsockopt, &[Fd, Int, Int, Pointer, Int]);
const RING: Syscall = SET.unrecordable("a packet ring changes memory outside syscalls");

const PACKET_RX_RING: u32 = 5;
const PACKET_TX_RING: u32 = 13;
const IPT_SO_SET_REPLACE: u32 = 64;

#[rustfmt::skip]
const SET_OPTION: Choice = choice!(1 {
    SOL_PACKET => SET.except(&[choice!(2 { PACKET_RX_RING | PACKET_TX_RING => RING })]),
    SOL_XDP => RING,
    SOL_IP | SOL_IPV6 => SET.except(&[choice!(2 { IPT_SO_SET_REPLACE => SET.undescribed() })]),
});

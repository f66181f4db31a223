//! Asynchronous I/O. The recorder itself delivers whatever a request writes.

use super::vocabulary::*;
use crate::syscalls::uring::*;

const ENTER: Syscall =
    call(io_uring_enter, &[Fd, Unsigned, Unsigned, Flags, Pointer, Size]).by(Handler::EnterRing);
const AWAIT: Syscall = ENTER.waits(Wait::Always).unless_zero(2);
const WAITS_WITH_ARGUMENT: u32 = ENTER_GETEVENTS | ENTER_EXT_ARG;

const fn ring(row: Syscall) -> Syscall {
    row.slow(SlowCall::Ring)
}

const REGISTER: Syscall = ring(call(io_uring_register, &[Fd, Command, Pointer, Unsigned]));

const fn register_editing(argument: Param) -> Syscall {
    ring(instant(io_uring_register, &[Fd, Command, argument, Unsigned]))
}

#[rustfmt::skip]
pub const ROWS: &[Syscall] = &[
    ring(instant(io_setup, &[Unsigned, edit(8)])),
    ring(call(io_destroy, &[Pointer])),
    call(io_submit, &[Pointer, Long, Pointer]).by(Handler::SubmitAio),
    ring(call(io_cancel, &[Pointer, Pointer, Pointer])),
    blocking(io_getevents, &[Pointer, Long, Long, Pointer, Pointer]).by(Handler::ReapAio).unless_zero(1).within(Timespec(4)),
    ring(blocking(io_pgetevents, &[Pointer, Long, Long, Pointer, Pointer, Pointer]).unless_zero(1).within(Timespec(4))),

    ring(instant(io_uring_setup, &[Unsigned, edit(size_of::<Params>())])),
    ENTER.except(&[
        choice!(3 & (WAITS_WITH_ARGUMENT | ENTER_ABS_TIMER | ENTER_EXT_ARG_REG) {
            WAITS_WITH_ARGUMENT => AWAIT.within(Indirect(4)),
        }),
        choice!(3 & ENTER_GETEVENTS { ENTER_GETEVENTS => AWAIT }),
    ]),
    REGISTER.only(EINVAL, &[choice!(1 & (!REGISTER_USE_REGISTERED_RING) {
        REGISTER_BUFFERS | REGISTER_BUFFERS2 | REGISTER_BUFFERS_UPDATE | UNREGISTER_BUFFERS => REGISTER,
        REGISTER_FILES | REGISTER_FILES2 | REGISTER_FILES_UPDATE | REGISTER_FILES_UPDATE2 | UNREGISTER_FILES => REGISTER,
        REGISTER_EVENTFD | REGISTER_EVENTFD_ASYNC | UNREGISTER_EVENTFD => REGISTER,
        REGISTER_PERSONALITY | UNREGISTER_PERSONALITY | REGISTER_IOWQ_AFF | UNREGISTER_IOWQ_AFF => REGISTER,
        REGISTER_PBUF_RING | UNREGISTER_PBUF_RING | UNREGISTER_RING_FDS | REGISTER_SYNC_CANCEL => REGISTER,
        REGISTER_ENABLE_RINGS | REGISTER_FILE_ALLOC_RANGE | REGISTER_CLOCK => REGISTER,
        REGISTER_PROBE => register_editing(edit_in(Room::Counted { arg: 3, unit: 8, header: 16 })),
        REGISTER_RING_FDS => register_editing(edit_in(array(3, 16))),
        REGISTER_IOWQ_MAX_WORKERS => register_editing(edit(8)),
        REGISTER_PBUF_STATUS => register_editing(edit(40)),
        REGISTER_NAPI | UNREGISTER_NAPI => register_editing(edit(16)),
    })]),
];

//! Futexes, System V IPC and POSIX message queues.

use linux_raw_sys::general::{
    FUTEX_CLOCK_REALTIME, FUTEX_CMP_REQUEUE, FUTEX_CMP_REQUEUE_PI, FUTEX_LOCK_PI, FUTEX_LOCK_PI2,
    FUTEX_PRIVATE_FLAG, FUTEX_REQUEUE, FUTEX_TRYLOCK_PI, FUTEX_UNLOCK_PI, FUTEX_WAIT,
    FUTEX_WAIT_BITSET, FUTEX_WAIT_REQUEUE_PI, FUTEX_WAKE, FUTEX_WAKE_BITSET, FUTEX_WAKE_OP,
    FUTEX2_NUMA,
};

use super::vocabulary::*;

const IPC_NOWAIT: u32 = 0o4000;
/// A message's type, then its text.
const MESSAGE: Param = returned(Room::Counted { arg: 2, unit: 1, header: 8 });

const WAKE: Syscall = call(futex_wake, &[Pointer, Pointer, Int, Flags]);
const WAIT: Syscall = blocking(futex_wait, &[Pointer, Size, Pointer, Flags, Pointer, Int]);

#[rustfmt::skip]
pub const ROWS: &[Syscall] = &[
    call(futex, &[Pointer, Command]).only(ENOSYS, &[FUTEX]),
    WAKE.by(Handler::Wake).except(&[choice!(3 & FUTEX2_NUMA { FUTEX2_NUMA => WAKE.slow(SlowCall::FutexNodes) })]),
    WAIT.except(&[choice!(3 & FUTEX2_NUMA { FUTEX2_NUMA => WAIT.slow(SlowCall::FutexNodes) })]),
    blocking(futex_waitv, &[Pointer, Unsigned, Flags, Pointer, Int]).slow(SlowCall::FutexNodes),
    call(futex_requeue, &[Pointer, Flags, Int, Int]).slow(SlowCall::FutexNodes),
    instant(set_robust_list, &[Pointer, Size]),
    instant(get_robust_list, &[Int, LONG, LONG]),

    instant(shmget, &[Flags, Size, Mode]),
    instant(shmat, &[Int, Pointer, Flags]).slow(SlowCall::Shmat).giving_address(),
    instant(shmdt, &[Pointer]).slow(SlowCall::Shmdt),
    call(shmctl, &[Int, Command, Pointer]).only(EINVAL, &[SHMCTL]),
    instant(semget, &[Flags, Int, Mode]),
    blocking(semop, &[Int, Pointer, Unsigned]),
    blocking(semtimedop, &[Int, Pointer, Unsigned, Pointer]).within(Timespec(3)),
    call(semctl, &[Int, Int, Command, Pointer]).only(EINVAL, &[SEMCTL]),
    instant(msgget, &[Flags, Mode]),
    call(msgsnd, &[Int, Given { header: 8 }, Size, Flags]),
    blocking(msgrcv, &[Int, MESSAGE, Size, Long, Flags]).unless_flag(4, IPC_NOWAIT),
    call(msgctl, &[Int, Command, Pointer]).only(EINVAL, &[MSGCTL]),

    call(mq_open, &[Text, Flags, Mode, Pointer]),
    call(mq_unlink, &[Text]),
    call(mq_timedsend, &[Fd, GIVEN, Size, Unsigned, Pointer]).waits(Wait::UntilWritable),
    reading(mq_timedreceive, &[Fd, bytes(2), Size, INT, Pointer]),
    call(mq_notify, &[Fd, Pointer]),
    instant(mq_getsetattr, &[Fd, Pointer, out(64)]),
];

const FUTEX_COMMAND: u32 = !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME);

#[rustfmt::skip]
const FUTEX: Choice = choice!(1 & FUTEX_COMMAND {
    FUTEX_WAKE => call(futex, &[Pointer, Command, Int]).by(Handler::Wake),
    FUTEX_WAIT_BITSET => blocking(futex, &[Pointer, Command, Int, Pointer, Pointer, Flags]),
    FUTEX_WAIT => blocking(futex, &[Pointer, Command, Int, Pointer]),
    FUTEX_WAKE_BITSET | FUTEX_REQUEUE | FUTEX_CMP_REQUEUE => call(futex, &[Pointer, Command, Int, Int, Pointer, Flags]).by(Handler::Wake),
    // The second word is a futex too, known by its address, so it must stay in place.
    FUTEX_WAKE_OP => instant(futex, &[Pointer, Command, Int, Int, edit(4), Flags]).by(Handler::Wake),
    FUTEX_LOCK_PI | FUTEX_LOCK_PI2 => instant(futex, &[edit(4), Command, Int, Pointer]).slow(SlowCall::PiFutex),
    FUTEX_TRYLOCK_PI => instant(futex, &[edit(4), Command]),
    FUTEX_UNLOCK_PI => instant(futex, &[edit(4), Command]).slow(SlowCall::PiFutex),
    FUTEX_WAIT_REQUEUE_PI | FUTEX_CMP_REQUEUE_PI => instant(futex, &[Pointer, Command, Int, Pointer, edit(4), Flags]).slow(SlowCall::PiFutex),
});

const IPC_RMID: u32 = 0;
const IPC_SET: u32 = 1;
const IPC_STAT: u32 = 2;
const IPC_INFO: u32 = 3;

const SHM_LOCK: u32 = 11;
const SHM_UNLOCK: u32 = 12;
const SHM_STAT: u32 = 13;
const SHM_INFO: u32 = 14;
const SHM_STAT_ANY: u32 = 15;

#[rustfmt::skip]
const SHMCTL: Choice = choice!(1 {
    IPC_RMID | IPC_SET | SHM_LOCK | SHM_UNLOCK => instant(shmctl, &[Int, Command, Pointer]),
    IPC_STAT | SHM_STAT | SHM_STAT_ANY => instant(shmctl, &[Int, Command, out(112)]),
    IPC_INFO => instant(shmctl, &[Int, Command, out(72)]),
    SHM_INFO => instant(shmctl, &[Int, Command, out(48)]),
});

const GETPID: u32 = 11;
const GETVAL: u32 = 12;
const GETALL: u32 = 13;
const GETNCNT: u32 = 14;
const GETZCNT: u32 = 15;
const SETVAL: u32 = 16;
const SETALL: u32 = 17;
const SEM_STAT: u32 = 18;
const SEM_INFO: u32 = 19;
const SEM_STAT_ANY: u32 = 20;

/// Only the kernel knows the size of a set. This is the most that it allows by default.
const ALL_SEMAPHORES: Param = edit(32_000 * 2);

#[rustfmt::skip]
const SEMCTL: Choice = choice!(2 {
    IPC_RMID | IPC_SET | GETPID | GETVAL | GETNCNT | GETZCNT | SETVAL | SETALL => instant(semctl, &[Int, Int, Command, Pointer]),
    IPC_STAT | SEM_STAT | SEM_STAT_ANY => instant(semctl, &[Int, Int, Command, out(104)]),
    IPC_INFO | SEM_INFO => instant(semctl, &[Int, Int, Command, out(40)]),
    GETALL => instant(semctl, &[Int, Int, Command, ALL_SEMAPHORES]),
});

const MSG_STAT: u32 = 11;
const MSG_INFO: u32 = 12;
const MSG_STAT_ANY: u32 = 13;

#[rustfmt::skip]
const MSGCTL: Choice = choice!(1 {
    IPC_RMID | IPC_SET => instant(msgctl, &[Int, Command, Pointer]),
    IPC_STAT | MSG_STAT | MSG_STAT_ANY => instant(msgctl, &[Int, Command, out(120)]),
    IPC_INFO | MSG_INFO => instant(msgctl, &[Int, Command, out(32)]),
});

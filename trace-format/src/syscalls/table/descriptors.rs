//! Reading, writing, copying and waiting on descriptors.

use linux_raw_sys::general::{
    F_ADD_SEALS, F_CREATED_QUERY, F_DUPFD, F_DUPFD_CLOEXEC, F_DUPFD_QUERY, F_GET_FILE_RW_HINT,
    F_GET_RW_HINT, F_GET_SEALS, F_GETFD, F_GETFL, F_GETLEASE, F_GETLK, F_GETOWN, F_GETOWN_EX,
    F_GETOWNER_UIDS, F_GETPIPE_SZ, F_GETSIG, F_NOTIFY, F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW,
    F_SET_FILE_RW_HINT, F_SET_RW_HINT, F_SETFD, F_SETFL, F_SETLEASE, F_SETLK, F_SETLKW, F_SETOWN,
    F_SETOWN_EX, F_SETPIPE_SZ, F_SETSIG, LOCK_NB, LOCK_UN, RWF_NOWAIT,
};

use super::vocabulary::*;

const OFFSET: Param = edit(8);
const FD_SET: Param = edit_in(Room::Bits(0));
const POLL_FDS: Param = edit_in(array(1, size_of::<kernel::pollfd>()));
const EVENTS: Param = returned(array(2, size_of::<kernel::epoll_event>()));

const SENDFILE: FileChange = copy(1, Some(2), None);
const SPLICE: FileChange = copy(0, Some(1), Some(3));

const fn copy(source: u8, source_offset: Option<u8>, target_offset: Option<u8>) -> FileChange {
    FileChange::Copy { source, source_offset, target_offset }
}

#[rustfmt::skip]
pub const ROWS: &[Syscall] = &[
    reading(read, &[Fd, bytes(2), Size]),
    reading(readv, &[Fd, VECTORS, Unsigned]),
    call(pread64, &[Fd, bytes(2), Size, Long]),
    call(preadv, &[Fd, VECTORS, Unsigned, Long]),
    reading(preadv2, &[Fd, VECTORS, Unsigned, Long, Long, Flags]).unless_flag(5, RWF_NOWAIT),
    writing(write, &[Fd, Sent, Size]),
    writing(writev, &[Fd, SentVectors, Unsigned]),
    call(pwrite64, &[Fd, Sent, Size, Long]).changes(0, FileChange::WriteAt(3)),
    call(pwritev, &[Fd, SentVectors, Unsigned, Long]).changes(0, FileChange::WriteAt(3)),
    writing(pwritev2, &[Fd, SentVectors, Unsigned, Long, Long, Flags]).changes(0, FileChange::WriteAt(3)),
    call(lseek, &[Fd, Long, Int]),

    writing(sendfile, &[Fd, Fd, OFFSET, Size]).changes(0, SENDFILE),
    call(copy_file_range, &[Fd, OFFSET, Fd, OFFSET, Size, Flags]).changes(2, SPLICE),
    reading(splice, &[Fd, OFFSET, Fd, OFFSET, Size, Flags]).changes(2, SPLICE),
    reading(tee, &[Fd, Fd, Size, Flags]).changes(1, copy(0, None, None)),
    writing(vmsplice, &[Fd, Out(Output::SplicedVectors), Unsigned, Flags]),
    call(ftruncate, &[Fd, Long]).changes(0, FileChange::Size),
    call(fallocate, &[Fd, Flags, Long, Long]).changes(0, FileChange::Range { offset: 2, length: 3 }),

    blocking(fsync, &[Fd]).slow(SlowCall::Flush),
    blocking(fdatasync, &[Fd]).slow(SlowCall::Flush),
    blocking(syncfs, &[Fd]).slow(SlowCall::Flush),
    blocking(sync, &[]).slow(SlowCall::Flush),
    blocking(sync_file_range, &[Fd, Long, Long, Flags]).slow(SlowCall::Flush),
    blocking(flock, &[Fd, Flags]).unless_flag(1, LOCK_NB | LOCK_UN),
    call(readahead, &[Fd, Long, Size]),
    call(fadvise64, &[Fd, Long, Long, Int]),
    call(cachestat, &[Fd, Pointer, out(size_of::<kernel::cachestat>()), Flags]),

    call(close, &[Fd]).descriptor(DescriptorCall::Close),
    call(close_range, &[Unsigned, Unsigned, Flags]).descriptor(DescriptorCall::CloseRange),
    instant(dup, &[Fd]).descriptor(DescriptorCall::Duplicate),
    call(dup2, &[Fd, Fd]).descriptor(DescriptorCall::DuplicateOnto),
    call(dup3, &[Fd, Fd, Flags]).descriptor(DescriptorCall::DuplicateOnto),
    call(fcntl, &[Fd, Command, Pointer]).only(EINVAL, &[FCNTL]),

    instant(pipe, &[out(8)]),
    instant(pipe2, &[out(8), Flags]),
    instant(eventfd, &[Unsigned]),
    instant(eventfd2, &[Unsigned, Flags]),
    instant(memfd_create, &[Text, Flags]),
    instant(inotify_init, &[]),
    instant(inotify_init1, &[Flags]),
    call(inotify_add_watch, &[Fd, Text, Flags]),
    call(inotify_rm_watch, &[Fd, Int]),
    call(fanotify_init, &[Flags, Flags]),
    call(fanotify_mark, &[Fd, Flags, Pointer, Fd, Text]),

    blocking(poll, &[POLL_FDS, Unsigned, Int]).unless_zero(2).within(Milliseconds(2)),
    blocking(ppoll, &[POLL_FDS, Unsigned, TIME_LEFT, Pointer, Size]),
    blocking(select, &[Int, FD_SET, FD_SET, FD_SET, TIME_LEFT]),
    blocking(pselect6, &[Int, FD_SET, FD_SET, FD_SET, TIME_LEFT, Pointer]),
    instant(epoll_create, &[Int]),
    instant(epoll_create1, &[Flags]),
    call(epoll_ctl, &[Fd, Int, Fd, Pointer]),
    reading(epoll_wait, &[Fd, EVENTS, Int, Int]).unless_zero(3).within(Milliseconds(3)),
    reading(epoll_pwait, &[Fd, EVENTS, Int, Int, Pointer, Size]).unless_zero(3).within(Milliseconds(3)),
    reading(epoll_pwait2, &[Fd, EVENTS, Int, Pointer, Pointer, Size]).within(Timespec(3)),
    absent(epoll_ctl_old),
    absent(epoll_wait_old),
];

#[rustfmt::skip]
const FCNTL: Choice = choice!(1 {
    F_GETFD | F_GETFL | F_GETOWN | F_GETSIG | F_GETLEASE | F_GETPIPE_SZ | F_GET_SEALS | F_CREATED_QUERY => instant(fcntl, &[Fd, Command]),
    F_SETFD | F_SETFL | F_NOTIFY | F_ADD_SEALS => call(fcntl, &[Fd, Command, Flags]),
    F_DUPFD | F_DUPFD_CLOEXEC => instant(fcntl, &[Fd, Command, Int]).descriptor(DescriptorCall::Duplicate),
    F_SETLK | F_OFD_SETLK | F_SETOWN_EX | F_SET_RW_HINT | F_SET_FILE_RW_HINT => call(fcntl, &[Fd, Command, Pointer]),
    F_SETLKW | F_OFD_SETLKW => blocking(fcntl, &[Fd, Command, Pointer]),
    F_GETLK | F_OFD_GETLK => call(fcntl, &[Fd, Command, edit(size_of::<kernel::flock>())]),
    F_SETOWN | F_SETSIG | F_SETLEASE | F_SETPIPE_SZ | F_DUPFD_QUERY => call(fcntl, &[Fd, Command, Int]),
    F_GETOWN_EX | F_GETOWNER_UIDS | F_GET_RW_HINT | F_GET_FILE_RW_HINT => instant(fcntl, &[Fd, Command, out(8)]),
});

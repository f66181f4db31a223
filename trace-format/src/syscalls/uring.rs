//! The part of the `io_uring` interface that the recorder knows, under the kernel's names less `IORING_`.

use zerocopy::{FromBytes, Immutable, IntoBytes};

macro_rules! numbered {
    ($type:ty: $($name:ident = $value:expr),+ $(,)?) => { $(pub const $name: $type = $value;)+ };
}

numbered!(u8:
    OP_NOP = 0, OP_READV = 1, OP_WRITEV = 2, OP_FSYNC = 3, OP_READ_FIXED = 4, OP_WRITE_FIXED = 5,
    OP_POLL_ADD = 6, OP_POLL_REMOVE = 7, OP_SYNC_FILE_RANGE = 8, OP_SENDMSG = 9, OP_RECVMSG = 10,
    OP_TIMEOUT = 11, OP_TIMEOUT_REMOVE = 12, OP_ACCEPT = 13, OP_ASYNC_CANCEL = 14,
    OP_LINK_TIMEOUT = 15, OP_CONNECT = 16, OP_FALLOCATE = 17, OP_OPENAT = 18, OP_CLOSE = 19,
    OP_FILES_UPDATE = 20, OP_STATX = 21, OP_READ = 22, OP_WRITE = 23, OP_FADVISE = 24,
    OP_MADVISE = 25, OP_SEND = 26, OP_RECV = 27, OP_OPENAT2 = 28, OP_EPOLL_CTL = 29, OP_SPLICE = 30,
    OP_PROVIDE_BUFFERS = 31, OP_REMOVE_BUFFERS = 32, OP_TEE = 33, OP_SHUTDOWN = 34,
    OP_RENAMEAT = 35, OP_UNLINKAT = 36, OP_MKDIRAT = 37, OP_SYMLINKAT = 38, OP_LINKAT = 39,
    OP_MSG_RING = 40, OP_FSETXATTR = 41, OP_SETXATTR = 42, OP_FGETXATTR = 43, OP_GETXATTR = 44,
    OP_SOCKET = 45, OP_URING_CMD = 46, OP_SEND_ZC = 47, OP_SENDMSG_ZC = 48, OP_READ_MULTISHOT = 49,
    OP_WAITID = 50, OP_FUTEX_WAITV = 53, OP_FIXED_FD_INSTALL = 54, OP_FTRUNCATE = 55, OP_BIND = 56,
    OP_LISTEN = 57,
);
numbered!(u8:
    IOSQE_FIXED_FILE = 1, IOSQE_IO_DRAIN = 2, IOSQE_IO_LINK = 4, IOSQE_IO_HARDLINK = 8,
    IOSQE_ASYNC = 16, IOSQE_BUFFER_SELECT = 32, IOSQE_CQE_SKIP_SUCCESS = 64,
);
numbered!(u16:
    RECVSEND_POLL_FIRST = 1, RECV_MULTISHOT = 2, RECVSEND_FIXED_BUF = 4, SEND_ZC_REPORT_USAGE = 8,
    ACCEPT_MULTISHOT = 1,
);
numbered!(u32:
    SETUP_SQPOLL = 2, SETUP_SQE128 = 1 << 10, SETUP_CQE32 = 1 << 11, SETUP_NO_MMAP = 1 << 14,
    SETUP_REGISTERED_FD_ONLY = 1 << 15, SETUP_NO_SQARRAY = 1 << 16, SETUP_HYBRID_IOPOLL = 1 << 17,
    FEAT_NATIVE_WORKERS = 1 << 9, FEAT_RECVSEND_BUNDLE = 1 << 14, FEAT_RW_ATTR = 1 << 16,
    FEAT_NO_IOWAIT = 1 << 17,
    ENTER_GETEVENTS = 1, ENTER_SQ_WAKEUP = 2, ENTER_EXT_ARG = 8, ENTER_REGISTERED_RING = 16,
    ENTER_ABS_TIMER = 32, ENTER_EXT_ARG_REG = 64,
    SQ_NEED_WAKEUP = 1, CQE_F_BUFFER = 1, CQE_F_MORE = 2, CQE_F_NOTIF = 8,
    ASYNC_CANCEL_ALL = 1, ASYNC_CANCEL_FD = 2, ASYNC_CANCEL_ANY = 4, ASYNC_CANCEL_USERDATA = 16,
    ASYNC_CANCEL_OP = 32, FILE_INDEX_ALLOC = u32::MAX,
);
numbered!(u32:
    REGISTER_BUFFERS = 0, UNREGISTER_BUFFERS = 1, REGISTER_FILES = 2, UNREGISTER_FILES = 3,
    REGISTER_EVENTFD = 4, UNREGISTER_EVENTFD = 5, REGISTER_FILES_UPDATE = 6,
    REGISTER_EVENTFD_ASYNC = 7, REGISTER_PROBE = 8, REGISTER_PERSONALITY = 9,
    UNREGISTER_PERSONALITY = 10, REGISTER_ENABLE_RINGS = 12, REGISTER_FILES2 = 13,
    REGISTER_FILES_UPDATE2 = 14, REGISTER_BUFFERS2 = 15, REGISTER_BUFFERS_UPDATE = 16,
    REGISTER_IOWQ_AFF = 17, UNREGISTER_IOWQ_AFF = 18, REGISTER_IOWQ_MAX_WORKERS = 19,
    REGISTER_RING_FDS = 20, UNREGISTER_RING_FDS = 21, REGISTER_PBUF_RING = 22,
    UNREGISTER_PBUF_RING = 23, REGISTER_SYNC_CANCEL = 24, REGISTER_FILE_ALLOC_RANGE = 25,
    REGISTER_PBUF_STATUS = 26, REGISTER_NAPI = 27, UNREGISTER_NAPI = 28, REGISTER_CLOCK = 29,
    REGISTER_USE_REGISTERED_RING = 1 << 31,
);
pub const OFF_SQES: u64 = 0x1000_0000;

/// What a [`Completion`](crate::Completion) adds to the index of a registered file, to make it a descriptor.
pub const REGISTERED_FILE: u64 = 1 << 30;

/// The opcodes that write no memory, change no file's contents and close no descriptor.
#[rustfmt::skip]
const INERT: &[u8] = &[
    OP_NOP, OP_FSYNC, OP_POLL_ADD, OP_POLL_REMOVE, OP_SYNC_FILE_RANGE, OP_TIMEOUT, OP_TIMEOUT_REMOVE,
    OP_LINK_TIMEOUT, OP_FADVISE, OP_EPOLL_CTL, OP_REMOVE_BUFFERS, OP_SHUTDOWN, OP_RENAMEAT, OP_UNLINKAT,
    OP_MKDIRAT, OP_SYMLINKAT, OP_LINKAT, OP_FSETXATTR, OP_SETXATTR, OP_FIXED_FD_INSTALL, OP_LISTEN,
];

pub fn is_supported(opcode: u8) -> bool {
    !matches!(opcode, OP_MADVISE | OP_URING_CMD | OP_WAITID..=OP_FUTEX_WAITV) && opcode <= OP_LISTEN
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Sqe {
    pub opcode: u8,
    pub flags: u8,
    pub ioprio: u16,
    pub fd: u32,
    /// Also `addr2`.
    pub off: u64,
    pub addr: u64,
    pub len: u32,
    pub op_flags: u32,
    pub user_data: u64,
    /// Also `buf_group`.
    pub buf_index: u16,
    pub personality: u16,
    pub file_index: u32,
    pub addr3: u64,
    pub attr_type_mask: u64,
}

impl Sqe {
    pub fn has(&self, flags: u8) -> bool {
        self.flags & flags != 0
    }

    pub fn is_inert(&self) -> bool {
        INERT.contains(&self.opcode)
    }

    /// Its file, as a [`Completion`](crate::Completion) names it.
    pub fn descriptor(&self) -> u64 {
        u64::from(self.fd) + if self.has(IOSQE_FIXED_FILE) { REGISTERED_FILE } else { 0 }
    }

    /// For a transfer of data, the syscall that does the same and that call's fourth argument.
    pub fn transfer(&self) -> Option<(Transfer, u64)> {
        Some(match self.opcode {
            OP_READ | OP_READV | OP_READ_FIXED | OP_READ_MULTISHOT => (Transfer::Read, self.off),
            OP_WRITE | OP_WRITEV | OP_WRITE_FIXED => (Transfer::Write, self.off),
            OP_RECV | OP_RECVMSG => (Transfer::Receive, self.op_flags.into()),
            OP_SEND | OP_SENDMSG | OP_SEND_ZC | OP_SENDMSG_ZC => {
                (Transfer::Send, self.op_flags.into())
            }
            _ => return None,
        })
    }
}

/// Each is the number of its syscall.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub enum Transfer {
    Read = linux_raw_sys::general::__NR_pread64,
    Write = linux_raw_sys::general::__NR_pwrite64,
    Receive = linux_raw_sys::general::__NR_recvfrom,
    Send = linux_raw_sys::general::__NR_sendto,
}

impl Transfer {
    pub fn of_call(number: u32) -> Option<Self> {
        [Self::Read, Self::Write, Self::Receive, Self::Send]
            .into_iter()
            .find(|it| *it as u32 == number)
    }

    pub fn fills_memory(self) -> bool {
        matches!(self, Self::Read | Self::Receive)
    }
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Cqe {
    pub user_data: u64,
    pub res: i32,
    pub flags: u32,
}

/// `io_uring_params`. From `sq_head` on, these are offsets in the mapping of the rings.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Params {
    pub sq_entries: u32,
    pub cq_entries: u32,
    pub flags: u32,
    sq_thread: [u32; 2],
    pub features: u32,
    wq_fd: [u32; 4],
    pub sq_head: u32,
    pub sq_tail: u32,
    sq_sizes: [u32; 2],
    pub sq_flags: u32,
    pub sq_dropped: u32,
    pub sq_array: u32,
    sq_rest: [u32; 3],
    pub cq_head: u32,
    pub cq_tail: u32,
    cq_sizes: [u32; 2],
    pub cq_overflow: u32,
    pub cqes: u32,
    cq_rest: [u32; 4],
}

impl Params {
    pub fn has(&self, flags: u32) -> bool {
        self.flags & flags != 0
    }

    /// The offset of the entry that holds the position of the submission with this index.
    pub fn array_entry(&self, index: u32) -> Option<u32> {
        let position = index & self.sq_entries.wrapping_sub(1);
        (!self.has(SETUP_NO_SQARRAY)).then(|| self.sq_array.wrapping_add(position.wrapping_mul(4)))
    }

    /// The offset of the completion with this index.
    pub fn cqe(&self, index: u32) -> u32 {
        let position = index & self.cq_entries.wrapping_sub(1);
        self.cqes.wrapping_add(position.wrapping_mul(self.cqe_size()))
    }

    pub fn cqe_size(&self) -> u32 {
        if self.has(SETUP_CQE32) { 32 } else { 16 }
    }

    pub fn sqe_size(&self) -> u32 {
        if self.has(SETUP_SQE128) { 128 } else { 64 }
    }

    /// The flags of the submission ring that the program is shown in place of the kernel's. A polling
    /// thread always seems asleep, so that the program makes a call for what it submits.
    pub fn shown_flags(&self, flags: u32) -> u32 {
        if self.has(SETUP_SQPOLL) { flags | SQ_NEED_WAKEUP } else { flags }
    }
}

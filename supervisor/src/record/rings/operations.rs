//! What each opcode of `io_uring` writes, and so what the kernel gets in place of its entry.

use std::io;
use std::mem::offset_of;
use std::rc::Rc;

use linux_raw_sys::general::{
    __NR_accept4, __NR_bind, __NR_close, __NR_connect, __NR_fgetxattr, __NR_openat, __NR_socket,
    __NR_splice, __NR_statx, FALLOC_FL_KEEP_SIZE, O_TRUNC, PATH_MAX, statx,
};
use linux_raw_sys::net::MSG_TRUNC;
use trace_format::syscalls::uring::*;
use trace_format::{Addr, Span};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::buffers::Buffers;
use super::home::Caller;
use super::registered::Registered;
use super::request::{FileWrite, KnownFile, Payload, Request, Target};
use crate::record::files;

/// The size of a `sockaddr_storage`.
const LONGEST_ADDRESS: u64 = 128;
/// The size of an `io_uring_recvmsg_out`.
const MESSAGE_HEADER: u64 = 16;
/// What `OP_MSG_RING` has in `addr` to send a file, and not just a completion.
const MSG_SEND_FD: u64 = 1;

/// A request of an `io_uring`.
pub struct Operation {
    pub request: Request,
    /// As the program wrote it.
    pub sqe: Sqe,
    /// Its index in the submission ring, and the tag of the first in its chain.
    pub index: u32,
    pub chain: u64,
    /// Whether any completion will show that it is done.
    pub is_heard: bool,
    /// How much comes before the data in a provided buffer.
    pub header: u64,
    /// For a cancellation, how many requests were cancelled apart from it.
    pub also_cancelled: i32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Message {
    name: u64,
    name_length: [u32; 2],
    vectors: [u64; 2],
    control: u64,
    control_length: u64,
    flags: [u32; 2],
}

/// Whether it posts a completion only if it fails.
pub fn is_silent(sqe: &Sqe) -> bool {
    sqe.has(IOSQE_CQE_SKIP_SUCCESS)
        && (sqe.opcode != OP_ACCEPT || sqe.ioprio & ACCEPT_MULTISHOT == 0)
}

pub fn is_linked(sqe: &Sqe) -> bool {
    sqe.has(IOSQE_IO_LINK | IOSQE_IO_HARDLINK)
}

/// Why an entry cannot be recorded, if that is so. `is_heard` says that a completion will show it done.
pub fn objection(sqe: &Sqe, is_heard: bool) -> Option<&'static str> {
    let transfer = sqe.transfer().map(|(transfer, _)| transfer);
    let writes_memory = transfer.is_some_and(Transfer::fills_memory)
        || matches!(sqe.opcode, OP_STATX | OP_GETXATTR | OP_FGETXATTR)
        || sqe.opcode == OP_ACCEPT && sqe.addr != 0;
    let has_unknown_flags = match transfer {
        Some(Transfer::Receive) => sqe.ioprio & !(RECVSEND_POLL_FIRST | RECV_MULTISHOT) != 0,
        Some(Transfer::Send) => {
            sqe.ioprio & !(RECVSEND_POLL_FIRST | RECVSEND_FIXED_BUF | SEND_ZC_REPORT_USAGE) != 0
        }
        Some(Transfer::Read | Transfer::Write) => sqe.attr_type_mask != 0,
        None => {
            sqe.opcode == OP_MSG_RING && sqe.addr == MSG_SEND_FD
                || sqe.opcode == OP_FILES_UPDATE && sqe.off as u32 == FILE_INDEX_ALLOC
        }
    };
    if !is_supported(sqe.opcode) {
        Some("")
    } else if has_unknown_flags || sqe.has(IOSQE_BUFFER_SELECT) && transfer == Some(Transfer::Send)
    {
        Some(" in this form")
    } else if is_silent(sqe) && (sqe.has(IOSQE_BUFFER_SELECT) || writes_memory && !is_heard) {
        Some(" with no completion")
    } else {
        None
    }
}

impl Operation {
    pub fn new(request: Request, sqe: Sqe, index: u32, chain: u64) -> Self {
        let mut new =
            Self { request, sqe, index, chain, is_heard: true, header: 0, also_cancelled: 0 };
        if let Some((transfer, last)) = sqe.transfer() {
            new.request.amounts_to(transfer as u32, [sqe.descriptor(), sqe.addr, 0, last]);
        }
        new
    }

    /// Gives the entry for the kernel. `earlier` are the outputs of the requests that it waits for.
    pub fn translate(
        &mut self,
        caller: &mut Caller,
        (registered, buffers): (&mut Registered, &mut Buffers),
        earlier: &[Span],
    ) -> io::Result<Sqe> {
        let (sqe, mut new, request) = (self.sqe, self.sqe, &mut self.request);
        let (fd, buffer, flags) = (sqe.descriptor(), [sqe.addr, sqe.len.into()], sqe.op_flags);
        let is_truncating = matches!(sqe.opcode, OP_RECV | OP_RECVMSG) && flags & MSG_TRUNC != 0;
        request.starts_with_copy = is_linked(&sqe) || is_truncating;
        let target = || target_of(&sqe, registered);
        match sqe.opcode {
            OP_RECVMSG | OP_SENDMSG | OP_SENDMSG_ZC => {
                new.addr = self.add_message(caller, earlier)?
            }
            _ if sqe.has(IOSQE_BUFFER_SELECT) => {}
            OP_READV | OP_WRITEV => new.addr = request.add_vectors(caller, buffer, earlier)?,
            OP_READ_FIXED | OP_WRITE_FIXED
                if !registered
                    .covers(sqe.buf_index, Span { start: Addr(sqe.addr), length: buffer[1] }) =>
            {
                new.addr = 0
            }
            _ if sqe.transfer().is_some() => {
                new.addr = request.add_buffer(caller, buffer, earlier)?;
                // The mirror is not what was registered.
                match sqe.opcode {
                    _ if new.addr == sqe.addr => {}
                    OP_READ_FIXED => (new.opcode, new.buf_index) = (OP_READ, 0),
                    OP_WRITE_FIXED => (new.opcode, new.buf_index) = (OP_WRITE, 0),
                    OP_SEND | OP_SEND_ZC => new.ioprio &= !RECVSEND_FIXED_BUF,
                    _ => {}
                }
            }

            OP_ACCEPT => {
                request.amounts_to(__NR_accept4, [fd, sqe.addr, sqe.off, flags.into()]);
                if sqe.addr != 0 {
                    let room = caller.home.read_value::<u32>(sqe.off).unwrap_or(0);
                    new.addr =
                        request.add_extra(caller, sqe.addr, LONGEST_ADDRESS.min(room.into()))?;
                    new.off = request.add_extra(caller, sqe.off, 4)?;
                }
            }
            OP_CONNECT | OP_BIND => {
                let number = if sqe.opcode == OP_BIND { __NR_bind } else { __NR_connect };
                request.amounts_to(number, [fd, sqe.addr, sqe.off, 0]);
                request.name = vec![0; sqe.off.min(LONGEST_ADDRESS) as usize];
                caller.home.read(Addr(sqe.addr), &mut request.name);
            }
            OP_SOCKET => request.amounts_to(__NR_socket, [fd, sqe.off, sqe.len.into(), 0]),
            OP_OPENAT | OP_OPENAT2 => {
                let how = (sqe.opcode == OP_OPENAT2).then(|| caller.home.read_value(sqe.off));
                let [flags, mode] = how.flatten().unwrap_or([flags, sqe.len].map(u64::from));
                request.amounts_to(__NR_openat, [fd, sqe.addr, flags, mode]);
                request.name = read_path(caller, sqe.addr);
                let link = files::link_at(caller.stopped.task(), sqe.fd as i32, &request.name);
                // A linked request may use it before this one is seen to complete.
                if let Some(slot) = self.fixed_slot().filter(|_| is_linked(&sqe)) {
                    registered.set_file(slot, Some(&link), None);
                }
                if flags as u32 & O_TRUNC != 0 {
                    let file = Rc::new(KnownFile { link, ..KnownFile::default() });
                    self.request.write =
                        Some(FileWrite::new(Target::File(file), 0, u64::MAX, Payload::Nothing));
                }
            }
            OP_CLOSE => {
                let slot = sqe.file_index.checked_sub(1).map(|it| REGISTERED_FILE + u64::from(it));
                request.amounts_to(__NR_close, [slot.unwrap_or(fd), 0, 0, 0]);
            }
            OP_STATX => {
                request.amounts_to(__NR_statx, [fd, sqe.addr, flags.into(), sqe.len.into()]);
                request.name = read_path(caller, sqe.addr);
                new.off = request.add_extra(caller, sqe.off, size_of::<statx>() as u64)?;
            }
            OP_GETXATTR | OP_FGETXATTR => {
                request.amounts_to(__NR_fgetxattr, [fd, sqe.addr, sqe.off, sqe.len.into()]);
                new.off = request.add_buffer(caller, [sqe.off, sqe.len.into()], &[])?;
            }

            OP_FTRUNCATE => {
                request.write = Some(FileWrite::new(target(), sqe.off, u64::MAX, Payload::Nothing))
            }
            OP_FALLOCATE => {
                // Only allocating changes no byte. The other modes may move all that follows.
                let length = match sqe.len {
                    0 | FALLOC_FL_KEEP_SIZE => 0,
                    mode if mode & FALLOC_FL_KEEP_SIZE != 0 => sqe.addr,
                    _ => u64::MAX,
                };
                request.write = Some(FileWrite::new(target(), sqe.off, length, Payload::Nothing));
            }
            OP_SPLICE | OP_TEE => {
                request.amounts_to(__NR_splice, [sqe.file_index.into(), 0, fd, 0]);
                request.write =
                    Some(FileWrite::new(target(), sqe.off, sqe.len.into(), Payload::Unseen));
            }
            OP_PROVIDE_BUFFERS => new.addr = buffers.provide(caller, &sqe)?,
            OP_FILES_UPDATE => registered.update_files(caller, sqe.off as u32, sqe.addr, sqe.len),
            _ => {}
        }
        self.note_sending(registered);
        Ok(new)
    }

    /// Notes the file that it writes its data to, if it does so.
    pub fn note_sending(&mut self, registered: &Registered) {
        if self.sqe.transfer().is_none_or(|(transfer, _)| transfer.fills_memory()) {
            return;
        }
        let (target, length) = (target_of(&self.sqe, registered), self.request.length());
        self.request.write = Some(FileWrite::new(target, self.sqe.off, length, Payload::InMemory));
    }

    fn add_message(&mut self, caller: &mut Caller, earlier: &[Span]) -> io::Result<u64> {
        let (sqe, request) = (self.sqe, &mut self.request);
        let Some(mut message) = caller.home.read_value::<Message>(sqe.addr) else { return Ok(0) };
        let is_receiving = sqe.opcode == OP_RECVMSG;
        if is_receiving && sqe.ioprio & RECV_MULTISHOT != 0 {
            // All that it receives goes to the provided buffers.
            let names = u64::from(message.name_length[0]).min(LONGEST_ADDRESS);
            self.header = (MESSAGE_HEADER + names).saturating_add(message.control_length);
            return Ok(sqe.addr);
        }
        if !sqe.has(IOSQE_BUFFER_SELECT) {
            message.vectors[0] = request.add_vectors(caller, message.vectors, earlier)?;
        }
        if is_receiving {
            let names = u64::from(message.name_length[0]).min(LONGEST_ADDRESS);
            message.name = request.add_extra(caller, message.name, names)?;
            let controls = message.control_length.min(i32::MAX as u64);
            message.control = request.add_extra(caller, message.control, controls)?;
            let fields =
                [(offset_of!(Message, name_length), 4), (offset_of!(Message, control_length), 12)];
            let field = |(offset, length)| Span { start: Addr(sqe.addr) + offset as u64, length };
            request.extras.extend(fields.map(field));
        } else if !request.is_relayed {
            return Ok(sqe.addr);
        }
        request.add_structure(caller, sqe.addr, message.as_bytes())
    }

    /// The slot into which it is to put a new file, if the program has chosen one.
    fn fixed_slot(&self) -> Option<u32> {
        self.sqe.file_index.checked_sub(1).filter(|_| self.sqe.file_index != FILE_INDEX_ALLOC)
    }

    /// Follows what it has done to the registered files. Gives the result for its [`Request`].
    pub fn note_files(&self, result: i32, registered: &mut Registered) -> i64 {
        let Self { sqe, request, .. } = self;
        let opens = matches!(sqe.opcode, OP_OPENAT | OP_OPENAT2);
        let uses_slot = opens || matches!(sqe.opcode, OP_ACCEPT | OP_SOCKET | OP_CLOSE);
        if result < 0 || sqe.file_index == 0 || !uses_slot {
            return result.into();
        }
        let slot = self.fixed_slot().unwrap_or(result as u32);
        let task = request.home.task.get().filter(|_| opens);
        let link = task.map(|task| files::link_at(task, sqe.fd as i32, &request.name));
        registered.set_file(slot, link.as_deref(), None);
        if sqe.opcode == OP_CLOSE { 0 } else { (REGISTERED_FILE + u64::from(slot)) as i64 }
    }
}

fn target_of(sqe: &Sqe, registered: &Registered) -> Target {
    if sqe.has(IOSQE_FIXED_FILE) {
        Target::File(registered.file(sqe.fd))
    } else {
        Target::Descriptor(sqe.fd)
    }
}

fn read_path(caller: &Caller, address: u64) -> Vec<u8> {
    let mut path = vec![0; PATH_MAX as usize];
    let length = caller.home.memory.peek(Addr(address), &mut path);
    path.truncate(memchr::memchr(0, &path).unwrap_or(0).min(length));
    path.shrink_to_fit();
    path
}

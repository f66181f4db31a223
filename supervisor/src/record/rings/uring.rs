//! One `io_uring`: the kernel's rings, their shadow, and the requests that are in flight.

use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::errno::ECANCELED;
use rrpage::record::{BoardRing, Flight, TAG};
use rustc_hash::FxHashMap;
use syscalls::Sysno;
use trace_format::syscalls::uring::*;
use trace_format::{Addr, PAGE_SIZE, Span};
use zerocopy::{FromZeros, IntoBytes};

use super::buffers::Buffers;
use super::home::{Caller, Home};
use super::operations::{Operation, is_linked, is_silent, objection};
use super::registered::Registered;
use super::request::{FileWrite, Payload, Request};
use super::shadow::Shadow;
use super::witness::{Viewer, Witness};
use crate::record::failure::refusable;
use crate::record::files::FileId;
use crate::sys::words::Words;

/// No kernel has this opcode, so an entry with it fails as any unknown one does.
const REFUSED: u8 = u8::MAX;
/// The tags of the supervisor's requests count up from here, past any that the fast path uses.
const FIRST_TAG: u64 = TAG | 0x71_9d3b << 32;

pub struct Uring {
    pub file: FileId,
    /// The descriptor that it got when it was set up.
    pub fd: u32,
    pub params: Params,
    real: Words,
    real_sqes: Words,
    /// It has the rings, and then the submission entries.
    pub shadow: Shadow,
    pub registered: Registered,
    pub buffers: Buffers,
    operations: FxHashMap<u64, Operation>,
    next_tag: u64,
    /// How many entries lie past the tail of the kernel's submission ring.
    unreleased: u32,
    /// The operations that the kernel may not have taken yet.
    recent: Vec<u64>,
    /// Any request may have to wait for any earlier one.
    has_drained: bool,
}

/// How a thread names a ring in its calls.
#[derive(Clone, Copy)]
pub struct Handle {
    pub number: u32,
    pub is_registered: bool,
}

/// `io_uring_sync_cancel_reg` starts so too.
#[derive(Clone, Copy)]
pub struct Cancellation {
    pub user_data: u64,
    pub fd: u32,
    pub flags: u32,
    pub opcode: u8,
}

/// The size of the mapping that holds both rings.
pub fn rings_size(params: &Params) -> u32 {
    let array_end = params.array_entry(u32::MAX).map_or(0, |last| last + 4);
    array_end.max(params.cqe(u32::MAX) + params.cqe_size())
}

/// Where a shadow has the submission entries.
pub fn sqes_offset(params: &Params) -> u32 {
    rings_size(params).next_multiple_of(PAGE_SIZE as u32)
}

impl Uring {
    pub fn new(
        file: impl AsFd,
        fd: u32,
        params: Params,
        registered: Registered,
    ) -> io::Result<Self> {
        let (file, sqes_size) = (file.as_fd(), params.sq_entries * params.sqe_size());
        let (status, real) = (rustix::fs::fstat(file)?, Words::map(file, 0, rings_size(&params))?);
        let mut header = vec![0; params.cqes as usize];
        real.read(0, &mut header);
        let size = sqes_offset(&params) + sqes_size.next_multiple_of(PAGE_SIZE as u32);
        let shadow = Shadow::new(size, &header)?;
        shadow.words.set(params.sq_flags, params.shown_flags(0));
        Ok(Self {
            file: FileId { device: status.st_dev, inode: status.st_ino },
            fd,
            params,
            real,
            real_sqes: Words::map(file, OFF_SQES, sqes_size)?,
            shadow,
            registered,
            buffers: Buffers::default(),
            operations: FxHashMap::default(),
            next_tag: FIRST_TAG,
            unreleased: 0,
            recent: Vec::new(),
            has_drained: false,
        })
    }

    /// Copies what the program has submitted to the kernel's ring, short of moving its tail.
    pub fn stage(&mut self, caller: &mut Caller, handle: Handle) -> io::Result<()> {
        let Params { sq_head, sq_tail, sq_entries, .. } = self.params;
        let (head, first) =
            (self.real.get(sq_head), self.real.get(sq_tail).wrapping_add(self.unreleased));
        let waiting = self.shadow.words.get(sq_tail).wrapping_sub(head).min(sq_entries);
        let count = waiting.saturating_sub(first.wrapping_sub(head));
        let entries: Vec<_> = (0..count).map(|it| self.submitted(first.wrapping_add(it))).collect();
        let mut chain = self.next_tag;
        for (later, sqe) in entries.iter().enumerate() {
            let index = first.wrapping_add(later as u32);
            let own = index & (sq_entries - 1);
            if let Some((_, flight)) = self.registered.board().map(|it| it.flight_for(index))
                && flight.is_staging(index)
            {
                flight.is_busy.store(false, Relaxed);
            }
            if let Some(sqe) = sqe {
                let rest = entries[later..]
                    .windows(2)
                    .map_while(|it| it[1].filter(|_| it[0].is_some_and(|it| is_linked(&it))));
                let is_heard = !is_silent(sqe) || rest.into_iter().any(|it| reports(&it));
                let request = Request::new(caller.home, sqe.user_data);
                let sqe = self.translate(
                    caller,
                    handle,
                    Operation::new(request, *sqe, index, chain),
                    is_heard,
                )?;
                self.real_sqes.write(own * self.params.sqe_size(), sqe.as_bytes());
            }
            // The kernel drops an entry whose position is past the end.
            let position = if sqe.is_some() { own } else { u32::MAX };
            self.params.array_entry(index).into_iter().for_each(|it| self.real.set(it, position));
            (self.unreleased, self.next_tag) = (self.unreleased + 1, self.next_tag + 1);
            if !sqe.is_some_and(|it| is_linked(&it)) {
                chain = self.next_tag;
            }
        }
        Ok(())
    }

    fn submitted(&self, index: u32) -> Option<Sqe> {
        let (params, words, mut sqe) = (&self.params, &self.shadow.words, Sqe::new_zeroed());
        let position =
            params.array_entry(index).map_or(index & (params.sq_entries - 1), |it| words.get(it));
        (position < params.sq_entries).then(|| {
            words.read(sqes_offset(params) + position * params.sqe_size(), sqe.as_mut_bytes());
            sqe
        })
    }

    fn translate(
        &mut self,
        caller: &mut Caller,
        handle: Handle,
        mut operation: Operation,
        is_heard: bool,
    ) -> io::Result<Sqe> {
        let (sqe, tag, chain) = (operation.sqe, self.next_tag, operation.chain);
        let (selects, mut new) = (sqe.has(IOSQE_BUFFER_SELECT), sqe);
        let is_foreign = (selects || sqe.opcode == OP_PROVIDE_BUFFERS)
            && !self.buffers.is_open_to(sqe.buf_index, caller.home);
        let objection = objection(&sqe, is_heard).filter(|_| caller.witness.is_some());
        if let Some(how) = objection.or(is_foreign.then_some(" with another process's buffers")) {
            caller.warn_of_refusal(format_args!("io_uring opcode {}{how}", sqe.opcode));
            return Ok(Sqe { opcode: REFUSED, ..sqe });
        }

        let mut needs_tag = selects;
        if caller.witness.is_some() {
            self.has_drained |= sqe.has(IOSQE_IO_DRAIN);
            let earlier = self.awaited_outputs(&sqe, chain);
            new =
                operation.translate(caller, (&mut self.registered, &mut self.buffers), &earlier)?;
            let is_silent_at = |tag| self.operations.get(&tag).is_some_and(|it| is_silent(&it.sqe));
            needs_tag |= operation.request.number.is_some()
                || operation.request.write.is_some()
                || reports(&sqe) && (chain..tag).any(is_silent_at);
            self.note_overwriting(&operation);
        } else if sqe.opcode == OP_PROVIDE_BUFFERS {
            self.buffers.provide(caller, &sqe)?;
        }
        if sqe.opcode == OP_ASYNC_CANCEL {
            let wanted = Cancellation {
                user_data: sqe.addr,
                fd: sqe.fd,
                flags: sqe.op_flags,
                opcode: sqe.len as u8,
            };
            (new.addr, operation.also_cancelled) = self.aim_cancellation(caller, handle, wanted)?;
            needs_tag |= operation.also_cancelled != 0;
        }
        if needs_tag {
            operation.request.write.iter_mut().for_each(|it| it.is_heard = is_heard);
            operation.is_heard = is_heard;
            new.user_data = if is_heard { tag } else { sqe.user_data };
            self.operations.insert(tag, operation);
            self.recent.push(tag);
        }
        Ok(new)
    }

    /// The memory that is written by the requests which this one waits for.
    fn awaited_outputs(&self, sqe: &Sqe, chain: u64) -> Vec<Span> {
        let mut outputs = Vec::new();
        if self.has_drained && sqe.transfer().is_some() {
            self.visit(&mut |_, it| outputs.extend(it.request.outputs()));
        } else if sqe.transfer().is_some() {
            let linked = (chain..self.next_tag).filter_map(|tag| self.operations.get(&tag));
            outputs.extend(linked.flat_map(|it| it.request.outputs()));
        }
        outputs
    }

    /// What an earlier request of the chain sends may be gone from the mirror before it is seen to complete.
    fn note_overwriting(&mut self, later: &Operation) {
        for tag in later.chain..self.next_tag {
            if let Some(Request { is_relayed: true, data, write: Some(write), .. }) =
                self.operations.get_mut(&tag).map(|it| &mut it.request)
                && later.request.outputs().any(|output| data.iter().any(|it| it.overlaps(output)))
            {
                write.payload = Payload::Unseen;
            }
        }
    }

    /// Gives the `user_data` by which the kernel finds what is to be cancelled. That can be only one tag,
    /// so if all with the program's `user_data` are meant, the others are cancelled now and counted.
    pub fn aim_cancellation(
        &self,
        caller: &mut Caller,
        handle: Handle,
        wanted: Cancellation,
    ) -> io::Result<(u64, i32)> {
        let Cancellation { user_data, fd, flags, opcode } = wanted;
        let mut found = Vec::new();
        if flags & ASYNC_CANCEL_ANY == 0
            && (flags & ASYNC_CANCEL_USERDATA != 0
                || flags & (ASYNC_CANCEL_FD | ASYNC_CANCEL_OP) == 0)
        {
            self.visit(&mut |tag, it| {
                let is_meant = it.sqe.user_data == user_data
                    && it.is_heard
                    && (flags & ASYNC_CANCEL_OP == 0 || it.sqe.opcode == opcode);
                found.extend(is_meant.then_some(tag));
            });
        }
        found.sort_unstable();
        let Some(last) = found.pop() else { return Ok((user_data, 0)) };
        if flags & ASYNC_CANCEL_ALL == 0 {
            let is_waiting = |tag: &u64| !self.has_completed(*tag);
            return Ok((found.into_iter().find(is_waiting).unwrap_or(last), 0));
        }
        let command = REGISTER_SYNC_CANCEL
            | if handle.is_registered { REGISTER_USE_REGISTERED_RING } else { 0 };
        let mut count = 0;
        for key in found.into_iter().chain([user_data]) {
            let choice = u64::from(fd) | u64::from(flags) << 32;
            let argument = caller.spare(&|_| [key, choice, 0, 0, opcode.into(), 0, 0, 0])?;
            let args = [handle.number.into(), command.into(), argument, 1];
            count += refusable(caller.stopped.inject(Sysno::io_uring_register, &args))?.unwrap_or(0)
                as i32;
        }
        Ok((last, count))
    }

    /// Shows `visit` each request that is in flight, with its tag.
    fn visit(&self, visit: &mut dyn FnMut(u64, &Operation)) {
        self.operations.iter().for_each(|(tag, operation)| visit(*tag, operation));
        for (tag, flight) in self.registered.board().into_iter().flat_map(BoardRing::busy_flights) {
            if !flight.is_staging(self.real.get(self.params.sq_tail)) {
                visit(tag, &self.operation_of(tag, flight));
            }
        }
    }

    fn operation_of(&self, tag: u64, flight: &Flight) -> Operation {
        let sqe = flight.sqe.get();
        let mut request = Request::new(self.registered.creator(), sqe.user_data);
        request.data.push(Span { start: Addr(sqe.addr), length: sqe.len.into() });
        let mut operation = Operation::new(request, sqe, flight.index.load(Relaxed), tag);
        operation.note_sending(&self.registered);
        operation
    }

    /// The writes to files that the kernel has yet to take.
    pub fn unsubmitted_writes(&mut self) -> Vec<(u64, FileWrite)> {
        // A polling thread may take what is released at any moment, so that has been dealt with.
        let is_polled = self.params.has(SETUP_SQPOLL);
        let first =
            self.real.get(if is_polled { self.params.sq_tail } else { self.params.sq_head });
        let operations = &self.operations;
        self.recent.retain(|tag| operations.get(tag).is_some_and(|it| !precedes(it.index, first)));
        self.recent
            .iter()
            .filter_map(|tag| Some((*tag, operations[tag].request.write.clone()?)))
            .collect()
    }

    pub fn request(&mut self, tag: u64) -> Option<&mut Request> {
        Some(&mut self.operations.get_mut(&tag)?.request)
    }

    /// Lets the kernel have all that is staged. What will never be heard of counts as done.
    pub fn release(&mut self, witness: Option<&dyn Witness>) {
        let tail =
            self.real.get(self.params.sq_tail).wrapping_add(std::mem::take(&mut self.unreleased));
        self.real.set(self.params.sq_tail, tail);
        for tag in self.recent.clone() {
            if self.operations.get(&tag).is_some_and(|it| !it.is_heard) {
                self.finish_silent(tag, witness);
            }
        }
    }

    /// Whether the kernel has finished a request that it has been given, or has not taken it.
    pub fn is_idle(&self, tag: u64) -> bool {
        let head = self.real.get(self.params.sq_head);
        let is_taken = |it: &Operation| self.params.has(SETUP_SQPOLL) || precedes(it.index, head);
        !self.operations.get(&tag).is_some_and(is_taken) || self.has_completed(tag)
    }

    fn has_completed(&self, tag: u64) -> bool {
        let shows_it = |cqe: &Cqe| match self.operations.get(&cqe.user_data) {
            _ if cqe.flags & CQE_F_MORE != 0 => false,
            Some(other) => (other.chain..=cqe.user_data).contains(&tag),
            None => cqe.user_data == tag,
        };
        self.unpublished(self.shadow.words.get(self.params.cq_tail)).any(|(_, cqe)| shows_it(&cqe))
    }

    /// The writes to files that the kernel may be making.
    pub fn writes_under_way(&self, visit: &mut dyn FnMut(&Request)) {
        let tail = self.real.get(self.params.sq_tail);
        self.visit(&mut |tag, it| {
            let is_unreleased = it.index.wrapping_sub(tail) < self.unreleased;
            if it.request.write.is_some() && !is_unreleased && !self.has_completed(tag) {
                visit(&it.request);
            }
        });
    }

    pub fn list_busy(&self, home: &Rc<Home>, busy: &mut Vec<Span>) {
        self.visit(&mut |_, it| it.request.list_busy(home, busy));
        self.buffers.list_busy(home, busy);
    }

    /// Whether the fast path may add to what the kernel has yet to take.
    pub fn is_caught_up(&self) -> bool {
        let Params { sq_head, sq_tail, .. } = self.params;
        let is_taken =
            self.params.has(SETUP_SQPOLL) || self.real.get(sq_head) == self.real.get(sq_tail);
        is_taken && self.unreleased == 0 && !self.has_drained
    }

    /// How many completions the kernel has for the program.
    pub fn ready(&self) -> u32 {
        self.real.get(self.params.cq_tail).wrapping_sub(self.real.get(self.params.cq_head))
    }

    pub fn forward_head(&self) {
        self.real.set(self.params.cq_head, self.shadow.words.get(self.params.cq_head));
    }

    /// The words that the kernel changes, with what the shadow is to show for each. The tail is the last.
    fn kernel_words(&self) -> [(u32, u32); 5] {
        let Params { sq_head, sq_dropped, cq_overflow, sq_flags, cq_tail, .. } = self.params;
        [sq_head, sq_dropped, cq_overflow, sq_flags, cq_tail].map(|offset| {
            match self.real.get(offset) {
                flags if offset == sq_flags => (offset, self.params.shown_flags(flags)),
                value => (offset, value),
            }
        })
    }

    pub fn has_news(&self) -> bool {
        self.kernel_words().iter().any(|(offset, value)| self.shadow.words.get(*offset) != *value)
    }

    fn unpublished(&self, first: u32) -> impl Iterator<Item = (u32, Cqe)> {
        let count =
            self.real.get(self.params.cq_tail).wrapping_sub(first).min(self.params.cq_entries);
        (0..count).map(move |later| {
            let (offset, mut cqe) = (self.params.cqe(first.wrapping_add(later)), Cqe::new_zeroed());
            self.real.read(offset, cqe.as_mut_bytes());
            (offset, cqe)
        })
    }

    /// `own` is the ring's place on the viewer's board, whose fast path may have been stopped halfway.
    pub fn publish(&mut self, viewer: Viewer, own: Option<&BoardRing>) {
        let (Params { cq_tail, cq_entries, .. }, size) = (self.params, self.params.cqe_size());
        let unsettled = own.filter(|it| it.is_unsettled.swap(false, Relaxed));
        let first =
            unsettled.map_or(self.shadow.words.get(cq_tail), |it| it.settled_tail.load(Relaxed));
        let words = self.kernel_words();
        let count = words[4].1.wrapping_sub(first).min(cq_entries);
        let completions: Vec<_> = self.unpublished(first).take(count as usize).collect();
        for (offset, cqe) in &completions {
            let (shown, mut whole) = (self.complete(*cqe, viewer.witness), [0; 32]);
            self.real.read(*offset, &mut whole[..size as usize]);
            whole[..size_of::<Cqe>()].copy_from_slice(shown.as_bytes());
            self.shadow.words.write(*offset, &whole[..size as usize]);
        }
        for run in completions.chunk_by(|a, b| a.0 + size == b.0) {
            self.shadow.log(viewer, run[0].0, run.len() as u32 * size);
        }
        for (offset, value) in words {
            if unsettled.is_some() || self.shadow.words.get(offset) != value {
                self.shadow.set(viewer, offset, value);
            }
        }
    }

    /// Does the work for a completion, and gives what the program is to see of it.
    fn complete(&mut self, cqe: Cqe, witness: Option<&dyn Witness>) -> Cqe {
        let (tag, is_last) = (cqe.user_data, cqe.flags & CQE_F_MORE == 0);
        let flight = self.registered.board().and_then(|it| it.flight_with(tag));
        flight.inspect(|it| it.is_busy.store(false, Relaxed));
        let fast = flight.map(|flight| self.operation_of(tag, flight));
        let Some(operation) = fast.or_else(|| self.operations.remove(&tag)) else { return cqe };
        let (Operation { request, sqe, chain, header, .. }, mut res) = (&operation, cqe.res);
        // Any that came before it in its chain and has said nothing has succeeded.
        for earlier in *chain..tag {
            if self.operations.get(&earlier).is_some_and(|it| is_silent(&it.sqe)) {
                self.finish_silent(earlier, witness);
            }
        }

        if cqe.flags & CQE_F_BUFFER != 0 && sqe.has(IOSQE_BUFFER_SELECT) {
            if let Some(buffer) = self.buffers.take(sqe.buf_index, (cqe.flags >> 16) as u16) {
                let skipped = (*header).min(buffer.length).min(res.max(0) as u64);
                request.home.deliver(Span { length: skipped, ..buffer }, witness);
                let payload = Span::between(buffer.start + skipped, buffer.end());
                let result = request.finish(i64::from(res) - skipped as i64, &[payload], witness);
                res = if result < 0 { result } else { result + skipped as i64 } as i32;
            }
        } else if cqe.flags & CQE_F_NOTIF == 0 {
            let result = operation.note_files(res, &mut self.registered);
            res = match request.finish(result, &request.data, witness) {
                same if same == result => {
                    res.saturating_add(if res < 0 { 0 } else { operation.also_cancelled })
                }
                other => other as i32,
            };
        }

        let shown = Cqe { user_data: request.user_data, res, ..cqe };
        // When a silent request fails, the kernel drops the rest of its chain without a word.
        if is_silent(sqe)
            && !sqe.has(IOSQE_IO_HARDLINK)
            && res != -(ECANCELED as i32)
            && is_linked(sqe)
        {
            self.operations.retain(|later, it| it.chain != *chain || *later < tag);
        }
        if !is_last {
            self.operations.insert(tag, operation);
        }
        shown
    }

    /// For a request that says nothing when it succeeds.
    fn finish_silent(&mut self, tag: u64, witness: Option<&dyn Witness>) {
        if let Some(operation @ Operation { request, .. }) = &self.operations.remove(&tag) {
            let result = operation.note_files(request.length() as i32, &mut self.registered);
            request.finish(result, &request.data, witness);
        }
    }
}

/// Whether its completion can show that the silent requests before it in its chain are done. Polls and
/// timeouts are found by their `user_data`, so they take no tag.
fn reports(sqe: &Sqe) -> bool {
    !is_silent(sqe) && !matches!(sqe.opcode, OP_POLL_ADD | OP_TIMEOUT | OP_LINK_TIMEOUT)
}

fn precedes(index: u32, other: u32) -> bool {
    (index.wrapping_sub(other) as i32) < 0
}

//! Priority-inheriting futexes.
//!
//! The kernel writes such a futex whenever a waiter wakes, while other threads run. So no thread waits
//! for one in the kernel. The supervisor keeps the queues and hands each lock on, by the kernel's rules
//! and always with the baton held. All that needs no waiting, errors included, is left to the kernel.
//!
//! Waiters are served by their real-time priority. No priority is lent, as the threads take turns anyway.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use linux_raw_sys::errno::{EAGAIN, EDEADLK, EFAULT, EINVAL, ETIMEDOUT};
use linux_raw_sys::general::{
    CLOCK_MONOTONIC, CLOCK_REALTIME, FUTEX_CLOCK_REALTIME, FUTEX_CMP_REQUEUE_PI, FUTEX_LOCK_PI,
    FUTEX_OWNER_DIED, FUTEX_PRIVATE_FLAG, FUTEX_TID_MASK, FUTEX_UNLOCK_PI, FUTEX_WAIT_REQUEUE_PI,
    FUTEX_WAITERS,
};
use trace_format::{Addr, Bytes, Event, ObjectId, ThreadId};

use crate::record::call::{Call, restart};
use crate::record::failure::{Failure, Result, refusable};
use crate::record::journal::Journal;
use crate::record::memory::AddressSpaces;
use crate::record::model::{SpaceId, Thread, Threads, Turn};
use crate::record::syscalls::family::{Deadline, Family, Verdict};
use crate::tracee::Task;

/// The field of `/proc/PID/stat` that has the real-time priority, or zero.
const RT_PRIORITY_FIELD: usize = 40;

pub struct PiFutexes {
    threads: Rc<Threads>,
    journal: Rc<Journal>,
    spaces: Rc<AddressSpaces>,
    /// In the order in which they are served.
    waiters: RefCell<Vec<Waiter>>,
}

/// Which futex an address names.
#[derive(Clone, Copy, PartialEq)]
enum Key {
    Private(SpaceId, Addr),
    Shared(ObjectId, u64),
}

struct Waiter {
    thread: Rc<Thread>,
    tid: u32,
    priority: u64,
    lock: Key,
    awaited: Awaited,
}

#[derive(Clone, Copy, PartialEq)]
enum Awaited {
    /// It waits on this condition variable, to be moved to its lock.
    Requeue(Key),
    /// It waits for the lock, which this thread has.
    Owner(ThreadId),
}

pub struct PiFutex(pub Rc<PiFutexes>);

impl Family for PiFutex {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let (thread, command) = (&turn.thread(), command_of(call));
        let Some(word) = read(thread, call.args[0])? else { return Ok(Verdict::Run) };
        let has_clock = call.args[1] as u32 & FUTEX_CLOCK_REALTIME != 0;
        match command {
            // The kernel refuses a clock for these.
            FUTEX_LOCK_PI | FUTEX_UNLOCK_PI | FUTEX_CMP_REQUEUE_PI if has_clock => Ok(Verdict::Run),
            FUTEX_UNLOCK_PI => Ok(self.0.unlock(thread, call, word)?),
            FUTEX_WAIT_REQUEUE_PI => Ok(self.0.await_requeue(thread, call, word)?),
            FUTEX_CMP_REQUEUE_PI => self.0.requeue(thread, call, word),
            _ => self.0.lock(thread, call, word),
        }
    }

    fn amend(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<i64> {
        let thread = turn.thread();
        let Some(waiter) = self.0.take(|it| it.thread.id == thread.id) else { return Ok(result) };
        let was_requeued = command_of(call) == FUTEX_WAIT_REQUEUE_PI
            && matches!(waiter.awaited, Awaited::Owner(_));
        Ok(match result {
            0 => -i64::from(ETIMEDOUT),
            _ if !restart::RESTART_CODES.contains(&result) => result,
            _ if was_requeued => -i64::from(EAGAIN),
            _ => restart::ERESTARTNOINTR,
        })
    }
}

impl PiFutexes {
    pub fn new(threads: Rc<Threads>, journal: Rc<Journal>, spaces: Rc<AddressSpaces>) -> Self {
        Self { threads, journal, spaces, waiters: RefCell::default() }
    }

    /// For a thread that has died or called `exec`. Those that wait for its locks try again.
    pub fn forget(&self, thread: &Thread) {
        let mut waiters = self.waiters.borrow_mut();
        waiters.retain(|it| it.thread.id != thread.id);
        let bereft = waiters.iter().filter(|it| it.awaited == Awaited::Owner(thread.id));
        bereft.for_each(|it| it.thread.interrupt());
    }

    fn lock(&self, thread: &Rc<Thread>, call: &Call, word: u32) -> Result<Verdict> {
        let Some(owner) = self.owner_of(thread, word)? else { return Ok(Verdict::Run) };
        if self.waits_for(owner, thread.id) {
            return Ok(Verdict::fail(EDEADLK));
        }
        if !self.write(thread, call.args[0], word | FUTEX_WAITERS)? {
            return Ok(Verdict::fail(EFAULT));
        }
        Ok(self.sleep(thread, call, call.args[0], Awaited::Owner(owner))?)
    }

    fn unlock(&self, thread: &Thread, call: &Call, word: u32) -> io::Result<Verdict> {
        let lock = self.key(thread, call, call.args[0]);
        if word & FUTEX_TID_MASK != thread.task().tid_in_own_namespace()? {
            return Ok(Verdict::Run);
        }
        let is_next = |it: &Waiter| it.lock == lock && matches!(it.awaited, Awaited::Owner(_));
        let Some(next) = self.take(is_next) else { return Ok(Verdict::Run) };
        self.hand_over(thread, call.args[0], 0, &next)?;
        Ok(Verdict::Return(0))
    }

    fn await_requeue(&self, thread: &Rc<Thread>, call: &Call, word: u32) -> io::Result<Verdict> {
        let [condition, _, expected, _, lock, _] = call.args;
        if condition == lock || word != expected as u32 || read(thread, lock)?.is_none() {
            return Ok(Verdict::Run);
        }
        self.sleep(thread, call, lock, Awaited::Requeue(self.key(thread, call, condition)))
    }

    fn requeue(&self, thread: &Thread, call: &Call, word: u32) -> Result<Verdict> {
        let [condition, _, to_wake, to_move, lock, expected] = call.args;
        let is_valid = to_wake as u32 == 1 && to_move as i32 >= 0 && condition != lock;
        if !is_valid || word != expected as u32 {
            return Ok(Verdict::Run);
        }
        let (awaited, mut count) = (Awaited::Requeue(self.key(thread, call, condition)), 0);
        while count <= i64::from(to_move as i32)
            && let Some(held) = read(thread, lock)?
            && let Some(waiter) = self.take(|it| it.awaited == awaited)
        {
            if waiter.lock != self.key(thread, call, lock) {
                self.queue(waiter);
                return Ok(Verdict::fail(EINVAL));
            }
            if held & FUTEX_TID_MASK == 0 {
                self.hand_over(thread, lock, held & FUTEX_OWNER_DIED, &waiter)?;
            } else if let Some(owner) = self.owner_of(thread, held)? {
                self.write(thread, lock, held | FUTEX_WAITERS)?;
                self.queue(Waiter { awaited: Awaited::Owner(owner), ..waiter });
            } else {
                // Its own attempt at the lock will find out what has become of the owner.
                wake(&waiter.thread, -i64::from(EAGAIN));
            }
            count += 1;
        }
        Ok(if count == 0 { Verdict::Run } else { Verdict::Return(count) })
    }

    /// The recorded thread that has a lock. `None` if it is free, or its owner has died.
    fn owner_of(&self, thread: &Thread, word: u32) -> Result<Option<ThreadId>> {
        let tid @ 1.. = (word & FUTEX_TID_MASK) as i32 else { return Ok(None) };
        let owner = self.threads.known_as(thread, tid)?;
        if owner.is_none() && thread.task().proc().namespace_depth()? <= 1 && !Task(tid).is_zombie()
        {
            return Err(Failure::must_end("it waits for a mutex that an outside process holds"));
        }
        Ok(owner.map(|it| it.id))
    }

    /// Whether `thread` is `other`, or waits for it through any chain of locks.
    fn waits_for(&self, thread: ThreadId, other: ThreadId) -> bool {
        let waiters = self.waiters.borrow();
        let blocker = |id: &ThreadId| match waiters.iter().find(|it| it.thread.id == *id)?.awaited {
            Awaited::Owner(owner) => Some(owner),
            Awaited::Requeue(_) => None,
        };
        std::iter::successors(Some(thread), blocker).take(waiters.len() + 1).any(|id| id == other)
    }

    fn sleep(
        &self,
        thread: &Rc<Thread>,
        call: &Call,
        lock: u64,
        awaited: Awaited,
    ) -> io::Result<Verdict> {
        let (task, lock) = (thread.task(), self.key(thread, call, lock));
        let (tid, priority) = (task.tid_in_own_namespace()?, task.stat_field(RT_PRIORITY_FIELD)?);
        self.queue(Waiter { thread: thread.clone(), tid, priority, lock, awaited });
        let is_real =
            command_of(call) == FUTEX_LOCK_PI || call.args[1] as u32 & FUTEX_CLOCK_REALTIME != 0;
        let (clock, time) = (if is_real { CLOCK_REALTIME } else { CLOCK_MONOTONIC }, call.args[3]);
        Ok(Verdict::Sleep((time != 0).then_some(Deadline { clock, time: Addr(time) })))
    }

    fn queue(&self, waiter: Waiter) {
        let mut waiters = self.waiters.borrow_mut();
        let place = waiters.partition_point(|it| it.priority >= waiter.priority);
        waiters.insert(place, waiter);
    }

    fn take(&self, wanted: impl Fn(&Waiter) -> bool) -> Option<Waiter> {
        self.waiters.borrow_mut().extract_if(.., |it| wanted(it)).next()
    }

    /// Gives `next` the lock that `thread` has at `address`.
    fn hand_over(
        &self,
        thread: &Thread,
        address: u64,
        flags: u32,
        next: &Waiter,
    ) -> io::Result<()> {
        self.write(thread, address, next.tid | FUTEX_WAITERS | flags)?;
        wake(&next.thread, 0);
        for waiter in self.waiters.borrow_mut().iter_mut().filter(|it| it.lock == next.lock) {
            if let Awaited::Owner(owner) = &mut waiter.awaited {
                *owner = next.thread.id;
            }
        }
        Ok(())
    }

    fn key(&self, thread: &Thread, call: &Call, address: u64) -> Key {
        let (space, address) = (thread.space(), Addr(address));
        let may_be_shared = call.args[1] as u32 & FUTEX_PRIVATE_FLAG == 0;
        match self.spaces.views().at(&space, address) {
            Some(view) if may_be_shared && view.writes_through => {
                Key::Shared(view.object.id, view.offset + (address - view.range.start))
            }
            _ => Key::Private(space.id, address),
        }
    }

    /// Says whether the program may write there.
    fn write(&self, thread: &Thread, address: u64, word: u32) -> io::Result<bool> {
        let (address, bytes) = (Addr(address), word.to_ne_bytes());
        let is_written = refusable(thread.task().write(address, &bytes))?.is_ok();
        if is_written {
            self.journal.log(thread, &Event::Write { address, bytes: Bytes(&bytes) });
        }
        Ok(is_written)
    }
}

fn command_of(call: &Call) -> u32 {
    call.args[1] as u32 & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME)
}

/// `None` for an address that the kernel refuses.
fn read(thread: &Thread, address: u64) -> io::Result<Option<u32>> {
    let word = refusable(thread.task().read_value(Addr(address)))?.ok();
    Ok(word.filter(|_| address.is_multiple_of(4)))
}

fn wake(thread: &Thread, result: i64) {
    thread.undo.promise(result);
    thread.interrupt();
}

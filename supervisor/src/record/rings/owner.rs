//! Knows which task has which rings. Both the recorder and the pass-through loop work through this.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::{fs, io};

use rrpage::record::ThreadSlot;
use trace_format::{Span, Stream};

use super::calls::{Progress, RingCall};
use super::client::Client;
use super::home::Caller;
use super::request::{FileWrite, Target};
use super::witness::Witness;
use crate::faults;
use crate::record::call::Call;
use crate::record::files::{self, FileId};
use crate::record::table::Table;
use crate::tracee::{Stopped, Task};

/// Each step counts as one operation, so a failure of the recorder's falls between two of them.
#[derive(Default)]
pub struct Rings {
    users: Table<Task, Rc<User>>,
    clients: RefCell<Vec<Weak<Client>>>,
}

/// A task of an address space that has had rings.
struct User {
    client: Rc<Client>,
    progress: RefCell<Progress>,
}

impl Rings {
    pub fn is_used_by(&self, task: Task) -> bool {
        self.users.get(task).is_some_and(|it| !it.client.is_empty())
    }

    /// One task of each address space that has rings.
    pub fn tasks(&self) -> Vec<Task> {
        self.clients().iter().filter_map(|it| it.home.task.get()).collect()
    }

    fn clients(&self) -> Vec<Rc<Client>> {
        let mut clients = self.clients.borrow_mut();
        clients.retain(|it| it.strong_count() != 0);
        clients.iter().filter_map(Weak::upgrade).filter(|it| !it.is_empty()).collect()
    }

    fn user(&self, task: Task) -> Option<Rc<User>> {
        let user = self.users.get(task)?.clone();
        user.client.home.task.set(Some(task));
        Some(user)
    }

    fn add(&self, tasks: &[Task], client: Rc<Client>) {
        if Rc::weak_count(&client) == 0 {
            self.clients.borrow_mut().push(Rc::downgrade(&client));
        }
        for task in tasks {
            let progress = RefCell::default();
            self.users.set(*task, Rc::new(User { client: client.clone(), progress }));
        }
    }

    pub fn inherit(&self, parent: Task, child: Task, shares_space: bool) -> io::Result<()> {
        let Some(client) = self.users.get(parent).map(|it| it.client.clone()) else {
            return Ok(());
        };
        if self.users.get(child).is_none() {
            let own = if shares_space {
                Some(client)
            } else {
                faults::uncounted(|| client.fork(child))?.map(Rc::new)
            };
            own.into_iter().for_each(|own| self.add(&[child], own));
        }
        Ok(())
    }

    /// For a task that has died or called `exec`.
    pub fn forget(&self, task: Task) {
        let Some(user) = self.users.remove(task) else { return };
        user.progress.borrow_mut().abandon(&user.client);
        if user.client.home.task.get() == Some(task) {
            let is_sharer =
                |other, it: &Rc<User>| Rc::ptr_eq(&it.client, &user.client).then_some(other);
            user.client.home.task.set(self.users.select(is_sharer).pop());
        }
    }

    /// Does `step` for a thread in a call, unless it has no rings.
    fn with_call<T: Default>(
        &self,
        stopped: &mut Stopped,
        witness: Option<&dyn Witness>,
        step: &mut dyn FnMut(RingCall) -> io::Result<T>,
    ) -> io::Result<T> {
        let Some(user) = self.user(stopped.task()) else { return Ok(T::default()) };
        faults::as_one(|| {
            let (client, progress) = (&*user.client, &mut *user.progress.borrow_mut());
            let outcome = step(RingCall {
                caller: Caller { stopped, home: &client.home, witness },
                client,
                progress,
            });
            client.update_board();
            outcome
        })
    }

    /// Comes first for a call that may concern a ring, and again after any wait. It changes the arguments
    /// that the kernel gets, and *stages* any new requests.
    pub fn enter(
        &self,
        stopped: &mut Stopped,
        call: &mut Call,
        witness: Option<&dyn Witness>,
    ) -> io::Result<()> {
        let task = stopped.task();
        if let Some(witness) =
            witness.filter(|_| RingCall::makes_ring(call) && self.users.get(task).is_none())
        {
            self.add(&witness.sharers(), Rc::new(Client::new(task)?));
        }
        self.with_call(stopped, witness, &mut |mut it| it.enter(call))
    }

    /// What the staged requests do to files, with their tags.
    pub fn staged_writes(&self, task: Task) -> Vec<(u64, FileWrite)> {
        self.user(task).map(|it| it.progress.borrow().staged_writes()).unwrap_or_default()
    }

    pub fn note_stream(&self, task: Task, tag: u64, stream: Stream) {
        self.user(task).inspect(|it| it.progress.borrow_mut().note_stream(tag, stream));
    }

    /// Lets the kernel have the staged requests.
    pub fn release(&self, stopped: &mut Stopped, witness: Option<&dyn Witness>) -> io::Result<()> {
        self.with_call(stopped, witness, &mut |it| {
            it.progress.release(witness);
            Ok(())
        })
    }

    /// Has the thread submit them now. The call then only waits, once it has been entered again.
    pub fn submit_early(
        &self,
        stopped: &mut Stopped,
        call: &Call,
        witness: &dyn Witness,
    ) -> io::Result<()> {
        self.with_call(stopped, Some(witness), &mut |mut it| it.submit_early(call))
    }

    /// Whether the kernel is done with these of them. It may wait for a moment.
    pub fn are_idle(&self, stopped: &mut Stopped, call: &Call, tags: &[u64]) -> io::Result<bool> {
        self.with_call(stopped, None, &mut |mut it| it.are_idle(call, tags))
    }

    /// For a thread that was stopped in the fast path, of whose requests the kernel has taken so many.
    pub fn withdraw_fast(&self, task: Task, slot: &ThreadSlot, submitted: i64) {
        self.users.get(task).inspect(|it| it.client.home.board.withdraw(slot, submitted));
    }

    /// Whether a wait has returned with no error, and yet with less than it was waiting for.
    pub fn has_ended_early(&self, task: Task, call: &Call, result: i64) -> bool {
        self.user(task)
            .is_some_and(|it| it.progress.borrow().has_ended_early(task, &it.client, call, result))
    }

    /// Whether [`Self::leave`] has anything to do for the task's call.
    pub fn is_in_call(&self, task: Task) -> bool {
        self.users.get(task).is_some_and(|it| it.progress.borrow().is_in_call())
    }

    /// Comes last, once the kernel has left the call. Gives the result for the program.
    pub fn leave(
        &self,
        stopped: &mut Stopped,
        call: &Call,
        result: i64,
        witness: Option<&dyn Witness>,
    ) -> io::Result<i64> {
        let shown =
            self.with_call(stopped, witness, &mut |mut it| it.leave(call, result).map(Some))?;
        Ok(shown.unwrap_or(result))
    }

    /// For a thread that is about to make any call, and so may find out what the kernel has for it.
    pub fn forward(&self, stopped: &mut Stopped, witness: &dyn Witness) -> io::Result<()> {
        self.with_call(stopped, Some(witness), &mut |RingCall { mut caller, client, .. }| {
            client.forward_heads();
            client.forward_buffers(Some(&mut caller))
        })
    }

    /// For a thread that is about to run the program's code. One that `may_inject` is in no call.
    pub fn publish(
        &self,
        stopped: &mut Stopped,
        may_inject: bool,
        witness: &dyn Witness,
    ) -> io::Result<()> {
        self.with_call(stopped, Some(witness), &mut |RingCall { mut caller, client, .. }| {
            client.drop_views(&|shadow, view| !shadow.is_shown_by(view, witness));
            if may_inject {
                client.home.deliver_board(caller.stopped)?;
                client.unmap_dropped(caller.stopped)?;
                client.forward_buffers(Some(&mut caller))?;
            }
            client.forward_heads();
            client.publish(caller.stopped.task(), Some(witness));
            Ok(())
        })?;
        if self.user(stopped.task()).is_some_and(|it| it.client.needs_trimming()) {
            self.trim(stopped.task());
        }
        Ok(())
    }

    /// Both of those, once the trace has ended. The task may be running.
    pub fn exchange(&self, task: Task) {
        if let Some(User { client, .. }) = self.user(task).as_deref() {
            client.forward_heads();
            // A buffer that is not forwarded is tried again the next time.
            let _ = client.forward_buffers(None);
            client.publish(task, None);
        }
    }

    /// Frees, and so erases, all that requests have left in the task's mirror.
    pub fn trim(&self, task: Task) {
        let Some(user) = self.user(task) else { return };
        let of_sharer = |_, it: &Rc<User>| {
            it.progress.borrow().busy().filter(|_| Rc::ptr_eq(&it.client, &user.client))
        };
        let busy: Vec<Span> = self.users.select(of_sharer);
        user.client.trim(busy);
    }

    pub fn has_news_for(&self, task: Task) -> bool {
        self.users.get(task).is_some_and(|it| it.client.has_news())
    }

    /// Whether the fast path of the task's address space is in the middle of publishing.
    pub fn is_unsettled(&self, task: Task) -> bool {
        self.users.get(task).is_some_and(|it| it.client.is_unsettled())
    }

    /// Whether any request may be changing the file.
    pub fn is_writing_to(&self, file: FileId) -> bool {
        let mut links = Vec::new();
        for client in self.clients() {
            client.writes_under_way(&mut |request| {
                let write = request.write.iter().zip(request.home.task.get());
                links.extend(write.map(|(write, task)| match &write.target {
                    Target::Descriptor(fd) => files::link(task, *fd),
                    Target::File(known) => known.link.clone(),
                }));
            });
        }
        links.dedup();
        links.iter().any(|link| fs::metadata(link).is_ok_and(|it| FileId::of(&it) == file))
    }
}

//! An address space that has rings.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rrpage::record::{Board, BoardRing, RingPlaces};
use syscalls::Sysno;
use trace_format::Span;
use trace_format::syscalls::uring::{OFF_SQES, SETUP_CQE32, SETUP_SQE128};

use super::aio::Context;
use super::home::{Caller, Home};
use super::request::Request;
use super::shadow::Shadow;
use super::uring::{Uring, rings_size, sqes_offset};
use super::witness::{View, Viewer, Witness};
use crate::tracee::{Stopped, Task};

/// How often a mirror's size is looked at.
const TRIM_INTERVAL: Duration = Duration::from_millis(100);

pub type Shared<T> = Rc<RefCell<T>>;

pub struct Client {
    pub home: Rc<Home>,
    urings: RefCell<Vec<Attached>>,
    contexts: RefCell<Vec<Shared<Context>>>,
    dropped: RefCell<Vec<View>>,
    next_trim: Cell<Instant>,
    /// How many of its threads are to get the result of an earlier submission from their next call.
    pub owed_results: Cell<u32>,
}

/// An `io_uring` as one address space has it.
#[derive(Clone)]
struct Attached {
    ring: Shared<Uring>,
    views: Vec<View>,
    /// Its place on the board.
    position: Option<usize>,
}

impl Attached {
    /// The best of its views that start at this offset of the shadow.
    fn view_at(&self, offset: u32) -> Option<View> {
        let views = self.views.iter().filter(|it| it.offset == offset);
        views.max_by_key(|it| (it.is_writable, it.shadow.length)).copied()
    }
}

impl Client {
    pub fn new(task: Task) -> io::Result<Self> {
        let (urings, contexts, dropped, owed_results) = Default::default();
        let (home, next_trim) = (Rc::new(Home::new(task)?), Instant::now().into());
        Ok(Self { home, urings, contexts, dropped, next_trim, owed_results })
    }

    /// A fork inherits the mappings of each `io_uring`, and no context.
    pub fn fork(&self, child: Task) -> io::Result<Option<Self>> {
        let mut urings = self.urings.borrow().clone();
        urings.retain(|it| !it.views.is_empty());
        if urings.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self { urings: urings.into(), ..Self::new(child)? }))
    }

    pub fn is_empty(&self) -> bool {
        self.urings.borrow().is_empty()
            && self.contexts.borrow().is_empty()
            && self.dropped.borrow().is_empty()
    }

    /// A place on the board for a new ring. `is_open` says which of the unmapped ones to keep.
    pub fn make_room(&self, is_open: &dyn Fn(&Uring) -> bool) -> Option<usize> {
        let mut urings = self.urings.borrow_mut();
        urings.retain(|it| !it.views.is_empty() || is_open(&it.ring.borrow()));
        let is_free = |position: &usize| urings.iter().all(|it| it.position != Some(*position));
        let position = (0..Board::RINGS).find(is_free)?;
        self.home.clear_board_ring(position);
        Some(position)
    }

    pub fn add_uring(&self, ring: Uring, position: Option<usize>) {
        self.urings.borrow_mut().push(Attached {
            ring: Rc::new(ring.into()),
            views: Vec::new(),
            position,
        });
    }

    pub fn add_context(&self, context: Context) {
        self.contexts.borrow_mut().push(Rc::new(context.into()));
    }

    pub fn uring(&self, wanted: &dyn Fn(&Uring) -> bool) -> Option<Shared<Uring>> {
        self.urings.borrow().iter().rfind(|it| wanted(&it.ring.borrow())).map(|it| it.ring.clone())
    }

    pub fn context(&self, id: u64) -> Option<Shared<Context>> {
        self.contexts.borrow().iter().find(|it| it.borrow().view.shadow.start.0 == id).cloned()
    }

    /// For a part of `ring` that the kernel has mapped. Gives the view that the program gets in its place.
    pub fn map(
        &self,
        caller: &mut Caller,
        ring: &Shared<Uring>,
        real: Span,
        offset: u64,
        protection: u32,
    ) -> io::Result<View> {
        let offset = if offset == OFF_SQES { sqes_offset(&ring.borrow().params) } else { 0 };
        let view = ring.borrow_mut().shadow.map(caller, "[io_uring]", real, offset, protection)?;
        let mut urings = self.urings.borrow_mut();
        urings
            .iter_mut()
            .filter(|it| Rc::ptr_eq(&it.ring, ring))
            .for_each(|it| it.views.push(view));
        Ok(view)
    }

    /// Lets go of what the program has unmapped.
    pub fn drop_views(&self, is_gone: &dyn Fn(&Shadow, &View) -> bool) {
        let mut gone = self.dropped.borrow_mut();
        self.urings.borrow_mut().retain_mut(|Attached { ring, views, .. }| {
            let was_mapped = !views.is_empty();
            gone.extend(views.extract_if(.., |view| is_gone(&ring.borrow().shadow, view)));
            !was_mapped || !views.is_empty()
        });
        self.contexts.borrow_mut().retain(|it| !is_gone(&it.borrow().shadow, &it.borrow().view));
    }

    /// Unmaps the real rings behind those views. A ring closes only when its last mapping goes.
    pub fn unmap_dropped(&self, stopped: &mut Stopped) -> io::Result<()> {
        self.dropped.take().iter().try_for_each(|view| {
            stopped.inject(Sysno::munmap, &[view.real.0, view.shadow.length]).map(drop)
        })
    }

    pub fn forward_heads(&self) {
        self.urings.borrow().iter().for_each(|it| it.ring.borrow().forward_head());
    }

    /// While recording, this takes a `caller`.
    pub fn forward_buffers(&self, mut caller: Option<&mut Caller>) -> io::Result<()> {
        for attached in self.urings.borrow().iter() {
            attached.ring.borrow_mut().buffers.forward(&self.home, caller.as_deref_mut())?;
        }
        Ok(())
    }

    pub fn has_news(&self) -> bool {
        let has_news = |ring: &Uring| ring.has_news() || ring.buffers.have_grown(&self.home);
        self.urings.borrow().iter().any(|it| it.view_at(0).is_some() && has_news(&it.ring.borrow()))
            || self.contexts.borrow().iter().any(|it| it.borrow().has_news())
    }

    pub fn publish(&self, task: Task, witness: Option<&dyn Witness>) {
        for attached in self.urings.borrow().iter() {
            if let Some(view) = attached.view_at(0) {
                let own = attached.position.map(|it| &self.home.board.rings[it]);
                attached.ring.borrow_mut().publish(Viewer { task, view, witness }, own);
            }
        }
        for context in self.contexts.borrow().iter() {
            let view = context.borrow().view;
            context.borrow_mut().publish(Viewer { task, view, witness });
        }
    }

    pub fn is_unsettled(&self) -> bool {
        self.home.board.rings.iter().any(|it| it.is_unsettled.load(Relaxed))
            || self.home.board.contexts.iter().any(|it| it.is_unsettled.load(Relaxed))
    }

    /// Tells the fast path what it has to watch, and what it may do by itself.
    pub fn update_board(&self) {
        let (board, urings, contexts) =
            (&self.home.board, self.urings.borrow(), self.contexts.borrow());
        let mut needs_supervisor = self.owed_results.get() != 0;
        let used = board.ring_count.swap(0, Relaxed) as usize;
        board.rings.iter().take(used).for_each(|it| it.places.set(RingPlaces::default()));
        let places = contexts.iter().enumerate().map(|(at, it)| (it, board.contexts.get(at)));
        let mut watches: Vec<_> =
            places.filter_map(|(it, place)| it.borrow().describe(place)).collect();
        board.context_count.store(contexts.len() as u32, Relaxed);
        for attached in urings.iter() {
            watches.extend(attached.ring.borrow().buffers.watches(&self.home));
            match attached.position {
                Some(position) => {
                    board.ring_count.fetch_max(position as u32 + 1, Relaxed);
                    self.describe(attached, &board.rings[position]);
                }
                None => needs_supervisor = true,
            }
        }
        needs_supervisor |=
            watches.len() > Board::WATCHES || contexts.iter().any(|it| it.borrow().has_backlog());
        board.watches.iter().zip(&watches).for_each(|(place, watch)| place.set(*watch));
        board.watch_count.store(watches.len() as u32, Relaxed);
        board.needs_supervisor.store(needs_supervisor, Relaxed);
    }

    fn describe(&self, attached: &Attached, entry: &BoardRing) {
        let ring = attached.ring.borrow();
        let (params, Some(rings)) = (ring.params, attached.view_at(0)) else { return };
        let sqes = attached.view_at(sqes_offset(&params));
        let is_whole =
            |view: View, size: u32| view.is_writable && view.shadow.length >= size.into();
        let may_publish = Rc::ptr_eq(ring.registered.creator(), &self.home)
            && !params.has(SETUP_SQE128 | SETUP_CQE32)
            && is_whole(rings, rings_size(&params));
        let has_sqes = sqes.is_some_and(|it| is_whole(it, params.sq_entries * params.sqe_size()));
        entry.params.set(params);
        entry.may_publish.store(may_publish, Relaxed);
        entry.may_submit.store(may_publish && has_sqes && ring.is_caught_up(), Relaxed);
        entry.places.set(RingPlaces {
            shadow: rings.shadow.start.0,
            real: rings.real.0,
            shadow_sqes: sqes.map_or(0, |it| it.shadow.start.0),
            real_sqes: sqes.map_or(0, |it| it.real.0),
        });
    }

    pub fn writes_under_way(&self, visit: &mut dyn FnMut(&Request)) {
        self.urings.borrow().iter().for_each(|it| it.ring.borrow().writes_under_way(visit));
        self.contexts.borrow().iter().for_each(|it| it.borrow().writes_under_way(visit));
    }

    pub fn needs_trimming(&self) -> bool {
        let (now, mirror) = (Instant::now(), &self.home.mirror);
        let is_time = now >= self.next_trim.get();
        if is_time {
            self.next_trim.set(now + TRIM_INTERVAL);
        }
        is_time && mirror.is_large() || mirror.is_short_of_room()
    }

    /// Frees all of the mirror that no request needs. `busy` has what calls need.
    pub fn trim(&self, mut busy: Vec<Span>) {
        self.urings
            .borrow()
            .iter()
            .for_each(|it| it.ring.borrow().list_busy(&self.home, &mut busy));
        self.contexts.borrow().iter().for_each(|it| it.borrow().list_busy(&mut busy));
        if self.home.mirror.is_short_of_room() {
            self.home.board.forget_windows();
        }
        self.home.mirror.trim(busy);
    }
}

//! Checks the baton's protocol with `shuttle`, which runs the real code under many interleavings of
//! its atomic operations. A lost wake-up shows as a deadlock.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use shuttle::scheduler::{DfsScheduler, PctScheduler, RandomScheduler};
use shuttle::sync::atomic::{AtomicBool, AtomicUsize};
use shuttle::sync::{Condvar, Mutex};
use shuttle::{Runner, thread};

#[allow(dead_code, reason = "ranks and turns are no part of the protocol")]
#[path = "../src/record/baton.rs"]
mod baton;

use atomics::AtomicU32;
use baton::{Baton, Holder};

/// The ranks and the flags are no part of the protocol, so they need not multiply the interleavings.
mod atomics {
    use std::sync::atomic;
    pub use std::sync::atomic::{AtomicBool, AtomicU8};
    use std::time::Duration;

    pub type AtomicU32 = Stepped<atomic::AtomicU32>;
    pub type AtomicU64 = Stepped<atomic::AtomicU64>;

    /// Lets another thread go before each operation. Shuttle's own atomics do so afterwards too, which
    /// makes too many interleavings to try them all.
    #[derive(Default)]
    pub struct Stepped<T>(T);

    impl<T> std::ops::Deref for Stepped<T> {
        type Target = T;

        fn deref(&self) -> &T {
            shuttle::thread::sleep(Duration::ZERO);
            &self.0
        }
    }

    impl From<u64> for AtomicU64 {
        fn from(value: u64) -> Self {
            Self(value.into())
        }
    }
}

struct Commons;

impl Commons {
    const THREADS: usize = 128;
}

#[derive(Default)]
struct Member {
    group: AtomicUsize,
    wakeups: AtomicU32,
    futex: (Mutex<()>, Condvar),
}

struct World {
    batons: [Baton; 2],
    is_running: [AtomicBool; 2],
    members: [Member; 3],
}

impl World {
    fn run(bodies: &[fn(&Self, u32)], prepare: fn(&Self)) {
        let (is_running, members) = Default::default();
        let world = Arc::new(Self { batons: [Baton::free(), Baton::free()], is_running, members });
        prepare(&world);
        let start = |(index, body): (u32, &fn(&Self, u32))| {
            let (world, body) = (world.clone(), *body);
            thread::spawn(move || body(&world, index))
        };
        let threads: Vec<_> = (0..).zip(bodies).map(start).collect();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    }

    fn group(&self, thread: u32) -> usize {
        self.members[thread as usize].group.load(SeqCst)
    }

    fn baton(&self, thread: u32) -> &Baton {
        &self.batons[self.group(thread)]
    }

    fn acquire(&self, thread: u32) {
        let Member { wakeups, futex: (lock, queue), .. } = &self.members[thread as usize];
        Baton::acquire(
            || self.baton(thread),
            thread,
            wakeups,
            |seen| {
                let guard = lock.lock().unwrap();
                if wakeups.load(SeqCst) == seen {
                    drop(queue.wait(guard));
                }
            },
        );
    }

    fn wake(&self, thread: Option<u32>) {
        if let Some(Member { wakeups, futex: (lock, queue), .. }) =
            thread.map(|it| &self.members[it as usize])
        {
            wakeups.fetch_add(1, SeqCst);
            let _guard = lock.lock().unwrap();
            queue.notify_one();
        }
    }

    fn run_program_code(&self, thread: u32) {
        let is_running = &self.is_running[self.group(thread)];
        assert!(!is_running.swap(true, SeqCst), "two threads of a group run at once");
        is_running.store(false, SeqCst);
    }

    fn take_turn(&self, thread: u32) {
        self.acquire(thread);
        self.run_program_code(thread);
        self.wake(self.baton(thread).release(thread));
    }

    fn take_two_turns(&self, thread: u32) {
        (0..2).for_each(|_| self.take_turn(thread));
    }

    fn make_short_call(&self, thread: u32) {
        self.acquire(thread);
        self.baton(thread).make_revocable(thread);
        if !self.baton(thread).try_keep(thread) {
            self.acquire(thread);
        }
        self.run_program_code(thread);
        self.wake(self.baton(thread).release(thread));
    }

    fn revoke(&self, _: u32) {
        if let Holder::Revocable(holder) = self.batons[0].holder() {
            self.wake(self.batons[0].revoke(holder));
        }
    }

    /// Thread 0 holds the first baton, and takes thread 1 along into the second group.
    fn merge(&self, thread: u32) {
        self.members[..2].iter().for_each(|member| member.group.store(1, SeqCst));
        self.wake(Some(1));
        self.take_turn(thread);
    }
}

fn sample(bodies: &'static [fn(&World, u32)], prepare: fn(&World)) {
    let test = move || World::run(bodies, prepare);
    Runner::new(RandomScheduler::new_from_seed(1, 5000), Default::default()).run(test);
    Runner::new(PctScheduler::new_from_seed(1, 3, 5000), Default::default()).run(test);
}

#[test]
fn no_interleaving_of_a_release_and_an_arrival_loses_the_wake_up() {
    /// The search must end by itself, or it was not whole.
    const MOST: usize = 100_000;
    let test = || {
        let baton = Arc::new(Baton::free());
        assert!(baton.try_take(0));
        let held = baton.clone();
        let release = thread::spawn(move || held.release(0));
        baton.start_waiting(1);
        let has_it = baton.try_take(1);
        let woken = release.join().unwrap();
        assert!(has_it || woken == Some(1), "the waiter sleeps for ever");
        assert_eq!(baton.holder(), Holder::Firm(1));
    };
    let tried = Runner::new(DfsScheduler::new(Some(MOST), false), Default::default()).run(test);
    assert!((100..MOST).contains(&tried), "{tried} interleavings");
}

#[test]
fn threads_take_turns() {
    sample(&[World::take_two_turns, World::take_two_turns, World::take_two_turns], |_| {});
}

#[test]
fn a_revoked_thread_queues_like_any_other() {
    sample(&[World::make_short_call, World::make_short_call, World::revoke], |_| {});
}

#[test]
fn a_sleeper_follows_its_group_into_another() {
    sample(&[World::merge, World::take_turn, World::take_two_turns], |world| {
        assert!(world.batons[0].try_take(0));
        world.members[2].group.store(1, SeqCst);
    });
}

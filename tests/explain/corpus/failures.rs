//! As failures.c, in Rust.

use std::hint::black_box;
use std::sync::{Barrier, Mutex};
use std::thread;

struct Job {
    id: u64,
    owner: Option<Box<u64>>,
    slot: usize,
    workers: u64,
    result: *const u64,
}

fn job() -> Box<Job> {
    let mut job = Box::new(Job { id: 0, owner: None, slot: 0, workers: 0, result: std::ptr::null() });
    innocent_prepare(black_box(&mut job));
    job
}

#[inline(never)]
fn innocent_prepare(job: &mut Job) {
    (job.owner, job.slot, job.workers, job.result) = (Some(Box::new(7)), 1, 2, &5);
}

#[inline(never)]
fn innocent_touch(job: &mut Job) {
    job.id += 1;
    black_box((job.owner.is_some(), job.slot, job.workers, job.result));
}

#[inline(never)]
fn disown(job: &mut Job) {
    job.owner = None;
}

#[inline(never)]
fn misplace(job: &mut Job) {
    job.slot = 12;
}

#[inline(never)]
fn dismiss(job: &mut Job) {
    job.workers = 0;
}

#[inline(never)]
fn forge(job: &mut Job) {
    job.result = 0x40 as *const u64;
}

#[inline(never)]
fn finish(job: &Job, slots: &[u64]) -> u64 {
    **job.owner.as_ref().unwrap() + slots[job.slot] + job.id / job.workers + unsafe { *job.result }
}

fn run(cause: fn(&mut Job)) {
    let mut job = job();
    cause(black_box(&mut job));
    innocent_touch(black_box(&mut job));
    thread::spawn(move || black_box(finish(black_box(job.as_ref()), black_box(&[1, 2, 3])))).join().unwrap();
}

unsafe impl Send for Job {}

static LOCKS: [Mutex<u8>; 2] = [Mutex::new(0), Mutex::new(0)];
static BOTH_HOLD: Barrier = Barrier::new(2);

#[inline(never)]
fn lock_both(first: usize) {
    let _held = LOCKS[first].lock();
    BOTH_HOLD.wait();
    drop(LOCKS[1 - first].lock());
}

static INDEX: std::sync::RwLock<u8> = std::sync::RwLock::new(0);

#[inline(never)]
fn take_index() {
    std::mem::forget(INDEX.read());
}

#[inline(never)]
fn rebuild_index() {
    std::mem::forget(INDEX.write());
}

fn main() {
    match std::env::args().nth(1).unwrap().as_str() {
        "unwrapped_none" => run(disown),
        "index_out_of_bounds" => run(misplace),
        "zero_divisor" => run(dismiss),
        "raw_pointer" => run(forge),
        "reader_holds" => {
            take_index();
            thread::spawn(|| drop(INDEX.read())).join().unwrap();
            thread::spawn(rebuild_index).join().unwrap();
        }
        "writer_holds" => {
            rebuild_index();
            thread::spawn(take_index).join().unwrap();
        }
        _ => {
            thread::spawn(|| lock_both(1));
            lock_both(0);
        }
    }
}

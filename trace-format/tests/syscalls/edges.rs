//! Bad pointers, other threads, restarts and alignment.

use std::os::unix::net::UnixDatagram;

use backspin_trace_format::syscalls::{Fault, Memory, Plan, Unprepared, describe, prepare, sent};
use backspin_trace_format::{Addr, Span};
use syscalls::Sysno::{self, *};

use crate::harness::{Call, Program, alike, in_place};
use crate::raw::{self, Own, Region, padded, syscall};

const EFAULT: i64 = -(libc::EFAULT as i64);

fn word(address: u64) -> u64 {
    u64::from_le_bytes(raw::read(Span { start: Addr(address), length: 8 }).try_into().unwrap())
}

#[test]
fn what_was_written_before_a_fault_is_reported() {
    let runs = [
        in_place(uname, |p| [p.edge() - 200]),
        in_place(read, |p| [p.pipe(&[1; 500])[0], p.edge() - 200, 500]),
        in_place(readv, |p| [p.pipe(&[1; 500])[0], p.put(&[p.out(), 100, p.edge(), 400]), 2]),
        in_place(recvmsg, |p| {
            let (sender, receiver) = UnixDatagram::pair().unwrap();
            sender.send(&[1; 500]).unwrap();
            [p.keep(receiver), p.put(&[0, 0, p.put(&[p.out(), 100, p.edge(), 400]), 2, 0, 0, 0])]
        }),
    ];
    for run in runs {
        assert!(run.result == EFAULT && run.changed > 0, "{} {}", run.result, run.changed);
    }
}

#[test]
fn null_stays_null() {
    assert_eq!(alike(read, |p| [p.pipe(b"x")[0], 0, 1]).result, EFAULT);
    assert_eq!(alike(readv, |p| [p.pipe(b"x")[0], p.put(&[0_u64, 1]), 1]).result, EFAULT);
    assert_eq!(alike(gettimeofday, |_| [0, 0]).result, 0);
}

#[test]
fn copying_out_to_a_bad_pointer_faults() {
    let p = Program::new();
    for (number, pointer) in [(read, p.edge()), (readv, p.edge() + 4096)] {
        let args = padded(&[0, pointer, 1]);
        let row = describe(number.id() as u32, &args);
        let prepared = prepare(row, &args, Some(p.memory.0), &mut Own, &mut Plan::default());
        assert_eq!(prepared, Err(Unprepared::Fault));
    }

    let buffer = Region::new(4096);
    let call = Call::through_scratch(read, &[p.pipe(b"x")[0], buffer.0.start.0, 1]);
    assert_eq!(syscall(mprotect, &[buffer.0.start.0, 4096, libc::PROT_READ as u64]), 0);
    assert_eq!(call.finish(call.make()), Err(Fault));
}

#[test]
fn a_timeout_may_be_read_only() {
    let p = Program::new();
    let timeout = p.put(&[0_u64, 1000]);
    assert_eq!(syscall(mprotect, &[timeout, 4096, libc::PROT_READ as u64]), 0);
    for prepare in [Call::in_place, Call::through_scratch] {
        let call = prepare(ppoll, &[0, 0, timeout, 0, 8]);
        assert_eq!(call.make(), 0);
        assert_eq!(call.finish(0), Ok(vec![]));
    }
}

#[test]
fn select_may_name_more_descriptors_than_its_sets_hold() {
    let p = Program::new();
    let [set, empty] = [p.edge() - 4096, p.pipe(b"")[0]];
    for prepare in [Call::in_place, Call::through_scratch] {
        Own.write(Addr(set), &[0; 4096]).unwrap();
        Own.write(Addr(set + empty / 8), &[1 << (empty % 8)]).unwrap();
        let call = prepare(select, &[1 << 20, set, 0, 0, p.put(&[0_u64; 2])]);
        assert_eq!(call.make(), 0);
        assert!(call.finish(0).unwrap().contains(&Span { start: Addr(set), length: 4096 }));
        assert_eq!(word(set + empty / 8), 0);
    }
}

#[test]
fn another_thread_may_edit_a_polled_array() {
    let p = Program::new();
    let entry = p.put(&(p.pipe(b"x")[0] | 1 << 32));
    let call = Call::through_scratch(poll, &[entry, 1, 1000]);
    Own.write(Addr(entry), &[0xff; 4]).unwrap();
    call.finish(call.make()).unwrap();
    assert_eq!(word(entry), 0x0001_0001_ffff_ffff);
}

#[test]
fn a_restarted_call_may_change_a_byte_back() {
    let p = Program::new();
    let [reader, writer] = p.pipe(b"");
    let entry = p.put(&(reader | 1 << 32 | 1 << 48));
    let call = Call::through_scratch(poll, &[entry, 1, 0]);
    call.finish(call.make()).unwrap();
    assert_eq!(word(entry) >> 48, 0);
    syscall(write, &[writer, entry, 1]);
    call.finish(call.make()).unwrap();
    assert_eq!(word(entry) >> 48, 1);
}

#[test]
fn a_large_read_is_not_shortened() {
    let p = Program::new();
    let buffer = Region::new(50 << 20);
    let args = padded(&[0, buffer.0.start.0, 50 << 20]);
    let row = describe(read.id() as u32, &args);
    let prepared = prepare(row, &args, Some(p.memory.0), &mut Own, &mut Plan::default());
    assert!(matches!(prepared, Err(Unprepared::NeedsScratch(size)) if size >= 50 << 20));
}

#[test]
fn whole_sectors_keep_their_alignment() {
    let p = Program::new();
    let scratch = Span { start: p.memory.0.start + 24, length: 64 << 10 };
    let pages = Region::new(2 * 4096);
    for buffer in [0, 0x200, 1].map(|offset| pages.0.start.0 + offset) {
        let args = padded(&[0, buffer, 4096]);
        let row = describe(pread64.id() as u32, &args);
        let given = prepare(row, &args, Some(scratch), &mut Own, &mut Plan::default()).unwrap();
        assert_eq!(given[1] % 4096, buffer % 4096);
    }
}

#[test]
fn sent_gives_the_bytes_that_went_out() {
    let gather = |number: Sysno, args: &[u64], result| {
        let (args, mut bytes) = (padded(args), vec![]);
        let row = describe(number.id() as u32, &args);
        sent(row, &args, result, &mut Own, &mut |span| bytes.extend(raw::read(span))).unwrap();
        String::from_utf8(bytes).unwrap()
    };
    let p = Program::new();
    let vectors = p.put(&[p.text("one "), 4, 0, 0, p.text("two three"), 9]);
    for number in [write, pwrite64, sendto] {
        assert_eq!(gather(number, &[1, p.text("one two three"), 13], 7), "one two");
    }
    for number in [writev, pwritev, pwritev2, vmsplice] {
        assert_eq!(gather(number, &[1, vectors, 3], 7), "one two");
    }
    assert_eq!(gather(sendmsg, &[1, p.put(&[0, 0, vectors, 3, 0, 0, 0])], 7), "one two");
    assert_eq!(gather(write, &[1, p.text("one"), 3], EFAULT), "");
}

use std::time::UNIX_EPOCH;

use syscalls::Sysno;
use trace_format::{Addr, Bytes, Call, Event, Exec, ObjectId, ProcessId, Spawn, ThreadId};
use zerocopy::IntoBytes;

use super::{Filter, ReaderLeft, Zone, print};
use crate::trace::{Trace, TraceWriter};

fn trace_of(events: &[Event]) -> Trace {
    let home = tempfile::tempdir().unwrap();
    let mut writer =
        TraceWriter::create(home.path(), &["demo".into()], Default::default()).unwrap();
    events.iter().for_each(|event| writer.append(event));
    writer.finish().unwrap();
    Trace::open(home.path()).unwrap()
}

fn enter(number: i32, args: &[u64]) -> Event<'static> {
    let args = args.iter().copied().collect();
    Event::Enter(Call { number: number as u32, args, resume: Addr(0x1000), digest: 0 })
}

#[test]
fn events_read_well_and_names_stay_text() {
    let process = ProcessId(1);
    let (arguments, auxv) = (Bytes(b"demo\0a b\0"), Bytes(b""));
    let thread = ThreadId(2);
    let trace = trace_of(&[
        Event::Switch(ThreadId(1)),
        Event::Exec(Exec { process, pid: 70, executable: ObjectId(1), arguments, auxv }),
        enter(Sysno::openat.id(), &[-100_i64 as u64, 0x5000, 0x241, 0o644]),
        Event::Return(-2),
        enter(Sysno::ioctl.id(), &[1, 0x5413, 0x6000]),
        Event::Write { address: Addr(0x6000), bytes: Bytes(&[24, 0, 80, 0, 0, 0, 0, 0]) },
        Event::Return(0),
        enter(Sysno::read.id(), &[0, 0x7000, 100]),
        Event::Spawn(Spawn {
            thread,
            tid: 71,
            process,
            pid: 70,
            shares_memory: true,
            rsp: 0,
            fs_base: 0,
        }),
        Event::Switch(thread),
        Event::ThreadName(Bytes(b"\x1b[2J\n\xff")),
        enter(999, &[1]),
        Event::Return(-38),
        Event::Switch(ThreadId(1)),
        Event::Write { address: Addr(0x7000), bytes: Bytes(b"hi\n") },
        Event::Return(3),
        Event::Exit { status: 9 },
        Event::End { early: None },
    ]);
    let mut out = Vec::new();
    print(&trace, &Filter::default(), &mut out).unwrap();
    let expected = r#"
   event     tid         time
              70    exec object 1 with ["demo", "a b"]
       1      70  openat(AT_FDCWD, 0x5000, 0x241, 0644) = -ENOENT
       2      70  ioctl(1, TIOCGWINSZ, 0x6000) = 0
              70    wrote 0x6000: 8 bytes [18005000 00000000]
       3      70  read(0, 0x7000, 100)
              70    new thread 71
              71    named "\x1b[2J\n\xff"
       4      71  syscall_999(0x1) = -ENOSYS
              70    wrote 0x7000: 3 bytes "hi\n"
              70    read of event 3 = 3
              70    killed by SIGKILL
                    end of the recording
"#;
    let time = Zone::of(&trace).unwrap().time_of_day(trace.header().started);
    let out = String::from_utf8(out).unwrap().replace(&format!(" {time}"), "");
    assert_eq!(&out[out.find('\n').unwrap()..], expected);
}

#[test]
fn a_closed_pipe_is_told_from_a_failure() {
    let trace = trace_of(&[Event::End { early: None }]);
    // Unlike a pipe's, this end stays closed while another test's child holds a copy of its peer.
    let (closed, _peer) = std::os::unix::net::UnixStream::pair().unwrap();
    closed.shutdown(std::net::Shutdown::Write).unwrap();
    let full: &mut [u8] = &mut [];
    assert!(print(&trace, &Filter::default(), closed).unwrap_err().is::<ReaderLeft>());
    assert!(!print(&trace, &Filter::default(), full).unwrap_err().is::<ReaderLeft>());
}

#[test]
fn a_reading_of_the_clock_has_its_own_time_though_a_tick_came_before_its_event() {
    let reading = UNIX_EPOCH.elapsed().unwrap();
    let words = [reading.as_secs(), reading.subsec_nanos().into()];
    let trace = trace_of(&[
        enter(Sysno::clock_gettime.id(), &[0, 0x6000]),
        Event::Clock(50_000_000),
        Event::Write { address: Addr(0x6000), bytes: Bytes(words.as_bytes()) },
        Event::End { early: None },
    ]);
    let mut out = Vec::new();
    print(&trace, &Filter::default(), &mut out).unwrap();
    let (out, zone) = (String::from_utf8(out).unwrap(), Zone::of(&trace).unwrap());
    let time = zone.time_of_day(reading.as_nanos() as u64);
    assert!(out.contains(&format!("{time}    wrote 0x6000")), "{out}");
}

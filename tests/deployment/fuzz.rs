//! Mutates traces and gdb's packets at random, and feeds them to the real binary:
//!
//!     cargo test --test end_to_end fuzz -- --ignored --nocapture
//!
//! `FUZZ_SECONDS` is the time for each target. `FUZZ_SEED` is the seed of the first case; a failure
//! names its own, and keeps its sandbox.

use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};
use std::{env, fs, mem, panic, thread};

use fastrand::Rng;
use trace_format::framing::PackedEntry;
use zerocopy::{FromBytes, IntoBytes};

use super::edit;
use super::packing::FIRST_ENTRY;
use crate::harness::{Finished, Run, Sandbox, forge};

/// Runs `case` again and again beside a small recording, in `trace` and `packed`.
fn fuzz(target: &str, case: fn(&Sandbox, &mut Rng)) {
    let setting = |name| env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    let first = setting("FUZZ_SEED").unwrap_or_else(|| fastrand::u32(..).into());
    let end = Instant::now() + Duration::from_secs(setting("FUZZ_SECONDS").unwrap_or(60));
    let sandbox = Sandbox::new();
    sandbox.add_guest("bare", &["-static", "-nostdlib", "-fno-stack-protector"]);
    sandbox.shell("backspin record -o trace ./bare; backspin pack -o packed trace");
    let mut seed = first;
    while Instant::now() < end {
        if panic::catch_unwind(|| case(&sandbox, &mut Rng::with_seed(seed))).is_err() {
            let place = sandbox.path("");
            mem::forget(sandbox);
            panic!("{target}: seed {seed} failed; see {place:?}");
        }
        seed += 1;
    }
    println!("{target}: {} cases from seed {first}", seed - first);
}

fn mutate(bytes: &mut Vec<u8>, random: &mut Rng) {
    for _ in 0..random.u8(1..4) {
        let Some(at) = random.choice(0..bytes.len()) else { return };
        let end = bytes.len().min(at + random.usize(1..12));
        match random.u8(..8) {
            0 => bytes[at..end].fill(0xff),
            1 => bytes[at..end].fill(0),
            2 => drop(bytes.drain(at..end)),
            3 => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
            // The longest number there is, as a varint.
            4 => drop(bytes.splice(at..=at, [0xff; 9].into_iter().chain([1]))),
            5 => bytes[at] = random.u8(..),
            _ => bytes[at] ^= 1 << random.u8(..8),
        }
    }
}

#[track_caller]
fn assert_orderly(finished: &Finished) {
    let is_orderly = [0, 1, 65, 66, 69, 70].contains(&finished.status);
    assert!(is_orderly && !finished.stderr.contains("panicked"), "{finished}");
}

fn use_in_every_way(sandbox: &Sandbox, trace: &str) {
    let _ = fs::remove_file(sandbox.path("again"));
    for command in [&["dump"][..], &["traceinfo"], &["pack", "-o", "again"], &["replay", "-a"]] {
        assert_orderly(&sandbox.backspin(command).arg(trace).run());
    }
}

#[test]
#[ignore = "it runs for as long as it is told to"]
fn the_trace_reader() {
    fuzz("events", |sandbox, random| {
        sandbox.shell("rm -rf case; cp -r trace case");
        edit(sandbox, "case/events", |file| {
            let in_header = random.u8(..6) == 0;
            forge::chunks(file, |number, contents| {
                if (number == 0) == in_header {
                    mutate(contents, random);
                }
            })
        });
        use_in_every_way(sandbox, "case");
    });
}

#[test]
#[ignore = "it runs for as long as it is told to"]
fn the_snapshot_reader() {
    fuzz("snapshots", |sandbox, random| {
        if !sandbox.path("window").exists() {
            sandbox.add_guest("rounds", &["-static"]);
            sandbox.shell("backspin record -o window --keep-last 50ms ./rounds 400");
        }
        sandbox.shell("rm -rf case; cp -r window case");
        let names = sandbox.shell("ls -d case/snapshot-*").stdout;
        let (name, in_landmark) =
            (random.choice(names.lines().collect::<Vec<_>>()), random.u8(..4) == 0);
        edit(sandbox, name.unwrap(), |file| {
            forge::chunks_from(0, file, |number, contents| {
                if (number == 0) == in_landmark {
                    mutate(contents, random);
                }
            })
        });
        use_in_every_way(sandbox, "case");
        assert_orderly(&sandbox.backspin(&["ps", "case"]).run());
    });
}

#[test]
#[ignore = "it runs for as long as it is told to"]
fn the_packed_file() {
    fuzz("packed file", |sandbox, random| {
        let mut file = fs::read(sandbox.path("packed")).unwrap();
        if random.bool() {
            mutate(&mut file, random);
        } else {
            // An entry that lies, under a good checksum.
            let mut lie = file[FIRST_ENTRY..][..size_of::<PackedEntry>()].to_vec();
            mutate(&mut lie, random);
            lie.resize(size_of::<PackedEntry>(), 0);
            let lie = PackedEntry::read_from_bytes(&lie).unwrap();
            let sealed = PackedEntry::new(lie.object, lie.offset.get(), lie.data_length.get());
            sealed.write_to_prefix(&mut file[FIRST_ENTRY..]).unwrap();
        }
        sandbox.write("case", file);
        use_in_every_way(sandbox, "case");
    });
}

const PACKETS: &str = "qSupported:multiprocess+;swbreak+;hwbreak+;exec-events+ ? g p10 Hg0 Hc-1 \
    Hgp1.1 T1 qC qfThreadInfo qsThreadInfo qAttached m401000,40 m0,ffffffffffffffff M401000,1:00 \
    Z0,401000,1 z0,401000,1 Z0,401000,1;X3,220127 Z1,401010,1 Z2,403000,4 z2,403000,4 Z4,403000,8 \
    s c bs bc vCont? vCont;c vCont;s:p1.1;c vCont;r401000,401020 vRun; vKill;1 R00 ! qRcmd,7768656e \
    qRRCmd:when:1 qXfer:features:read:target.xml:0,fff qXfer:auxv:read::0,1000 \
    qXfer:siginfo:read::0,80 qXfer:exec-file:read::0,100 qXfer:libraries-svr4:read::0,1000 \
    qXfer:threads:read::0,1000 vFile:setfs:0 vFile:open:62617265,0,0 vFile:pread:1,100,0 \
    vFile:fstat:1 vFile:close:1 qSymbol:: qGetTLSAddr:1,0,0 QPassSignals:e;14 QCatchSyscalls:1;1 \
    qSearch:memory:401000;1000;ab qCRC:401000,10";

#[test]
#[ignore = "it runs for as long as it is told to"]
fn the_packet_layer() {
    fuzz("gdb packets", |sandbox, random| {
        let packets: Vec<_> = PACKETS.split(' ').collect();
        let mut session = Vec::new();
        for _ in 0..200 {
            let mut body = random.choice(&packets).unwrap().as_bytes().to_vec();
            match (random.u8(..3), random.usize(..body.len())) {
                (0, _) => mutate(&mut body, random),
                (1, at) => drop(body.splice(at..at, vec![b'f'; random.usize(..20)])),
                _ => {}
            }
            let checksum = body.iter().copied().fold(0, u8::wrapping_add);
            session.extend([b"$", &body[..], format!("#{checksum:02x}").as_bytes()].concat());
        }
        mutate(&mut session, random);

        let server = sandbox.backspin(&["replay", "-s", "0", "trace"]).start();
        let announcement = server.wait_for("'\n");
        let (_, address) = announcement.split_once("extended-remote ").unwrap();
        let stream = TcpStream::connect(address.split_once('\'').unwrap().0).unwrap();
        thread::scope(|scope| {
            // The server may hang up first.
            scope.spawn(|| io::copy(&mut &stream, &mut io::sink()));
            scope.spawn(|| {
                (&stream).write_all(&session).and_then(|()| stream.shutdown(Shutdown::Write))
            });
            assert_orderly(&server.finish());
        });
    });
}

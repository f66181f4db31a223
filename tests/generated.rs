//! Seeded programs that mix threads, signals, spins, mappings and syscalls.

use std::fmt::Write;
use std::hint::black_box;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::{env, panic, thread};

use fastrand::Rng;

use crate::harness::Sandbox;

const PARTS: &str = include_str!("guests/mixture.h");

/// An endless program says "ready", and goes on until the file `stop` exists.
fn program(rng: &mut Rng, is_endless: bool) -> String {
    let steps = PARTS.lines().filter_map(|line| line.strip_prefix("#define ")?.split_once("(n)"));
    let steps: Vec<_> = steps.map(|(name, _)| name).collect();
    let mut source = String::from("#include \"mixture.h\"\n");
    let threads = rng.usize(1..=4);
    for thread in 0..threads {
        writeln!(source, "static void *body{thread}(void *unused) {{").unwrap();
        let laps = format!("lap < {}", rng.u32(1..=3));
        let goes_on = if is_endless { "usleep(1000), access(\"stop\", F_OK)" } else { &laps };
        writeln!(source, "for (int lap = 0; {goes_on}; lap++) {{").unwrap();
        for _ in 0..rng.usize(3..10) {
            writeln!(source, "{}({})", rng.choice(&steps).unwrap(), rng.u32(1..1000)).unwrap();
        }
        source += "} report(); return NULL; }\n";
    }
    let flags = rng.choice(["0", "SA_RESTART"]).unwrap();
    let period = rng.choice([0, 300, 2000, 7000]).unwrap();
    writeln!(source, "int main(void) {{ set_up({flags}, {period});").unwrap();
    for thread in 1..threads {
        writeln!(source, "pthread_t thread{thread} = start_thread(body{thread}, NULL);").unwrap();
    }
    if is_endless {
        source += "prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); SAY(\"ready\");\n";
    }
    source += "body0(NULL);\n";
    // The others may also be left to die with the process.
    for thread in (1..threads).filter(|_| rng.u32(..6) != 0) {
        writeln!(source, "join_thread(thread{thread});").unwrap();
    }
    source + "report(); }\n"
}

/// Makes `./mixture`.
pub fn build(sandbox: &Sandbox, rng: &mut Rng, is_endless: bool) {
    sandbox.add_file("guest.h");
    sandbox.add_file("mixture.h");
    sandbox.write("mixture.c", program(rng, is_endless));
    let flags = rng.choice(["-O0", "-O2", "-O2 -static", "-O1 -no-pie"]).unwrap();
    sandbox.shell(&format!("cc -w -pthread {flags} mixture.c -o mixture"));
}

fn record_and_replay(seed: u64, recordings: u64) {
    let (rng, sandbox) = (&mut Rng::with_seed(seed), Sandbox::new());
    build(&sandbox, rng, false);
    for _ in 0..recordings {
        // A thread that dies with its process may leave a child running.
        let mut options = vec!["--checksum", "--wait"];
        options.extend((rng.u32(..4) == 0).then_some("-n"));
        options.extend((rng.u32(..4) == 0).then_some("--dirty-pages=hash"));
        options.extend((rng.u32(..2) == 0).then_some("--snapshot-every=5ms"));
        let recorded = sandbox.record(&options, &["./mixture"]).succeeds();
        assert!(recorded.stderr.is_empty(), "{recorded}");
        sandbox.replay().succeeds().prints_the_same_as(&recorded);
    }
}

type Check<'a> = &'a (dyn Fn(u64) + Sync + panic::RefUnwindSafe);

/// Tries every seed, and then fails with those that failed.
pub fn check_all(seeds: Range<u64>, jobs: usize, check: Check) {
    let next = AtomicU64::new(seeds.start);
    let job = || -> Vec<u64> {
        let taken = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        let fails = |seed: &u64| panic::catch_unwind(|| check(*seed)).is_err();
        taken.take_while(|seed| seeds.contains(seed)).filter(fails).collect()
    };
    let failed: Vec<_> = thread::scope(|scope| {
        let jobs: Vec<_> = (0..jobs).map(|_| scope.spawn(job)).collect();
        jobs.into_iter().flat_map(|job| job.join().unwrap()).collect()
    });
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

#[test]
fn generated_programs_replay() {
    check_all(0..16, 1, &|seed| record_and_replay(seed, 2));
}

/// `SOAK_SEEDS=FIRST..END` chooses other programs.
#[test]
#[ignore = "the soak takes several minutes"]
fn soak() {
    const RECORDINGS_EACH: u64 = 5;
    let (seeds, record) =
        (soak_seeds("1000..1400"), |seed| record_and_replay(seed, RECORDINGS_EACH));
    let done = AtomicBool::new(false);
    let outcome = thread::scope(|scope| {
        scope.spawn(|| while !black_box(&done).load(Relaxed) {});
        let outcome = panic::catch_unwind(|| check_all(seeds.clone(), crowding_jobs(), &record));
        done.store(true, Relaxed);
        outcome
    });
    assert!(outcome.is_ok());
    println!("{} recordings replayed", (seeds.end - seeds.start) * RECORDINGS_EACH);
}

/// Those of `SOAK_SEEDS`, or else the usual ones.
pub fn soak_seeds(usual: &str) -> Range<u64> {
    let seeds = env::var("SOAK_SEEDS").unwrap_or(usual.into());
    let (first, end) = seeds.split_once("..").unwrap();
    first.parse().unwrap()..end.parse().unwrap()
}

/// One more than there are cores.
pub fn crowding_jobs() -> usize {
    thread::available_parallelism().map_or(1, usize::from) + 1
}

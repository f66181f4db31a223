//! Attaches to the soak's generated programs at seeded moments.

use std::time::Duration;

use fastrand::Rng;

use super::{Target, check_outputs};
use crate::generated::{build, check_all, crowding_jobs, soak_seeds};
use crate::harness::{Run, Sandbox};

fn attach_and_replay(seed: u64, attaches: u64) {
    let (rng, sandbox) = (&mut Rng::with_seed(seed), Sandbox::new());
    build(&sandbox, rng, true);
    let target = Target::of(&sandbox, &mut sandbox.command("./mixture"));
    let attach = |_| {
        std::thread::sleep(Duration::from_micros(rng.u64(..20_000)));
        let duration = format!("{}ms", rng.u32(1..30));
        let mut options = vec!["--tree", "--checksum", "--duration", &duration];
        options.extend((rng.u32(..4) == 0).then_some("-n"));
        let recorded = target.command("record", &options).run();
        assert!(
            recorded.status == 0 && recorded.stderr.lines().count() == 1,
            "seed {seed}: {recorded}"
        );
        sandbox.replay().succeeds()
    };
    let replays: Vec<_> = (0..attaches).map(attach).collect();
    check_outputs(&replays, &target.finish());
}

#[test]
fn generated_programs_are_unharmed() {
    check_all(0..2, 1, &|seed| attach_and_replay(seed, 2));
}

/// `SOAK_SEEDS=FIRST..END` chooses other programs.
#[test]
#[ignore = "the soak takes several minutes"]
fn attach_soak() {
    const ATTACHES_EACH: u64 = 10;
    let seeds = soak_seeds("2000..2200");
    let attaches = (seeds.end - seeds.start) * ATTACHES_EACH;
    check_all(seeds, crowding_jobs(), &|seed| attach_and_replay(seed, ATTACHES_EACH));
    println!("{attaches} attaches replayed");
}

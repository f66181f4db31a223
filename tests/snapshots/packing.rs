//! `pack` of a live trace, and of only the end of one.

use super::{Service, figure, replays_the_end};
use crate::deployment::replay;
use crate::harness::Run;

#[test]
fn a_pack_of_a_live_window_is_whole_and_up_to_date() {
    let service = Service::start(&["--keep-last=400ms"]);
    service.await_trimming();
    service.corrupt();
    let packed = service.sandbox.backspin(&["pack", "-o", "packed", "trace"]).run().succeeds();
    assert!(packed.stderr.is_empty(), "{packed}");
    let (sandbox, recorded) = service.stop();
    let replayed = replay(&sandbox, "packed").succeeds().complains_of(&["it was packed while"]);
    assert!(
        recorded.stdout.contains(&replayed.stdout) && replayed.stdout.contains("corrupted"),
        "{replayed}"
    );
    assert!(figure(&sandbox, "packed", "first_event") > 1);
}

#[test]
fn the_end_is_cut_at_a_snapshot_or_by_replaying() {
    for interval in ["20ms", "0"] {
        let service = Service::start(&["--snapshot-every", interval]);
        service.await_snapshots(if interval == "0" { 0 } else { 3 });
        service.running.wait_for("round 40 ");
        let (sandbox, recorded) = service.stop();
        let last = figure(&sandbox, "trace", "events");
        let from = last - 100;
        sandbox.shell(&format!(
            "backspin pack -o whole trace; backspin pack --from {from} -o from whole
             backspin pack --last 30ms -o last trace; backspin pack -o again from"
        ));
        assert_eq!(replay(&sandbox, "whole").succeeds().stdout, recorded.stdout);
        assert_eq!(figure(&sandbox, "whole", "snapshots"), figure(&sandbox, "trace", "snapshots"));
        for pack in ["from", "last", "again"] {
            replays_the_end(&sandbox, pack, &recorded);
            assert_eq!(figure(&sandbox, pack, "events"), last);
        }
        let first = figure(&sandbox, "from", "first_event");
        assert!(
            first == from || interval != "0" && (2..from).contains(&first),
            "{first} for {from}"
        );
        let calls = |trace| {
            let dump =
                sandbox.backspin(&["dump", trace, &format!("{from}-")]).run().succeeds().stdout;
            // The time of day is more exact where the trace has the program's earlier readings.
            let stops = dump.lines().filter(|line| line[..8].trim().parse::<u64>().is_ok());
            stops.map(|line| [&line[..16], &line[30..]].concat()).collect::<Vec<_>>()
        };
        assert_eq!(calls("from"), calls("trace"));
    }
}

//! The corners of the kernel's interface: filters, tracers, and the routes by which memory changes.

use crate::harness::{PATHS, Run, Sandbox, Scenario};

#[test]
fn calls_that_an_outer_filter_refuses_replay_with_or_without_it() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("refusing", &[]);
    sandbox.add_guest("refused", &[]);
    let native = sandbox.shell("./refusing ./refused");
    for options in PATHS {
        let mut record = sandbox.command("./refusing");
        record.args(["backspin", "record"]).args(options).args(["sh", "-c", "./refused"]);
        record.run().succeeds().prints_the_same_as(&native);
        sandbox.replay().succeeds().prints_the_same_as(&native);
        sandbox.shell("./refusing backspin replay -a").prints_the_same_as(&native);
    }
}

#[test]
fn int_0x80_and_the_vsyscall_page() {
    Scenario::guest("legacy_calls").matches_native();
}

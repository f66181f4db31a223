//! A target in namespaces and a root of its own, under Docker's default restrictions.

use std::fs;

use super::{Target, check_outputs, needs_right_to_trace};
use crate::deployment::confined;
use crate::deployment::container::refusals;
use crate::harness::{Run, Sandbox};

/// Its program is deleted once it runs.
fn start(sandbox: &Sandbox) -> Target<'_> {
    sandbox.add_guest("confine", &[]);
    sandbox.add_guest("running", &["-static", "-lm"]);
    sandbox.shell("mkdir -p root/proc root/work; cp running root; ln -s work/stop root/stop");
    sandbox.shell("mkdir root/bin; cp $(command -v busybox) root/bin/true");
    let options: Vec<_> = refusals().chain(["root=root".into()]).collect();
    let mut target = Target::of(sandbox, &mut confined(sandbox, &options, &["/running", "race"]));
    target.wait_until(|| fs::read(sandbox.path("pid")).is_ok_and(|pid| !pid.is_empty()));
    target.pid = fs::read_to_string(sandbox.path("pid")).unwrap();
    fs::remove_file(sandbox.path("root/running")).unwrap();
    target
}

#[test]
fn from_the_host_and_from_a_sidecar() {
    needs_right_to_trace();
    let sandbox = Sandbox::new();
    if sandbox.command("unshare").args(["--user", "--pid", "true"]).run().status != 0 {
        skip!("users may make no namespaces here");
    }
    let target = start(&sandbox);
    target.record(&["--trust-filters", "--duration", "100ms"]);
    let from_host = sandbox.replay().succeeds();

    // It has the container's users and processes, and its own files and network.
    let enter = format!("nsenter --target {} --user --pid --preserve-credentials", target.pid);
    let record = "backspin record --pid 1 --trust-filters --duration 100ms";
    sandbox.shell(&format!("{enter} unshare --mount-proc {record}"));
    let from_sidecar = sandbox.replay().succeeds();

    sandbox.write("root/work/stop", "");
    check_outputs(&[from_host, from_sidecar], &target.finish());
}

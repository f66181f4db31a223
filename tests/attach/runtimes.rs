//! Programs with runtimes of their own. `bench/src/bin/attaching` has more, and attaches more often.

use super::{Target, check_outputs, needs_right_to_trace};
use crate::harness::Sandbox;

#[track_caller]
fn is_unharmed(source: &str, script: &str) {
    needs_right_to_trace();
    let sandbox = Sandbox::new();
    sandbox.add_file(source);
    let target = Target::of(&sandbox, sandbox.command("sh").args(["-ec", script]));
    target.record(&["--tree", "--duration", "100ms"]);
    let finished = target.finish();
    check_outputs(&[sandbox.replay().succeeds()], &finished);
}

#[test]
fn go() {
    is_unharmed("running.go", "go build running.go; exec ./running");
}

#[test]
fn node() {
    is_unharmed("running.js", "exec node running.js");
}

#[test]
fn python_with_openssl_and_subprocesses() {
    is_unharmed("running.py", "exec python3 running.py");
}

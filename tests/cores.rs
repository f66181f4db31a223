//! `record --num-cores`.

use crate::harness::{PATHS, Run, Sandbox};

#[test]
fn the_program_sees_as_many_cpus_as_it_is_told() {
    let sandbox = Sandbox::new();
    for (options, count) in PATHS.into_iter().cycle().zip(["1", "7", "100"]) {
        let options = [options, &["--num-cores", count]].concat();
        let script = "nproc; getconf _NPROCESSORS_ONLN";
        let recorded = sandbox.record(&options, &["sh", "-ec", script]).succeeds();
        assert_eq!(recorded.stdout, format!("{count}\n{count}\n"));
        sandbox.replay().succeeds().prints_the_same_as(&recorded);
    }
}

#[test]
fn it_may_bind_itself_to_a_cpu_that_is_not_there() {
    let command = ["taskset", "-c", "1023", "echo", "bound"];
    assert_eq!(Sandbox::new().record(&["--num-cores=1024"], &command).succeeds().stdout, "bound\n");
}

#[test]
fn no_cpus_are_refused() {
    let refused = Sandbox::new().backspin(&["record", "--num-cores=0", "true"]).run();
    assert!(refused.stderr.contains("1..=1024"), "{refused}");
}

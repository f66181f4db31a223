//! gdb on Redis, Go, CPython and generated code.

use super::{debug, recorded};
use crate::harness::Sandbox;

/// Runs the tutorial's commands. In what it shows them printing, `…` stands for anything.
#[test]
fn the_tutorial() {
    let mut steps: Vec<(&str, Vec<&str>)> = Vec::new();
    let examples = include_str!("../../docs/tutorial.md").lines();
    for line in examples.filter_map(|line| line.strip_prefix("    ")) {
        match line.split_once(' ') {
            Some((prompt @ ("$" | "(gdb)"), command)) => steps.push((prompt, vec![command])),
            _ => steps.last_mut().unwrap().1.extend(line.split('…')),
        }
    }
    let at = |wanted| steps.iter().filter(move |step| step.0 == wanted).map(|step| &step.1[..]);
    let mut shell: Vec<_> = at("$").collect();
    assert_eq!(shell.pop(), Some(&["backspin replay"][..]));

    let sandbox = Sandbox::new();
    sandbox.shell("mkdir examples");
    sandbox.write("examples/slow_module.c", include_str!("../../examples/slow_module.c"));
    let script: String = shell.iter().map(|step| format!("{}\n", step[0])).collect();
    // What a crashed server leaves behind.
    sandbox.shell(r#"python3 -c "import socket as s; s.socket(s.AF_UNIX).bind('redis.sock')""#);
    let session = sandbox.shell(&format!("exec 2>&1\n{script}"));
    let mut expected = shell.iter().flat_map(|step| &step[1..]);
    let rest = expected.try_fold(&*session.stdout, |rest, it| Some(rest.split_once(it)?.1));
    assert!(rest.is_some(), "{session}");
    debug(&sandbox, &at("(gdb)").collect::<Vec<_>>());
}

/// Where the CPU trapped a generated `cpuid`, only the executor can replay the way to it.
#[test]
fn generated_cpuid() {
    debug(
        &recorded("generated_cpuid"),
        &[
            &["break visit_cores"],
            &["continue", "visit_cores"],
            &["break ask"],
            &["continue", "ask ()"],
            &["finish", "Value returned"],
            &["delete 2"],
            &["continue", "spinner: rdrand", "visit_cores"],
            &["print (char *)who", "reader"],
            &["reverse-continue", "visit_cores"],
            &["print (char *)who", "spinner"],
        ],
    );
}

#[test]
fn go() {
    let sandbox = Sandbox::new();
    sandbox.add_file("squares.go");
    sandbox.shell("go build squares.go; backspin record ./squares");
    debug(
        &sandbox,
        &[
            &["break main.square"],
            &["continue", "main.square (n=1"],
            &["continue", "main.square (n=2"],
            &["continue", "main.square (n=3"],
            &["backtrace", "#0  main.square", "#1", "main.main.func", "runtime.goexit"],
            &["reverse-continue", "main.square (n=2"],
            &["reverse-continue", "main.square (n=1"],
        ],
    );
}

#[test]
fn cpython() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "weeks.py",
        "from threading import Thread
def weeks(days): return divmod(days, 7)
for days in 10, 20:
    thread = Thread(target=weeks, args=[days]); thread.start(); thread.join()",
    );
    sandbox.record(&[], &["python3-dbg", "weeks.py"]).succeeds();
    debug(
        &sandbox,
        &[
            &["break builtin_divmod"],
            &["continue", "builtin_divmod"],
            &["continue", "builtin_divmod"],
            &["print args[0]", "= 20"],
            &["backtrace", "#0  builtin_divmod", "_PyEval_EvalFrameDefault", "start_thread"],
            &["reverse-continue", "builtin_divmod"],
            &["print args[0]", "= 10"],
            &["py-bt", "line 2, in weeks", "threading.py"],
        ],
    );
}

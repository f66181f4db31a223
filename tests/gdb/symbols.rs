//! Symbols come from the files as they were recorded.

use super::{debug, debug_with, recorded};
use crate::harness::Sandbox;

/// The library is loaded through a link.
fn recorded_plugin() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.add_guest("plugin", &["-O0", "-shared", "-fPIC", "-DLIBRARY"]);
    sandbox.shell("mv plugin real.so; ln -s real.so link.so");
    sandbox.add_guest("plugin", &["-O0"]);
    sandbox.record(&[], &["./plugin"]).succeeds();
    sandbox
}

const THROUGH_THE_LIBRARY: &[&[&str]] = &[
    &["set breakpoint pending on"],
    &["break triple"],
    &["continue", "triple (number=14)"],
    &["info sharedlibrary", "libc.so", "link.so"],
    &["backtrace", "triple", "main"],
    &["continue", "triple (number=5)"],
    &["print calls", "= 101"],
    &["reverse-continue", "triple (number=14)"],
    &["continue 2", "SIGKILL"],
];

#[test]
fn libraries_are_found_after_they_are_deleted() {
    let sandbox = recorded_plugin();
    sandbox.shell("rm plugin real.so link.so");
    debug(&sandbox, THROUGH_THE_LIBRARY);
    debug_with(&sandbox, &["--serve-files"], THROUGH_THE_LIBRARY);
}

#[test]
fn libraries_are_found_after_they_are_rebuilt() {
    let sandbox = recorded_plugin();
    sandbox.shell("cp /bin/true plugin; cp /bin/false real.so");
    debug(&sandbox, THROUGH_THE_LIBRARY);
}

#[test]
fn separate_debug_info_is_found() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("stepping", &["-O0"]);
    sandbox.shell(
        "objcopy --only-keep-debug stepping stepping.debug
         objcopy --strip-all --add-gnu-debuglink=stepping.debug stepping",
    );
    sandbox.record(&[], &["./stepping"]).exits_with(3);
    debug(&sandbox, &[&["break add"], &["continue", "add (number=1)"]]);
}

#[test]
fn the_server_gives_out_no_other_file() {
    let sandbox = recorded("stepping");
    let source = sandbox.path("stepping.c").display().to_string();
    debug(
        &sandbox,
        &[
            &[&format!("remote get {source} copy"), "No such file"],
            &[&format!("remote put {source} {source}"), "Read-only"],
        ],
    );
}

#[test]
fn backtraces_pass_through_the_vdso() {
    debug(
        &recorded("stepping"),
        &[
            &["tbreak main"],
            &["continue"],
            &["break __vdso_clock_gettime"],
            &["continue", "Breakpoint 2"],
            &["backtrace", "clock_gettime", "main"],
        ],
    );
}

#[test]
fn odd_names_stay_text() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("stepping", &["-O0"]);
    let name = "./it's $(touch x) \"\nshell touch x\n";
    std::fs::rename(sandbox.path("stepping"), sandbox.path(name)).unwrap();
    sandbox.record(&[], &[name]).exits_with(3);
    debug(&sandbox, &[&["break add"], &["continue", "add (number=1)"]]);
    assert!(!sandbox.path("x").exists());
}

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
    let steps: &[&[&str]] = &[&["break add"], &["continue", "add (number=1)"]];
    debug(&sandbox, steps);
    sandbox.shell("rm stepping");
    debug(&sandbox, steps);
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

#[test]
fn libraries_come_and_go_in_both_directions() {
    debug(
        &recorded_plugin(),
        &[
            &["break main"],
            &["continue"],
            &["checkpoint"],
            &["continue", "SIGKILL"],
            &["info sharedlibrary", "!link.so"],
            &["set breakpoint pending on"],
            &["tbreak triple"],
            &["reverse-continue", "triple (number=5)"],
            &["checkpoint"],
            &["reverse-continue", "main ("],
            &["info sharedlibrary", "libc.so", "!link.so"],
            &["restart 2", "triple (number=5)"],
            &["print calls", "= 101"],
            &["restart 1", "main ("],
            &["info sharedlibrary", "libc.so", "!link.so"],
        ],
    );
}

#[test]
fn globals_are_known_back_at_the_start() {
    debug(
        &recorded("stepping"),
        &[&["continue", "SIGKILL"], &["reverse-continue", "No more"], &["print total", "= 0"]],
    );
}

#[test]
fn a_program_that_the_loader_was_given_has_symbols_and_thread_local_variables() {
    let sandbox = recorded_plugin();
    sandbox.record(&[], &["/lib64/ld-linux-x86-64.so.2", "./plugin"]).succeeds();
    sandbox.shell("cp /bin/true plugin; cp /bin/false real.so");
    debug(&sandbox, THROUGH_THE_LIBRARY);
}

#[test]
fn code_that_a_jit_registers_is_known_in_both_directions() {
    let sandbox = Sandbox::new();
    let alone = "-Wl,-Ttext=0x20000000,-e,generated,--build-id=none";
    sandbox.add_guest("registering_jit", &["-O0", "-DGENERATED", "-nostdlib", "-static", alone]);
    sandbox.shell("mv registering_jit generated");
    sandbox.add_guest("registering_jit", &["-O0"]);
    sandbox.record(&[], &["./registering_jit"]).succeeds();
    debug(
        &sandbox,
        &[
            &["set breakpoint pending on"],
            &["break generated"],
            &["continue", "generated (number=1)"],
            &["checkpoint"],
            &["continue 2", "SIGKILL"],
            &["reverse-continue", "generated (number=2)", "!Unable to find"],
            &["reverse-continue", "generated (number=1)", "!Unable to find"],
            &["reverse-continue", "No more"],
            &["info symbol 0x20000000", "No symbol"],
            &["restart 1", "generated (number=1)"],
        ],
    );
}

#[test]
fn a_package_of_split_debug_info_is_found() {
    let sandbox = Sandbox::new();
    ["stepping.c", "guest.h"].iter().for_each(|name| sandbox.add_file(name));
    sandbox.shell(
        "cc -g -gdwarf-4 -gsplit-dwarf -c stepping.c; cc stepping.o -o stepping
         dwp -e stepping -o stepping.dwp; rm stepping.dwo",
    );
    sandbox.record(&[], &["./stepping"]).exits_with(3);
    let steps: &[&[&str]] = &[&["break add"], &["continue", "add (number=1)"]];
    debug(&sandbox, steps);
    sandbox.shell("rm stepping");
    debug(&sandbox, steps);
}

#[test]
fn scripts_beside_a_program_and_a_library_are_loaded() {
    let sandbox = recorded_plugin();
    sandbox.write("plugin-gdb.py", "gdb.set_convenience_variable('of_program', 11)");
    sandbox.write("real.so-gdb.py", "gdb.set_convenience_variable('of_library', 22)");
    let trust = format!("add-auto-load-safe-path {}", sandbox.path("").display());
    let steps: &[&[&str]] =
        &[&["continue"], &["print $of_program", "= 11"], &["print $of_library", "= 22"]];
    debug_with(&sandbox, &["-o", "-iex", "-o", &trust], steps);
    sandbox.shell("cp /bin/true plugin; cp /bin/false real.so");
    debug_with(&sandbox, &["-o", "-iex", "-o", &trust], steps);
    debug(&sandbox, &[&["continue"], &["print $of_program", "= void"]]);
}

#[test]
fn a_source_file_that_was_edited_since_is_warned_of() {
    const WARNING: &str = "Source file is more recent";
    let sandbox = Sandbox::new();
    sandbox.add_guest("stepping", &["-O0"]);
    sandbox.shell("touch -d '1 hour ago' stepping.c");
    sandbox.record(&["-o", "trace"], &["./stepping"]).exits_with(3);
    debug_with(&sandbox, &["trace"], &[&["list add", &format!("!{WARNING}"), "total +="]]);
    // Copies of the trace are made after the edit.
    sandbox.shell(
        "rm stepping; sleep 1.1; touch stepping.c
         cp -r trace copy; backspin pack -o trace.pack trace",
    );
    for trace in ["trace", "copy", "trace.pack"] {
        debug_with(&sandbox, &[trace], &[&["list add", WARNING]]);
    }
}

#[test]
fn a_program_that_is_rebuilt_during_the_session_keeps_its_recorded_symbols() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("stepping", &["-O0"]);
    // gdb is given the original of a program that has a script.
    sandbox.write("stepping-gdb.py", "");
    sandbox.record(&[], &["./stepping"]).exits_with(3);
    debug(
        &sandbox,
        &[
            &["shell rm stepping; cp /bin/true stepping; touch -d tomorrow stepping"],
            &["run"],
            &["break add"],
            &["continue", "add (number=1)"],
        ],
    );
}

fn recorded_plugins(compiler: &str, flag: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    for (name, number) in [("plugin", "-DLIBRARY=100"), ("next", "-DLIBRARY=200")] {
        sandbox.add_guest_built_by(compiler, "plugins", &["-O0", "-shared", "-fPIC", number, flag]);
        sandbox.shell(&format!("mv plugins {name}.so"));
    }
    sandbox.add_guest_built_by(compiler, "plugins", &["-O0"]);
    sandbox.record(&[], &["./plugins"]).succeeds();
    sandbox
}

const INTO_THE_PLUGIN: &[&[&str]] =
    &[&["set breakpoint pending on"], &["break count"], &["continue", "count ()"]];

#[test]
fn libraries_of_one_name_are_told_apart() {
    let steps: &[&[&str]] = &[
        &["continue"],
        &["print own", "= 101"],
        &["checkpoint"],
        &["continue"],
        // The thread has yet to touch the second library's variables.
        &["print own", "Cannot find thread-local storage"],
        &["continue"],
        &["print own", "= 201"],
        &["restart 1", "count ()"],
        &["print own", "= 101"],
    ];
    debug(&recorded_plugins("cc", "-g"), &[INTO_THE_PLUGIN, steps].concat());
}

#[test]
fn thread_local_variables_that_are_there_from_the_load_on_are_found() {
    let steps: &[&[&str]] = &[&["print own", "= 100"], &["continue"], &["print own", "= 101"]];
    for (compiler, flag) in [("cc", "-ftls-model=initial-exec"), ("musl-gcc", "-g")] {
        debug(&recorded_plugins(compiler, flag), &[INTO_THE_PLUGIN, steps].concat());
    }
}

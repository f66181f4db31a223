//! Backspin deletes only what it wrote, keeps recorded data private, and leaves nothing half written.

use std::fs;

use linux_raw_sys::errno::{ENOSPC, EPERM};
use rustix::process::{Signal, kill_process};
use syscalls::Sysno;

use crate::deployment::{confined, refusal};
use crate::harness::{Run, Sandbox};

const DISCARDING: [&[&str]; 2] = [&["--keep-failed"], &["--until-fail", "--max-runs=2"]];

#[test]
fn a_discarded_trace_leaves_the_programs_results() {
    let results = "mkdir -p out/run-1; for name in report run-1/log index events partial-object
        do rm -f out/$name; echo mine > out/$name; done";
    for (options, preparation) in DISCARDING.iter().flat_map(|it| [(it, ":"), (it, "mkdir out")]) {
        let sandbox = Sandbox::new();
        sandbox.shell(preparation);
        sandbox.record(&[options, &["-o", "out"][..]].concat(), &["sh", "-ec", results]).succeeds();
        let left = sandbox.shell("cd out; grep -rL mine .; grep -r mine . | wc -l; ls -A | wc -l");
        assert_eq!(left.stdout, "5\n5\n", "{options:?}");
    }
}

#[test]
fn a_trace_that_takes_the_place_of_a_discarded_one_stays() {
    Sandbox::new().shell(
        "backspin record -o precious true
         backspin record --keep-failed -o out sh -c 'mv out aside; ln -s precious out'
         backspin replay -a precious",
    );
}

#[test]
fn the_trace_of_a_hunt_replaces_none_of_the_programs_results() {
    let sandbox = Sandbox::new();
    let program = ["sh", "-c", "echo mine > out/index; echo it; exit 1"];
    let hunt = sandbox.record(&["--until-fail", "-o", "out"], &program).exits_with(1);
    let replay = hunt.stderr.lines().last().unwrap();
    assert_eq!(sandbox.shell(&format!("cat out/index; {replay} -a")).stdout, "mine\nit\n");
}

#[test]
fn rm_is_not_misled_by_names_or_first_words() {
    let sandbox = Sandbox::new();
    sandbox.shell(
        "backspin record -o trace true; mkdir bare site private notes links
         touch bare/events site/events site/index; ln -s ../trace/events links
         (umask 77; touch private/events; echo contents > private/index)
         echo BACKSPIN is a debugger > notes/events; echo BACKPACK: a tent > list; printf B > b",
    );
    let before = sandbox.shell("find .");
    for name in ["bare", "site", "private", "notes", "links", "list", "b"] {
        assert_ne!(sandbox.backspin(&["rm", name]).run().status, 0, "{name}");
    }
    sandbox.shell("find .").prints_the_same_as(&before);
    sandbox.shell("rm trace/object-*; truncate -s 0 trace/*; backspin rm trace; test ! -e trace");
}

#[test]
fn a_file_with_the_name_of_the_latest_link_stays() {
    let script = "export XDG_DATA_HOME=$PWD; mkdir backspin; echo mine > backspin/latest-trace
        backspin record true; cat backspin/latest-trace";
    assert_eq!(Sandbox::new().shell(script).complains_of(&["not a link"]).stdout, "mine\n");
}

#[test]
fn a_directory_keeps_its_mode_and_recorded_data_is_private_all_the_same() {
    let modes = Sandbox::new().shell(
        "umask 0; mkdir -m 1777 out; backspin record -o out true
         echo older > picture; ln picture other-name; ln -s picture link
         backspin timeline out -o link; test -L link; cat other-name
         find out picture -printf '%y%m\n' | sort -u",
    );
    assert_eq!(modes.stdout, "older\nd1777\nf600\n");
}

#[test]
fn a_timeline_goes_to_a_stream_as_well() {
    let sandbox = Sandbox::new();
    let file = sandbox.shell("backspin record true; backspin timeline -o file; cat file");
    for script in
        ["backspin timeline -o /dev/stdout", "backspin timeline -o /dev/fd/3 3>&1 >&2 | cat"]
    {
        sandbox.shell(script).prints_the_same_as(&file);
    }
}

#[test]
fn a_failed_write_leaves_no_new_file_and_keeps_the_older_one() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("confine", &[]);
    sandbox.shell("backspin record true; mkdir out; echo older > out/picture");
    for words in [["pack", "out/pack"], ["timeline", "out/new"], ["timeline", "out/picture"]] {
        let limited = format!("ulimit -f 0; exec backspin {}", words.join(" -o "));
        sandbox.command("sh").args(["-c", &limited]).run().exits_with(1);
        let full = [refusal(Sysno::fdatasync, ENOSPC)];
        let refused = confined(&sandbox, &full, &["bin/backspin", words[0], "-o", words[1]]).run();
        refused.exits_with(1).complains_of(&["No space"]);
        assert_eq!(sandbox.shell("ls -A out; cat out/picture").stdout, "picture\nolder\n");
    }
}

#[test]
fn a_pack_is_written_where_files_cannot_be_linked() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("confine", &[]);
    sandbox.shell("backspin record true; mkdir out");
    let no_links = [refusal(Sysno::linkat, EPERM)];
    confined(&sandbox, &no_links, &["bin/backspin", "pack", "-o", "out/pack"]).run().succeeds();
    let listed = sandbox.shell("backspin replay -a out/pack; find out -type f -printf '%f %m'");
    assert_eq!(listed.stdout, "pack 600");
}

#[test]
fn an_interrupted_pack_leaves_nothing() {
    let sandbox = Sandbox::new();
    sandbox.shell("backspin record dd if=/dev/urandom of=/dev/null bs=64k count=400; mkdir out");
    for signal in [Signal::TERM, Signal::KILL] {
        let packing = sandbox.backspin(&["pack", "-o", "out/pack"]).start();
        let counts = format!("/proc/{}/io", packing.pid().as_raw_nonzero());
        while fs::read_to_string(&counts).is_ok_and(|counts| counts.contains("wchar: 0\n")) {
            std::thread::yield_now();
        }
        kill_process(packing.pid(), signal).unwrap();
        // On a busy machine, the signal may come too late.
        match packing.finish().status {
            0 => sandbox.shell("backspin replay -a out/pack; rm out/pack; rmdir out; mkdir out"),
            _ => sandbox.shell("rmdir out; mkdir out"),
        };
    }
}

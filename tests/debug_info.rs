//! `pack --debug-info` and `pack --sources`.

use std::fs;

use crate::harness::{Finished, Run, Sandbox};

const MAIN: &str = "int scale(int);\nint main(void) { return scale(14) != 42; /* in main */ }\n";
const LIBRARY: &str = "int scale(int number) {\n    return 3 * number; /* in the library */\n}\n";

/// Builds `project/out/main` and its library, runs `afterwards` there, and records the program.
fn recorded(flags: &str, afterwards: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.shell("mkdir -p project/src project/out");
    sandbox.write("project/src/main.c", MAIN);
    sandbox.write("project/src/scale.c", LIBRARY);
    sandbox.shell(&format!(
        "cd project/out; cc -g {flags} -shared -fPIC ../src/scale.c -o libscale.so
         cc -g {flags} $HOME/project/src/main.c -L. -lscale -Wl,-rpath,$PWD -o $PWD/main
         {afterwards}
         cd; backspin record -o trace project/out/main"
    ));
    sandbox
}

fn pack(sandbox: &Sandbox, options: &str) -> Finished {
    sandbox.shell(&format!("backspin pack -o pack {options} trace"))
}

fn holds(sandbox: &Sandbox, text: &str) -> bool {
    let pack = fs::read(sandbox.path("pack")).unwrap();
    // Each file starts a zstd frame of its own.
    memchr::memmem::find_iter(&pack, &0xfd2f_b528_u32.to_le_bytes()).any(|at| {
        let frame = zstd::Decoder::with_buffer(&pack[at..]).unwrap().single_frame();
        let mut bytes = Vec::new();
        let _ = std::io::Read::read_to_end(&mut { frame }, &mut bytes);
        memchr::memmem::find(&bytes, text.as_bytes()).is_some()
    })
}

/// Removes all but the pack, and checks what gdb shows with each way of reading libraries.
#[track_caller]
fn debugs_with_only_the_pack(sandbox: &Sandbox) {
    sandbox.shell("rm -rf project trace symbols");
    let files = sandbox.shell("find .");
    for option in ["", "--serve-files"] {
        let gdb = sandbox.shell(&format!(
            "backspin replay {option} pack -- -batch -ex 'set breakpoint pending on' -ex 'break scale' \
             -ex continue -ex backtrace -ex up -ex list"
        ));
        let expected = ["#0  scale (number=14)", "/* in the library */", "/* in main */"];
        assert!(expected.iter().all(|it| gdb.stdout.contains(it)), "{gdb}");
        assert!(!gdb.stderr.contains("more recent"), "{gdb}");
    }
    sandbox.shell("find .").prints_the_same_as(&files);
}

#[track_caller]
fn is_found(flags: &str, afterwards: &str) {
    let sandbox = recorded(flags, afterwards);
    let packed = pack(&sandbox, "--debug-info --debug-dir symbols --sources project");
    assert!(!packed.stderr.contains("project"), "{packed}");
    debugs_with_only_the_pack(&sandbox);
}

const BY_LINK: &str = "for file in main libscale.so; do objcopy --only-keep-debug $file $file.debug
    objcopy --strip-all --add-gnu-debuglink=$file.debug $file; done";

#[test]
fn debug_info_by_build_id() {
    let moved = r"for file in main libscale.so; do
        place=~/symbols/.build-id/$(readelf -n $file | sed -n 's|.*Build ID: \(..\)|\1/|p').debug
        mkdir -p $(dirname $place); objcopy --only-keep-debug --compress-debug-sections $file $place
        strip $file; done";
    is_found("-Wl,--build-id", moved);
}

#[test]
fn debug_info_by_debug_link() {
    is_found("-Wl,--build-id=none", BY_LINK);
}

#[test]
fn debug_info_in_dwo_files() {
    is_found("-gsplit-dwarf", "");
    is_found("-gsplit-dwarf -gdwarf-4 -Wl,--build-id", BY_LINK);
}

#[test]
fn debug_info_in_a_dwp_file() {
    is_found("-gsplit-dwarf -gdwarf-4", "dwp -e main; dwp -e libscale.so; rm *.dwo");
}

#[test]
fn sources_are_added_to_a_pack_later_and_win_over_edited_ones() {
    let sandbox = recorded("", BY_LINK);
    sandbox.shell(
        "backspin pack -o first --debug-info trace; rm -r project/out/*
         backspin pack -o second --sources project first; backspin pack -o pack second
         echo edited > project/src/main.c",
    );
    let gdb = sandbox.shell("backspin replay pack -- -batch -ex 'list main'");
    assert!(gdb.stdout.contains("/* in main */"), "{gdb}");
    debugs_with_only_the_pack(&sandbox);
}

#[test]
fn a_pack_neither_runs_its_scripts_nor_writes_where_its_names_lead() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "main.c",
        r#"asm(".section .debug_gdb_scripts, \"MS\", @progbits, 1; .byte 4\n"
               ".asciz \"script\\nopen('ran', 'w')\\n\"; .text");
           int main(void) {}"#,
    );
    sandbox.shell(
        "cc -g $(printf '/..%.0s' $(seq 20))$HOME/main.c -o main
         objcopy --only-keep-debug main main.debug
         objcopy --strip-all -R .debug_gdb_scripts --add-gnu-debuglink=main.debug main
         backspin record -o trace ./main; backspin pack -o pack --debug-info --sources . trace; rm main*",
    );
    assert!(holds(&sandbox, "int main(void) {}"));
    let gdb = sandbox
        .shell("backspin replay pack -- -batch -ex 'info line main'; test ! -e ran -a ! -e main.c");
    gdb.complains_of(&["auto-loading has been declined"]);
}

#[test]
fn only_named_sources_under_the_folder_are_packed() {
    let includes = "-include $HOME/secret.h -include ../../dotted.h -include ../src/link.h \
                    -include ../src/gone.h -fno-eliminate-unused-debug-types";
    let sandbox = Sandbox::new();
    sandbox.shell(&format!(
        "mkdir -p project/src project/out; cd project/out
         for name in secret dotted linked; do echo \"typedef int $name; // private\" > ~/$name.h; done
         ln -s ~/linked.h ../src/link.h; echo 'typedef int gone;' > ../src/gone.h
         echo private > ../src/unnamed.c; echo 'int main() {{}} // public' > ../src/main.c
         cc -g {includes} $HOME/project/src/main.c -o main; rm ../src/gone.h
         cd; backspin record -o trace project/out/main"
    ));
    pack(&sandbox, "--sources project");
    assert!(holds(&sandbox, "// public") && !holds(&sandbox, "private\n"));
    let again = sandbox.shell("backspin pack -o again --sources project trace");
    again.complains_of(&["cannot find the source file", "gone.h", "link.h\", which links"]);
}

#[test]
fn what_is_missing_or_stale_is_named() {
    let sandbox =
        recorded("-gsplit-dwarf", "strip libscale.so; cp libscale.so-scale.dwo main*.dwo");
    let packed = pack(&sandbox, "--debug-info --sources bin");
    packed.complains_of(&[
        "no debug info for",
        "libscale.so",
        "main.dwo",
        "no file under --sources",
    ]);
    sandbox.shell("backspin replay -a pack");
    let wrong = sandbox.backspin(&["pack", "-o", "new", "--sources", "nowhere", "trace"]).run();
    wrong.exits_with(1).complains_of(&["nowhere"]);
}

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

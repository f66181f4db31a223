//! Static linking that survives `cargo install`, which ignores `.cargo/config.toml`: linker scripts
//! named like the shared libraries stand in front of them and point to the archives.

use std::path::Path;
use std::{env, fs};

use crate::Result;

/// Only Rust's objects: the unwinder aborts without its own tables, as when `RUST_BACKTRACE` is set.
const NO_UNWINDING: &str = "SECTIONS { /DISCARD/ : { *.rcgu.o(.eh_frame) } } INSERT AFTER .text;";

pub fn configure(out: &Path) -> Result<()> {
    let folder = out.join("static-libraries");
    fs::create_dir_all(&folder)?;
    for library in ["gcc_s", "util", "rt", "pthread", "dl", "c"] {
        let script = "GROUP(-l:libc.a -l:libgcc_eh.a -l:libgcc.a)";
        fs::write(folder.join(format!("lib{library}.so")), script)?;
    }
    fs::write(folder.join("libm.so"), "INPUT(-l:libm.a)")?;
    println!("cargo::rustc-link-arg-bins=-L{}", folder.display());
    // A fixed address spares the file its relocations, and each start the work on them.
    for option in ["-static", "-no-pie"] {
        println!("cargo::rustc-link-arg-bins={option}");
    }
    // A release aborts on a panic and has no symbols for a backtrace, so it needs no unwind tables.
    if env::var("PROFILE")? == "release" && env::var("DEBUG")? == "false" {
        let script = out.join("no-unwinding.ld");
        fs::write(&script, NO_UNWINDING)?;
        println!("cargo::rustc-link-arg-bins=-T{}", script.display());
    }
    Ok(())
}

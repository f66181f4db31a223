//! Static linking that survives `cargo install`, which ignores `.cargo/config.toml`: linker scripts
//! named like the shared libraries stand in front of them and point to the archives.

use std::path::Path;
use std::{env, fs};

use crate::Result;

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
    if env::var("PROFILE")? == "release" {
        // Generic code leaves many functions that are the same.
        println!("cargo::rustc-link-arg-bins=-Wl,--icf=all");
    }
    Ok(())
}

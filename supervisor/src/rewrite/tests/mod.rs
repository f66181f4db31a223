//! Tests on this machine's real binaries, with `objdump` as the second opinion.

mod hazards;
mod sites;
mod vdso;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use trace_format::Addr;

const LIBC: &str = "/lib/x86_64-linux-gnu/libc.so.6";
const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
const BUSYBOX: &str = "/bin/busybox";
const MUSL: &str = "/lib/ld-musl-x86_64.so.1";
const LIBCRYPTO: &str = "/lib/x86_64-linux-gnu/libcrypto.so.3";

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {}\n{errors}", output.status);
    String::from_utf8(output.stdout).unwrap()
}

/// Each instruction of a file, as `objdump` prints it.
fn disassemble(path: impl AsRef<Path>) -> BTreeMap<Addr, String> {
    let mut objdump = Command::new("objdump");
    let listing = output_of(objdump.args(["-d", "--no-show-raw-insn"]).arg(path.as_ref()));
    let parse = |line: &str| {
        let (address, text) = line.trim().split_once(":\t")?;
        Some((Addr(u64::from_str_radix(address, 16).ok()?), text.to_owned()))
    };
    listing.lines().filter_map(parse).collect()
}

fn addresses_of(listing: &BTreeMap<Addr, String>, mnemonic: &str) -> Vec<Addr> {
    listing.iter().filter(|(_, text)| *text == mnemonic).map(|(&address, _)| address).collect()
}

/// Builds the file `name` in `folder` from C source.
fn compile(folder: &Path, name: &str, source: &str, flags: &[&str]) -> PathBuf {
    fs::write(folder.join("source.c"), source).unwrap();
    output_of(Command::new("cc").current_dir(folder).args(["source.c", "-o", name]).args(flags));
    folder.join(name)
}

//! Compiles `rrpage` into a flat image, `rrpage.bin`, and lists its `rr_*` symbols in `symbols.rs`.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol};

use crate::Result;

const TARGET: &str = "x86_64-unknown-linux-gnu";

const RUSTFLAGS: &[&str] = &[
    "-Crelocation-model=pie",
    "-Clinker=rust-lld",
    "-Clinker-flavor=ld.lld",
    "-Ctarget-feature=+crt-static",
    // The program's vector registers stay live while `rrpage` runs.
    "-Cllvm-args=-force-attribute=noimplicitfloat",
];

pub fn build(out: &Path) -> Result<()> {
    let source = PathBuf::from(env::var("DEP_BACKSPIN_RRPAGE_SOURCE")?);
    let workspace = out.join("image");
    write_workspace(&workspace, &source)?;
    println!("cargo::rerun-if-changed={}", source.display());
    let format_source = source.with_file_name("trace-format");
    if format_source.exists() {
        println!("cargo::rerun-if-changed={}", format_source.display());
    }

    // The outer lock file names versions that are already downloaded.
    let outer_lock = Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .map(|folder| folder.join("Cargo.lock"))
        .find(|lock| lock.exists());
    let lock = workspace.join("Cargo.lock");
    if let Some(outer_lock) = outer_lock {
        fs::write(&lock, fs::read(outer_lock)?)?;
    }
    compile(&workspace, &source).or_else(|_| {
        let _ = fs::remove_file(&lock);
        compile(&workspace, &source)
    })?;
    extract(&workspace.join(format!("target/{TARGET}/release/image")), out)
}

fn write_workspace(workspace: &Path, source: &Path) -> Result<()> {
    fs::create_dir_all(workspace)?;
    let main = source.join("image/main.rs");
    // Packaged, `rrpage` names its sibling by version, and the nested build may know of no
    // registry that has it. The outer build has unpacked it next door.
    let format =
        source.with_file_name(concat!("backspin-trace-format-", env!("CARGO_PKG_VERSION")));
    let patch = match format.exists() {
        true => format!("backspin-trace-format = {{ path = {format:?} }}"),
        false => String::new(),
    };
    let manifest = format!(
        r#"
        [workspace]
        [package]
        name = "image"
        edition = "2024"
        [[bin]]
        name = "image"
        path = {main:?}
        [dependencies]
        rrpage = {{ package = "backspin-rrpage", path = {source:?} }}
        [patch.crates-io]
        {patch}
        [profile.release]
        codegen-units = 1
        lto = "fat"
        panic = "abort"
        "#
    );
    Ok(fs::write(workspace.join("Cargo.toml"), manifest)?)
}

fn compile(workspace: &Path, source: &Path) -> Result<()> {
    let mut cargo = Command::new(env::var("CARGO")?);
    for (name, _) in env::vars_os() {
        let outer_setting = ["CARGO_PROFILE_", "CARGO_BUILD_", "CARGO_TARGET_", "RUSTC_W"]
            .iter()
            .any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()));
        if outer_setting {
            cargo.env_remove(name);
        }
    }
    let output = cargo
        .current_dir(workspace)
        .env("CARGO_ENCODED_RUSTFLAGS", RUSTFLAGS.join("\x1f"))
        .args(["rustc", "--release", "--offline", "--target", TARGET, "--target-dir", "target"])
        .args(["--", "-Clink-arg=--no-pie"])
        .arg(format!("-Clink-arg=-T{}", source.join("image/link.ld").display()))
        .output()?;
    if !output.status.success() {
        eprintln!("{}", String::from_utf8_lossy(&output.stderr));
        return Err("cannot build the rrpage image".into());
    }
    Ok(())
}

fn extract(elf: &Path, out: &Path) -> Result<()> {
    let bytes = fs::read(elf)?;
    let elf = ElfFile64::<LittleEndian>::parse(&*bytes).map_err(|error| error.to_string())?;
    let image = elf.section_by_name(".image").ok_or("rrpage has no .image section")?;
    fs::write(out.join("rrpage.bin"), image.data().map_err(|error| error.to_string())?)?;

    let mut constants = String::new();
    for symbol in elf.symbols().filter(ObjectSymbol::is_global) {
        if let Some(name) = symbol.name().ok().and_then(|name| name.strip_prefix("rr_")) {
            let (name, address) = (name.to_uppercase(), symbol.address());
            writeln!(constants, "pub const {name}: Addr = Addr({address:#x});")?;
        }
    }
    Ok(fs::write(out.join("symbols.rs"), constants)?)
}

//! What the binary is made of.

use std::process::Command;

use iced_x86::{Decoder, DecoderOptions, InstructionInfoFactory, UsedRegister};
use object::elf::{DT_NEEDED, FileHeader64, PT_INTERP};
use object::read::elf::{Dyn, ElfFile64, FileHeader, ProgramHeader};
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, SymbolKind};

const RRPAGE: &str =
    concat!(env!("OUT_DIR"), "/image/target/x86_64-unknown-linux-gnu/release/image");

#[test]
fn the_binary_is_static() {
    let file = std::fs::read(env!("CARGO_BIN_EXE_backspin")).unwrap();
    let header = FileHeader64::<LittleEndian>::parse(&*file).unwrap();
    for segment in header.program_headers(LittleEndian, &*file).unwrap() {
        assert_ne!(segment.p_type(LittleEndian), PT_INTERP);
        let dynamic = segment.dynamic(LittleEndian, &*file).unwrap().unwrap_or_default();
        assert!(dynamic.iter().all(|entry| entry.tag32(LittleEndian) != Some(DT_NEEDED)));
    }
}

/// The program's vector and x87 registers stay live while `rrpage` runs, and nothing saves them.
#[test]
fn rrpage_uses_only_general_registers() {
    let file = std::fs::read(RRPAGE).unwrap();
    let elf = ElfFile64::<LittleEndian>::parse(&*file).unwrap();
    let image = elf.section_by_name(".image").unwrap();
    // Constants follow the last function. Padding may precede any symbol.
    let functions = elf.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text);
    let end = functions.map(|function| function.address() + function.size()).max().unwrap();
    let mut starts: Vec<_> = elf.symbols().map(|symbol| symbol.address()).chain([end]).collect();
    starts.retain(|start| (image.address()..=end).contains(start));
    starts.sort_unstable();

    let mut analysis = InstructionInfoFactory::new();
    let mut checked = 0;
    for piece in starts.windows(2) {
        let code = image.data_range(piece[0], piece[1] - piece[0]).unwrap().unwrap();
        for instruction in Decoder::with_ip(64, code, piece[0], DecoderOptions::NONE) {
            let is_general = |used: &UsedRegister| {
                used.register().is_gpr() || used.register().is_segment_register()
            };
            let general = analysis.info(&instruction).used_registers().iter().all(is_general);
            assert!(general, "{:?} at {:#x}", instruction.code(), instruction.ip());
            checked += 1;
        }
    }
    assert!(checked > 1000, "only {checked} instructions were found");
}

/// The `Debugger` has other clients than gdb, so nothing reaches past it, and it knows none of them.
#[test]
fn the_gdb_layer_talks_only_to_the_debugger() {
    let uses = |folder: &str, module: &str| {
        let folder = format!("{}/src/{folder}", env!("CARGO_MANIFEST_DIR"));
        let pattern = format!(r"crate::(\{{[^}}]*)?\b{module}\b");
        let found = Command::new("grep").args(["-rlE", &pattern, &folder]).output().unwrap();
        String::from_utf8(found.stdout).unwrap()
    };
    assert_ne!(uses("gdb", "debugger"), "");
    for module in ["replay", "executor", "tracee", "points", "record"] {
        assert_eq!(uses("gdb", module), "", "these use `{module}`");
    }
    assert_eq!(uses("debugger", "gdb"), "");
    for module in ["replay", "executor", "tracee", "points", "record", "gdb"] {
        assert_eq!(uses("explain", module), "", "these use `{module}`");
    }
}

use std::fs;
use std::path::Path;
use std::process::Command;

use trace_format::{Addr, Instruction, Span};

use super::{BUSYBOX, LIBC, LIBCRYPTO, LOADER, MUSL};
use super::{addresses_of, compile, disassemble, output_of};
use crate::cpu::Shown;
use crate::rewrite::elf::Elf;
use crate::rewrite::{Code, Hazards, cpuid, resolver};
use crate::sys::cpu::xcr0;

fn scan(file: &[u8]) -> Hazards {
    crate::rewrite::scan(file, Shown::default(), || {})
}

const WHOLE_FILE: Span = Span { start: Addr(0), length: u64::MAX };

fn trapped(file: &[u8]) -> Vec<Addr> {
    let (offset, text) = Elf::parse(file).unwrap().executable_segments().next().unwrap();
    let patches = scan(file).patches(Span::between(text.start, text.end()), offset);
    let traps = patches.into_iter().filter(|(_, bytes)| *bytes == [Instruction::CPUID_TRAP]);
    traps.map(|(address, _)| address).collect()
}

#[test]
fn cpuid_is_found_where_objdump_sees_it() {
    for path in [LIBC, LOADER, BUSYBOX, MUSL] {
        let expected = addresses_of(&disassemble(path), "cpuid");
        assert_eq!(trapped(&fs::read(path).unwrap()), expected, "{path}");
    }
}

/// OpenSSL keeps large tables among its code, outside every function.
#[test]
fn openssl_tables_are_left_alone() {
    let file = fs::read(LIBCRYPTO).unwrap();
    let (elf, sites) = (Elf::parse(&file).unwrap(), trapped(&file));
    assert!(!sites.is_empty());
    assert!(sites.iter().all(|&site| elf.indexed_function(site).is_some()), "{sites:?}");
}

#[test]
fn cpuid_is_found_in_code_that_nothing_describes() {
    let source = r#"asm(".globl _start; .fill 64, 1, 0xcc; _start:"
        "mov $0xa20f, %ecx; mov 8(%rsp), %eax; mov 12(%rsp), %ecx; cpuid; mov %ebx, 16(%rsp); ret;"
        ".fill 300, 1, 0; .byte 0x0f, 0xa2; .fill 300, 1, 0x06;"
        ".fill 32, 1, 0x90; xor %eax, %eax; cpuid; .fill 32, 1, 0x90; ret");"#;
    let folder = tempfile::tempdir().unwrap();
    let path = compile(folder.path(), "bare", source, &["-static", "-nostdlib", "-s"]);
    let [first, _in_data, after_data] = addresses_of(&disassemble(&path), "cpuid")[..] else {
        panic!("objdump should see three");
    };
    assert_eq!(trapped(&fs::read(&path).unwrap()), [first, after_data]);
}

/// Chromium has no unwind entries, and some fifty displacements that end like an `rdseed`.
#[test]
fn the_end_of_a_displacement_is_not_taken_for_an_instruction() {
    if !is_x86_feature_detected!("rdrand") {
        skip!("this CPU lacks rdrand");
    }
    let source = r#"asm(".macro work; .rept 30; mov -0x1c8(%rbp), %rax; add %rax, %rbx; .endr; .endm;"
        ".globl _start; _start: work; .byte 0xe8, 0x67, 0x0f, 0xc7, 0xf7;"
        "work; lea -0x838f04e(%rip), %rsi; work; rdrand %eax; work; ret");"#;
    let folder = tempfile::tempdir().unwrap();
    let path = compile(folder.path(), "bare", source, &["-static", "-nostdlib", "-s"]);
    let file = fs::read(&path).unwrap();
    assert_eq!(memchr::memmem::find_iter(&file, &[0x0f, 0xc7]).count(), 3);
    let (offset, text) = Elf::parse(&file).unwrap().executable_segments().next().unwrap();
    let patches = scan(&file).patches(Span::between(text.start, text.end()), offset);
    let trapped: Vec<_> = patches.into_iter().map(|(address, _)| address).collect();
    assert_eq!(trapped, addresses_of(&disassemble(&path), "rdrand %eax"));
}

#[test]
fn random_data_does_not_look_like_code() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut bytes = [0; 512];
    for _ in 0..50_000 {
        random.fill(&mut bytes);
        bytes[256..258].copy_from_slice(&[0x0f, 0xa2]);
        assert!(!cpuid::looks_like_code(
            Code { start: Addr(0), bytes: &bytes },
            Addr(256),
            iced_x86::Register::RAX
        ));
    }
}

#[test]
fn damaged_files_cause_no_panic() {
    let file = fs::read(LOADER).unwrap();
    let elf = Elf::parse(&file).unwrap();
    let index = elf.section(".eh_frame_hdr").unwrap().start.0 as usize;
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let mut damaged = file.clone();
        for area in [4..700, index..index + 4096, file.len() - 1500..file.len()] {
            (0..8).for_each(|_| damaged[random.usize(area.clone())] = random.u8(..));
        }
        let patches = scan(&damaged).patches(WHOLE_FILE, 0);
        assert!(patches.iter().all(|(at, bytes)| at.0 as usize + bytes.len() <= file.len()));
    }
    assert_eq!(scan(b"#!/bin/sh\n\x0f\xa2").patches(WHOLE_FILE, 0), []);
}

#[test]
fn patches_stay_inside_the_mapping() {
    let file = fs::read(LOADER).unwrap();
    let (offset, code) = resolver::find(&file, xcr0()).next().unwrap();
    let range = Span { start: Addr(0x1000), length: 8 };
    assert_eq!(
        scan(&file).patches(range, offset as u64 + 4),
        [(range.start, code[4..12].to_vec())]
    );
}

fn rewrite_resolvers(path: &Path) {
    let mut file = fs::read(path).unwrap();
    for (offset, code) in resolver::find(&file, xcr0()).collect::<Vec<_>>() {
        file[offset..][..code.len()].copy_from_slice(&code);
    }
    fs::write(path, file).unwrap();
}

#[test]
fn dynamic_and_static_glibc_have_their_resolvers_replaced() {
    for path in [LOADER, BUSYBOX] {
        let saves = disassemble(path).values().filter(|text| text.starts_with("xsave ")).count();
        let hazards = scan(&fs::read(path).unwrap());
        let patches = hazards.patches(WHOLE_FILE, 0);
        assert_eq!(patches.iter().filter(|(_, code)| code.len() > 1).count(), saves, "{path}");
    }
}

#[test]
fn the_resolver_keeps_vector_arguments_and_saves_by_value() {
    let widths = [
        (16, "-msse2", true),
        (32, "-mavx", is_x86_feature_detected!("avx")),
        (64, "-mavx512f", is_x86_feature_detected!("avx512f")),
    ];
    let folder = tempfile::tempdir().unwrap();
    let loader = folder.path().join("loader");
    output_of(Command::new("cp").arg(LOADER).arg(&loader));
    rewrite_resolvers(&loader);
    for (width, feature, is_present) in widths {
        if !is_present {
            skip!("this CPU cannot run code built with {feature}");
        }
        let (source, width) = (include_str!("lazy_binding.c"), format!("-DWIDTH={width}"));
        let library = [&width, feature, "-O1", "-DLIBRARY", "-shared", "-fPIC"];
        let library = compile(folder.path(), "library.so", source, &library);
        let flags = [&width, feature, "-O1", "-Wl,-z,lazy", library.to_str().unwrap()];
        let program = compile(folder.path(), "program", source, &flags);
        let mut run = Command::new("timeout");
        run.arg("20").arg(&loader).arg(program).env("LD_BIND_NOT", "1");
        assert_eq!(output_of(run.env("GLIBC_TUNABLES", "glibc.cpu.hwcaps=-XSAVEC")), "ok\n");
    }
}

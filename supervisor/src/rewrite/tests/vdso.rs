use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use rrpage::layout::ENTRY;

use super::{compile, output_of};
use crate::rewrite::decode::Reader;
use crate::rewrite::elf::Elf;
use crate::rewrite::vdso;
use crate::rewrite::vdso::is_pure;

fn kernel_image() -> Vec<u8> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let line = maps.lines().find(|line| line.ends_with("[vdso]")).unwrap();
    let mut bounds = line.split(['-', ' ']).map(|hex| u64::from_str_radix(hex, 16).unwrap());
    let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
    let mut image = vec![0; (end - start) as usize];
    File::open("/proc/self/mem").unwrap().read_exact_at(&mut image, start).unwrap();
    image
}

#[test]
fn the_functions_work_away_from_the_kernels_data() {
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("vdso.so");
    fs::write(&library, vdso(&kernel_image()).unwrap().image).unwrap();
    let entry = format!("-DENTRY={ENTRY}");
    let program = compile(folder.path(), "user", include_str!("vdso_user.c"), &[&entry, "-ldl"]);
    assert_eq!(output_of(Command::new("timeout").arg("20").arg(program).arg(library)), "5 calls\n");
}

#[test]
fn every_stub_unwinds_as_a_leaf() {
    let image = vdso(&kernel_image()).unwrap().image;
    let elf = Elf::parse(&image).unwrap();
    let mut text = Reader::new(elf.section(".text").unwrap());
    let table = gimli::EhFrame::new(elf.section(".eh_frame").unwrap().bytes, gimli::LittleEndian);
    let (bases, frames) = (gimli::BaseAddresses::default(), elf.frames());
    for (_, function) in elf.symbols(object::elf::SHT_DYNSYM).filter(|(name, _)| !is_pure(name)) {
        let stub = text.at(function.start).unwrap().near_branch_target();
        let frame = frames.iter().find(|frame| frame.contains(stub)).unwrap();
        let mut rules = frame.instructions(&table, &bases);
        while let Some(rule) = rules.next().unwrap() {
            assert_eq!(rule, gimli::CallFrameInstruction::Nop);
        }
    }
}

#[test]
fn a_strange_image_is_an_error() {
    assert!(vdso(&[0; 8192]).is_err());
    assert!(vdso(&kernel_image()[..256]).is_err());
}

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use iced_x86::Mnemonic;
use object::elf::SHT_DYNSYM;
use rrpage::layout::ENTRY;
use trace_format::Addr;

use super::{BUSYBOX, LIBC, LOADER, MUSL, addresses_of, disassemble};
use crate::rewrite::branches::long_targets;
use crate::rewrite::decode::Reader;
use crate::rewrite::elf::Elf;
use crate::rewrite::site::Reroute;
use crate::rewrite::{Code, MAX_STUB, reroute_syscall};

const STUB: Addr = Addr(0x4000_0000);

fn plan(code: Code, site: Addr, busy: &[Addr]) -> Option<Reroute> {
    let whole = || Some((code.start, code.bytes.to_vec()));
    reroute_syscall(code.around(site, 1024, 1024), site, STUB, whole, busy)
}

/// Checks that the jump leads to the stub, and that the stub does what the original code does.
fn check_stub(code: Code, site: Addr, reroute: &Reroute) {
    let jump =
        Reader::new(Code { start: reroute.address, bytes: &reroute.jump }).at(reroute.address);
    assert_eq!(jump.unwrap().near_branch_target(), STUB.0);
    assert_eq!(reroute.original, code.around(reroute.address, 0, reroute.jump.len() as u64).bytes);
    assert!(reroute.address + reroute.jump.len() as u64 <= site);
    assert!(reroute.code.len() as u64 <= MAX_STUB);

    let stub: Vec<_> =
        Reader::new(Code { start: STUB, bytes: &reroute.code }).sweep(STUB).collect();
    let (copies, [lea, mov, jmp]) = stub.split_last_chunk().unwrap();
    let originals: Vec<_> =
        Reader::new(code).sweep(reroute.address).take(copies.len() + 1).collect();
    for (mut copy, mut original) in copies.iter().copied().zip(originals.iter().copied()) {
        copy.as_near_branch();
        original.as_near_branch();
        assert_eq!(copy, original, "at {site}");
    }
    let origins: Vec<_> = stub.iter().zip(&originals).map(|(a, b)| [a.ip(), b.ip()]).collect();
    assert_eq!(reroute.origins, origins);
    assert_eq!(origins.last(), Some(&[lea.ip(), site.0]));
    assert_eq!(lea.ip_rel_memory_address(), site.0 + 2);
    assert_eq!((mov.immediate64(), jmp.mnemonic()), (ENTRY.0, Mnemonic::Jmp));
}

/// Reroutes every site of a file, one after the other. Says for each whether every direct way to it
/// now leads through the stub.
fn reroute_all(path: &str) -> BTreeMap<Addr, bool> {
    let file = fs::read(path).unwrap();
    let elf = Elf::parse(&file).unwrap();
    let (_, text) = elf.executable_segments().next().unwrap();
    let listing = disassemble(path);
    let target = |text: &String| {
        let mut words = text.split_whitespace();
        words.next().filter(|word| word.starts_with('j') || *word == "call")?;
        u64::from_str_radix(words.next()?.trim_start_matches("0x"), 16).ok().map(Addr)
    };
    let mut entries: BTreeSet<_> = listing.values().filter_map(target).collect();
    entries.extend(elf.symbols(SHT_DYNSYM).map(|(_, function)| function.start));
    entries.extend(elf.frames().iter().map(|frame| Addr(frame.initial_address())));

    let mut patched = text.bytes.to_vec();
    let mut covered = BTreeMap::new();
    for site in addresses_of(&listing, "syscall") {
        covered.insert(site, false);
        let Some(reroute) = plan(Code { bytes: &patched, ..text }, site, &[]) else { continue };
        check_stub(text, site, &reroute);
        assert!(listing.contains_key(&reroute.address), "{site}: the jump splits an instruction");
        let entry = *entries.range(reroute.address + 1..).next().unwrap_or(&text.end());
        assert!(entry >= reroute.address + reroute.jump.len() as u64, "{entry} is inside a jump");
        covered.insert(site, entry > site);
        let offset = (reroute.address - text.start) as usize;
        patched[offset..][..reroute.jump.len()].copy_from_slice(&reroute.jump);
    }
    let count = covered.values().filter(|&&covered| covered).count();
    println!("{path}: {count} of {} sites are wholly rerouted", covered.len());
    assert!(count * 10 >= covered.len() * 8, "{path}: only {count} of {}", covered.len());
    covered
}

#[test]
fn libc_is_rerouted_where_it_matters() {
    let covered = reroute_all(LIBC);
    let file = fs::read(LIBC).unwrap();
    let elf = Elf::parse(&file).unwrap();
    let futex_users = ["__lll_lock_wait_private", "__lll_lock_wake_private", "sem_post"];
    for name in ["read", "write", "epoll_wait", "syscall"].into_iter().chain(futex_users) {
        let (_, function) =
            elf.symbols(SHT_DYNSYM).find(|(symbol, _)| *symbol == name.as_bytes()).unwrap();
        let mut sites = covered.range(function.start..function.end());
        assert!(sites.all(|(_, &covered)| covered), "{name} has a slow site");
    }
}

#[test]
fn the_loader_busybox_and_musl_are_rerouted() {
    for path in [LOADER, BUSYBOX, MUSL] {
        reroute_all(path);
    }
}

/// Go's `Syscall6`: four moves of three bytes each.
const SHORT_MOVES: [u8; 12] = *b"\x49\x89\xf2\x48\x89\xfa\x48\x89\xce\x48\x89\xdf";
const FUNCTION: Addr = Addr(0x1_0100);

/// Puts `before; syscall; after` at [`FUNCTION`] amid padding, and `far` well away. Returns the
/// offset and length of what is replaced.
fn replaced(before: &[u8], after: &[u8], far: &[u8], busy: &[Addr]) -> Option<(u64, usize)> {
    let mut bytes = [&[0xcc; 0x100], before, &[0x0f, 0x05], after].concat();
    bytes.resize(0x2_0100, 0xcc);
    bytes.extend(far);
    let code = Code { start: FUNCTION - 0x100, bytes: &bytes };
    let site = FUNCTION + before.len() as u64;
    let reroute = plan(code, site, busy)?;
    check_stub(code, site, &reroute);
    Some((reroute.address - FUNCTION, reroute.jump.len()))
}

#[test]
fn short_instructions_are_replaced_only_where_nothing_arrives() {
    assert_eq!(replaced(&SHORT_MOVES, &[], &[], &[]), Some((6, 6)));
    assert_eq!(replaced(&SHORT_MOVES, &[], &[], &[FUNCTION + 9]), Some((3, 6)));
    let jump_to_last_move = [0xeb, -7i8 as u8];
    assert_eq!(replaced(&SHORT_MOVES, &jump_to_last_move, &[], &[]), Some((3, 6)));
    let far_call_to_last_move = [&[0xe8][..], &(9 - 0x2_0005i32).to_le_bytes()].concat();
    assert_eq!(replaced(&SHORT_MOVES, &[], &far_call_to_last_move, &[]), Some((3, 6)));
    let table_jump = [0x48, 0x01, 0xd0, 0xff, 0xe0];
    assert_eq!(replaced(&SHORT_MOVES, &table_jump, &[], &[]), None);
    assert_eq!(replaced(&SHORT_MOVES[..3], &[], &[], &[]), None);
}

#[test]
fn a_loop_is_rerouted_inside() {
    let before = [&b"\xb8\x01\0\0\0"[..], &SHORT_MOVES[..6]].concat();
    assert_eq!(replaced(&before, &[], &[], &[]), Some((0, 5)));
    let back_to_the_moves = [0x75, -10i8 as u8];
    assert_eq!(replaced(&before, &back_to_the_moves, &[], &[]), Some((5, 6)));
}

#[test]
fn nothing_is_moved_across_a_barrier() {
    let (call, ret, syscall, nop) = (b"\xff\xd0", b"\xc3", b"\x0f\x05", b"\x0f\x1f\x44\0\0");
    let (rdtsc, trapped_cpuid) = (b"\x0f\x31", b"\xf4\xa2");
    for barrier in [&call[..], ret, syscall, nop, rdtsc, trapped_cpuid] {
        let before = [b"\xb8\x01\0\0\0", barrier, b"\x31\xff"].concat();
        assert_eq!(replaced(&before, &[], &[], &[]), None, "{barrier:x?}");
    }
}

#[test]
fn odd_zero_padding_is_not_taken_for_an_instruction() {
    assert_eq!(replaced(b"\0\0\0\xb8\x01\0\0\0", &[], &[], &[]), None);
}

#[test]
fn every_condition_is_relocated() {
    for opcode in 0x70..=0x7f {
        assert_eq!(replaced(&[0xb8, 1, 0, 0, 0, opcode, 0x40], &[], &[], &[]), Some((0, 5)));
    }
}

#[test]
fn a_stub_out_of_reach_is_refused() {
    let bytes = [&[0xcc; 32][..], b"\xb8\x01\0\0\0\x0f\x05"].concat();
    let code = Code { start: Addr(0x7000_0000_0000), bytes: &bytes };
    assert!(plan(code, code.end() - 2, &[]).is_none());
}

#[test]
fn long_branches_are_found_at_any_distance() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let mut bytes = vec![0; 0x3_0000];
        let target = random.i32(0..3) * 0x1_0000 + random.i32(20..40);
        let end = random.i32(0..3) * 0x1_0000 + random.i32(5..60);
        bytes[end as usize - 5] = 0xe9;
        bytes[end as usize - 4..end as usize].copy_from_slice(&(target - end).to_le_bytes());
        let target = FUNCTION + target as u64;
        let wanted = target - random.u64(0..3)..=target + random.u64(0..3);
        let found = long_targets(Code { start: FUNCTION, bytes: &bytes }, wanted);
        assert!(found.contains(&target), "the jump that ends at {end:#x} to {target}");
    }
}

//! Makes glibc's lazy-binding and TLS-descriptor resolvers leave the same bytes on every run.
//!
//! They save the vector registers with `xsave`, whose header says which parts the CPU considers in
//! use. For a part that is all zeros, that depends on when the kernel last switched tasks. The
//! replacement overwrites those bits with a function of the values. It does not just set them all,
//! because `xrstor` would then mark the upper halves dirty, which slows down SSE code.
//!
//! glibc clears the header with eight long moves; a loop frees the room for this. Its `xsavec`
//! variant has no such room. A launched program is told that the CPU lacks that instruction, and one
//! that has chosen it already is sent on to the `xsave` variant.

use std::arch::x86_64::__cpuid_count;

use memchr::memmem;

/// `xsave [rsp + disp8]`, less the displacement.
const XSAVE: [u8; 4] = [0x0f, 0xae, 0x64, 0x24];
/// The length of `mov eax, parts; xor edx, edx`, the eight moves and the `xsave`.
pub const SEQUENCE: usize = 5 + 2 + 8 * 8 + 5;

const HEADER_OFFSET: u32 = 512;
const YMM_UPPER_OFFSET: u32 = 576;

// Parts of the state, as bits of the header's first byte.
const X87_AND_SSE: u8 = 0x03;
const YMM_UPPER: u8 = 0x04;
const ZMM_UPPER: u8 = 0x40;
const MASKS_AND_HIGH_ZMM: u8 = 0xa0;

/// The offset and replacement of each of glibc's save sequences in `code`. The replacements save only
/// the parts in `xcr0`, so that they write the same on a CPU that has more.
pub fn find(code: &[u8], xcr0: u64) -> impl Iterator<Item = (usize, Vec<u8>)> {
    memmem::find_iter(code, &XSAVE).filter_map(move |xsave| {
        let start = (xsave + XSAVE.len() + 1).checked_sub(SEQUENCE)?;
        let found = code.get(start..start + SEQUENCE)?;
        let parts = u32::from_le_bytes(*found[1..].first_chunk()?);
        let area = found[SEQUENCE - 1];
        (found == original(parts, area)).then(|| (start, replacement(parts & xcr0 as u32, area)))
    })
}

/// The edits that send each `xsavec` variant in `code` on to its `xsave` twin, before it has made its
/// frame. The twin's frame gets the size that `xsave` needs.
pub fn avoid_xsavec(code: &[u8], xcr0: u64) -> Vec<(usize, Vec<u8>)> {
    /// `and rsp, -64; sub rsp, [rip + disp32]`, less the displacement.
    const FRAME: [u8; 7] = [0x48, 0x83, 0xe4, 0xc0, 0x48, 0x2b, 0x25];
    /// `xsavec [rsp + disp8]`, which comes after six moves where `xsave` has eight.
    const XSAVEC: [u8; 4] = [0x0f, 0xc7, 0x64, 0x24];
    const SUB: usize = 4;
    const SAVES: usize = FRAME.len() + 4;
    let edits_for = |start: usize| {
        let twin = memmem::rfind(&code[..start], &FRAME).filter(|it| start - it < 256)?;
        let saves = code.get(twin + SAVES..start + 7)?;
        let area = code[start + SEQUENCE - 1];
        let ending =
            [&XSAVEC[..], &[area], code.get(start + SEQUENCE..start + SEQUENCE + 3)?].concat();
        let is_variant = |rest: &[u8]| {
            rest.strip_prefix(saves)
                .and_then(|it| it.get(6 * 8..))
                .is_some_and(|it| it.starts_with(&ending))
        };
        let variant = memmem::find_iter(code, &FRAME)
            .find(|it| code.get(it + SAVES..).is_some_and(is_variant))?;
        let parts = u64::from(u32::from_le_bytes(*code[start + 1..].first_chunk()?)) & xcr0;
        let leaves =
            (2..32).filter(|part| parts >> part & 1 != 0).map(|part| __cpuid_count(0xd, part));
        let size = leaves.map(|it| it.ebx + it.eax).fold(YMM_UPPER_OFFSET, u32::max);
        // It starts a byte early, so that a thread which has just jumped here counts as inside it.
        let frame =
            with_word(&[0xc0, 0x48, 0x81, 0xec], (size + u32::from(area)).next_multiple_of(64));
        let mut jump = with_word(&[0xe9], twin.wrapping_sub(variant + 5) as u32);
        jump.extend([0xcc; 2]);
        Some([(twin + SUB - 1, frame), (variant + SUB, jump)])
    };
    find(code, xcr0).filter_map(|(start, _)| edits_for(start)).flatten().collect()
}

/// glibc's code to save `parts` at `rsp + area`.
fn original(parts: u32, area: u8) -> Vec<u8> {
    let mut code = with_word(&[0xb8], parts); // mov eax, parts
    code.extend([0x31, 0xd2]); // xor edx, edx
    for word in 0..8 {
        let offset = u32::from(area) + HEADER_OFFSET + 8 * word;
        code.extend(with_word(&[0x48, 0x89, 0x94, 0x24], offset)); // mov [rsp + offset], rdx
    }
    code.extend(XSAVE);
    code.push(area);
    code
}

/// Besides `rax`, `rdx` and the flags, this clobbers `rcx`, which both resolvers have saved.
fn replacement(parts: u32, area: u8) -> Vec<u8> {
    const STORE_RDX: u8 = 0x89;
    const OR_INTO_RDX: u8 = 0x0b;
    let at = |offset| u32::from(area) + offset;
    let saved = parts as u8 & (X87_AND_SSE | YMM_UPPER | ZMM_UPPER | MASKS_AND_HIGH_ZMM);

    let mut code = with_word(&[0xb8], parts); // mov eax, parts
    code.extend([0x31, 0xd2, 0x31, 0xc9]); // xor edx, edx; xor ecx, ecx
    code.extend(for_each_word(STORE_RDX, at(HEADER_OFFSET), 8));
    code.extend(XSAVE);
    code.push(area);
    if saved & YMM_UPPER != 0 {
        code.extend(for_each_word(OR_INTO_RDX, at(YMM_UPPER_OFFSET), 32));
    }
    if saved & ZMM_UPPER != 0 {
        let offset = __cpuid_count(0xd, ZMM_UPPER.ilog2()).ebx;
        code.extend(for_each_word(OR_INTO_RDX, at(offset), 64));
    }
    code.extend([0xb0, saved & !(YMM_UPPER | ZMM_UPPER)]); // mov al, parts without upper halves
    code.extend([0x48, 0x85, 0xd2, 0x74, 0x02]); // test rdx, rdx; jz over the next
    code.extend([0xb0, saved]); // mov al, all parts
    code.extend(with_word(&[0x88, 0x84, 0x24], at(HEADER_OFFSET))); // mov [rsp + header], al
    code.resize(SEQUENCE, 0x90);
    code
}

/// A loop that applies `opcode` to `rdx` and each of `count` words at `rsp + offset`. It needs
/// `rcx` to be zero, and leaves it so.
fn for_each_word(opcode: u8, offset: u32, count: u8) -> Vec<u8> {
    let mut code = vec![0xb1, count]; // mov cl, count
    code.extend(with_word(&[0x48, opcode, 0x94, 0xcc], offset - 8)); // [rsp + rcx * 8 + offset - 8]
    code.extend([0xff, 0xc9, 0x75, 0xf4]); // dec ecx; jnz back
    code
}

fn with_word(opcode: &[u8], word: u32) -> Vec<u8> {
    [opcode, &word.to_le_bytes()].concat()
}

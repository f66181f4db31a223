//! Corrects the vDSO's symbols for a client.
//!
//! The recorder turns each function of the vDSO into a jump to a stub, which lies outside any symbol
//! or within another function's. To step backward over a call, gdb waits at the start of the symbol
//! that it finds itself in, and would wait in vain. But each function has two names. So one is shown
//! as covering only the jump, and the other, which is weak, as covering the stub.

use object::LittleEndian;
use object::elf::{FileHeader64, SHT_DYNSYM, STB_WEAK, STT_FUNC, Sym64};
use object::read::elf::{FileHeader, SectionHeader};
use trace_format::{Addr, Span};

use super::loader::Loader;
use crate::debugger::Debugger;

/// No kernel's vDSO is longer.
const MAX_LENGTH: u64 = 16 << 10;
const JUMP: u8 = 0xe9;
const JUMP_LENGTH: u64 = 5;
const STUB_LENGTH: u64 = 32;

/// Corrects `bytes`, which were read at `start`.
pub fn correct(debugger: &Debugger, start: Addr, bytes: &mut [u8]) -> Option<()> {
    let vdso = Span { start: Loader(debugger).vdso()?, length: MAX_LENGTH };
    if !vdso.contains(start) {
        return None;
    }
    let mut image = vec![0; MAX_LENGTH as usize];
    let length = debugger.read_memory(vdso.start, &mut image);
    move_symbols(&mut image[..length])?;
    let rest = image[..length].get((start - vdso.start) as usize..)?;
    bytes.iter_mut().zip(rest).for_each(|(to, from)| *to = *from);
    Some(())
}

fn move_symbols(image: &mut [u8]) -> Option<()> {
    let original = image.to_vec();
    let header = FileHeader64::<LittleEndian>::parse(&*original).ok()?;
    let mut sections = header.section_headers(LittleEndian, &*original).ok()?.iter();
    let table = sections.find(|section| section.sh_type(LittleEndian) == SHT_DYNSYM)?;
    let (offset, length) = table.file_range(LittleEndian)?;
    let table = image.get_mut(offset as usize..)?.get_mut(..length as usize)?;
    let symbols = object::pod::slice_from_all_bytes_mut::<Sym64<LittleEndian>>(table).ok()?;
    for symbol in symbols.iter_mut().filter(|symbol| symbol.st_type() == STT_FUNC) {
        let entry = symbol.st_value.get(LittleEndian);
        let &[JUMP, a, b, c, d] = original.get(entry as usize..)?.first_chunk()? else { continue };
        let stub =
            (entry + JUMP_LENGTH).wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into());
        let is_weak = symbol.st_bind() == STB_WEAK;
        symbol.st_value.set(LittleEndian, if is_weak { stub } else { entry });
        symbol.st_size.set(LittleEndian, if is_weak { STUB_LENGTH } else { JUMP_LENGTH });
    }
    Some(())
}

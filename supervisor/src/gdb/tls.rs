//! Finds where a thread keeps the thread-local variables of an executable or a library.
//!
//! A library's are a *module*. Each thread has a vector of its modules' blocks, to which the second
//! word at the thread pointer leads. All of this is the program's memory, which may hold anything.

use trace_format::Addr;

use super::loader::{Library, Loader};
use super::symbols::{Symbol, Symbols};

/// Each piece of glibc's list holds 64 modules, so no program has this many.
const MAX_PIECES: usize = 1 << 10;

pub struct Tls<'a> {
    pub loader: Loader<'a>,
    pub symbols: &'a Symbols,
    pub thread_pointer: Addr,
}

impl Tls<'_> {
    /// The block of the file behind a link map, which is null for a static executable.
    pub fn block(&self, link_map: Addr) -> Option<Addr> {
        let libraries = self.loader.link_maps(self.symbols.address(Symbol::LoaderDebug));
        let place = libraries.iter().position(|library| library.link_map == link_map);
        let is_musl = |(name, _): (Vec<u8>, _)| memchr::memmem::find(&name, b"ld-musl").is_some();
        if self.thread_pointer.is_null() {
            None
        } else if let Some(block) =
            self.of_executable().filter(|_| link_map.is_null() || place == Some(0))
        {
            Some(block)
        } else if self.loader.interpreter().is_some_and(is_musl) {
            self.under_musl(libraries.get(1..=place?)?)
        } else {
            self.under_glibc(link_map)
        }
    }

    /// The ABI puts the executable's variables last before the thread pointer.
    fn of_executable(&self) -> Option<Addr> {
        let (size, address, alignment) = self.loader.executable_tls()?;
        let padding = address.wrapping_add(size).wrapping_neg() % alignment.max(1);
        Some(self.thread_pointer - size - padding)
    }

    /// The block of the last of these libraries. musl numbers the modules in order, and unloads none.
    fn under_musl(&self, libraries: &[Library]) -> Option<Addr> {
        let before = u64::from(self.loader.executable_tls().is_some());
        let count = libraries.iter().filter(|it| self.loader.has_tls(Addr(it.bias))).count();
        let (module, vector) = (before + count as u64, self.word(self.thread_pointer + 8)?);
        (module <= self.word(vector)?.0).then(|| self.word(vector + 8 * module))?
    }

    fn under_glibc(&self, link_map: Addr) -> Option<Addr> {
        const UNALLOCATED: [Addr; 2] = [Addr::NULL, Addr(u64::MAX)];
        // A library that was given a fixed place need not be in the thread's vector.
        if let Some(offset @ 1..) =
            self.field(link_map, Symbol::TlsOffsetField).map(|it| it.0 as i64)
        {
            return Some(self.thread_pointer - offset as u64);
        }
        let (Addr(module), vector) =
            (self.field(link_map, Symbol::TlsModuleField)?, self.word(self.thread_pointer + 8)?);
        // A vector from before the module was loaded may hold the block of one that has gone.
        let is_current =
            self.generation_of(module).is_none_or(|loaded| Some(loaded) <= self.word(vector));
        (is_current && (1..=self.word(vector - 16)?.0).contains(&module)).then_some(())?;
        self.word(vector + module.checked_mul(16)?).filter(|block| !UNALLOCATED.contains(block))
    }

    /// Each piece of glibc's list has its length, the next piece, and then a generation and a link map
    /// for each module.
    fn generation_of(&self, mut module: u64) -> Option<Addr> {
        let mut piece =
            self.field(self.symbols.address(Symbol::LoaderGlobals)?, Symbol::TlsModulesField)?;
        for _ in 0..MAX_PIECES {
            let [length, next] = self.loader.read::<[u64; 2]>(piece)?;
            if module < length {
                return self.word(piece + 16 + module.checked_mul(16)?);
            }
            (piece, module) = (Addr(next), module - length);
        }
        None
    }

    /// Reads the field of one of glibc's structures that a symbol describes.
    fn field(&self, structure: Addr, description: Symbol) -> Option<Addr> {
        let [_bits, _count, offset] =
            self.loader.read::<[u32; 3]>(self.symbols.address(description)?)?;
        self.word(structure + offset.into())
    }

    fn word(&self, address: Addr) -> Option<Addr> {
        self.loader.read(address).map(Addr)
    }
}

//! Hands out scratch space. Once it runs out it only counts, so that one pass finds the size.

use super::memory::probe;
use super::{Fault, Memory};
use crate::{Addr, PAGE_SIZE, Span};

const SECTOR: u64 = 512;
/// How many of a buffer's first pages are tried, besides its last. Trying a page allocates it.
const PAGES_TRIED: u64 = 4;

pub struct Scratch {
    span: Span,
    used: u64,
    /// Whether buffers must start out with the program's bytes.
    preload: bool,
}

impl Scratch {
    #[inline]
    pub fn new(span: Span, preload: bool) -> Self {
        Self { span, used: 0, preload }
    }

    #[inline]
    pub fn take(&mut self, length: u64) -> Addr {
        self.take_congruent(length, Addr::NULL, 16)
    }

    /// Room for data that the kernel would have written to `home`. The kernel keeps data that it cannot
    /// write, and we could not give it back, so a bad buffer is refused here.
    #[inline]
    pub fn take_for(&mut self, home: Span, memory: &mut impl Memory) -> Result<Addr, Fault> {
        if let Some(last) = home.length.checked_sub(1) {
            let pages = (last / PAGE_SIZE + 1).min(PAGES_TRIED);
            (0..pages).try_for_each(|page| probe(memory, home.start + page * PAGE_SIZE))?;
            probe(memory, home.start + last)?;
        }
        // `O_DIRECT` must find the buffer aligned as the program's is.
        let modulus = if home.length.is_multiple_of(SECTOR) { PAGE_SIZE } else { 16 };
        let start = self.take_congruent(home.length, home.start, modulus);
        if self.preload {
            self.copy(start, home, memory)?;
        }
        Ok(start)
    }

    #[inline]
    fn take_congruent(&mut self, length: u64, like: Addr, modulus: u64) -> Addr {
        let padding = (like - (self.span.start + self.used)) & (modulus - 1);
        let offset = self.used.saturating_add(padding);
        self.used = offset.saturating_add(length);
        self.span.start + offset
    }

    pub fn copy(&self, to: Addr, from: Span, memory: &mut impl Memory) -> Result<(), Fault> {
        if self.fits() && from.length > 0 {
            memory.copy(to, from.start, from.length)
        } else {
            Ok(())
        }
    }

    pub fn write(&self, to: Addr, bytes: &[u8], memory: &mut impl Memory) -> Result<(), Fault> {
        if self.fits() { memory.write(to, bytes) } else { Ok(()) }
    }

    #[inline]
    fn fits(&self) -> bool {
        self.used <= self.span.length
    }

    /// If the space was too small, a size that is enough at any address.
    #[inline]
    pub fn shortfall(&self) -> Option<u64> {
        (!self.fits()).then(|| self.used.saturating_add(2 * PAGE_SIZE))
    }
}

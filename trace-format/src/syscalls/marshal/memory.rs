//! Access to the program's memory, and the ways in which an output reaches it.

use core::hint::black_box;

use zerocopy::{FromBytes, IntoBytes};

use super::Place;
use crate::{Addr, PAGE_SIZE, Span};

/// An access failed as the program's own would have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault;

/// The memory of the program that makes a call, scratch space included. Protections apply.
pub trait Memory {
    fn read(&mut self, at: Addr, into: &mut [u8]) -> Result<(), Fault>;
    fn write(&mut self, at: Addr, bytes: &[u8]) -> Result<(), Fault>;
    fn copy(&mut self, to: Addr, from: Addr, length: u64) -> Result<(), Fault>;
}

#[inline]
pub fn load<T: FromBytes + IntoBytes>(memory: &mut impl Memory, at: Addr) -> Result<T, Fault> {
    let mut value = T::new_zeroed();
    memory.read(at, value.as_mut_bytes())?;
    Ok(value)
}

/// Fails unless the program may write here.
#[inline]
pub fn probe(memory: &mut impl Memory, at: Addr) -> Result<(), Fault> {
    // Where memory is accessed directly, the optimizer would drop a store of what was loaded.
    load(memory, at).and_then(|byte: u8| memory.write(at, &[black_box(byte)]))
}

/// Puts outputs in place and reports them.
pub struct Delivery<'a, M, W> {
    pub memory: &'a mut M,
    pub written: &'a mut W,
}

impl<M: Memory, W: FnMut(Span)> Delivery<'_, M, W> {
    /// The kernel wrote the first `length` bytes.
    #[inline(always)]
    pub fn exactly(&mut self, place: Place, length: u64) -> Result<(), Fault> {
        if length == 0 || place.home.is_null() {
            return Ok(());
        }
        if place.is_moved() {
            self.memory.copy(place.home, place.given, length)?;
        }
        (self.written)(Span { start: place.home, length });
        Ok(())
    }

    /// The kernel may have written here, up to the first page that it could not write.
    pub fn suspect(&mut self, start: Addr, limit: u64) {
        let mut length = 0;
        while length < limit && !start.is_null() && probe(self.memory, start + length).is_ok() {
            length += PAGE_SIZE - (start + length).0 % PAGE_SIZE;
        }
        if length > 0 {
            (self.written)(Span { start, length: length.min(limit) });
        }
    }

    /// Copies only the bytes that differ from the copy at `before`. Other threads may have changed
    /// the rest meanwhile, as when one edits the array that another polls.
    pub fn merge(&mut self, place: Place, before: Addr, length: u64) -> Result<(), Fault> {
        const CHUNK: usize = 128;
        let mut chunks = [[0; CHUNK]; 3];
        for offset in (0..length).step_by(CHUNK) {
            let size = (length - offset).min(CHUNK as u64) as usize;
            let [old, new, merged] = chunks.each_mut().map(|chunk| &mut chunk[..size]);
            self.memory.read(before + offset, old)?;
            self.memory.read(place.given + offset, new)?;
            if old.iter().eq(new.iter()) {
                continue;
            }
            self.memory.read(place.home + offset, merged)?;
            for ((merged, old), new) in merged.iter_mut().zip(&*old).zip(&*new) {
                if old != new {
                    *merged = *new;
                }
            }
            self.memory.write(place.home + offset, merged)?;
            // A restarted call may change a byte back.
            self.memory.write(before + offset, new)?;
        }
        Ok(())
    }
}

//! Outputs that are scattered by an array of `iovec`s.
//!
//! In scratch space, the array that the kernel sees is followed by a copy of the program's. The
//! pieces stay apart, since some devices treat each as a read of its own.

use zerocopy::IntoBytes;

use super::buffer::MAX_TRANSFER;
use super::memory::{Delivery, load};
use super::{Fault, Memory, Outcome, Place, Scratch};
use crate::{Addr, Span};

/// The kernel refuses longer arrays without reading them.
pub const MAX_VECTORS: u64 = linux_raw_sys::general::UIO_MAXIOV as u64;
const VECTOR_SIZE: u64 = 16;

fn vector(array: Addr, index: u64, memory: &mut impl Memory) -> Result<Span, Fault> {
    let [start, length]: [u64; 2] = load(memory, array + index * VECTOR_SIZE)?;
    Ok(Span { start: Addr(start), length })
}

/// Visits the pieces that hold the first `total` bytes, with their indexes.
pub fn walk<M: Memory>(
    array: Addr,
    count: u64,
    total: u64,
    memory: &mut M,
    mut visit: impl FnMut(&mut M, u64, Span) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let mut left = total;
    for index in 0..count.min(MAX_VECTORS) {
        if left == 0 {
            break;
        }
        let mut piece = vector(array, index, memory)?;
        piece.length = piece.length.min(left);
        left -= piece.length;
        if piece.length > 0 {
            visit(memory, index, piece)?;
        }
    }
    Ok(())
}

pub fn redirect(
    array: Addr,
    count: u64,
    scratch: &mut Scratch,
    memory: &mut impl Memory,
) -> Result<Addr, Fault> {
    if array.is_null() || !(1..=MAX_VECTORS).contains(&count) {
        return Ok(array);
    }
    let original = Span { start: array, length: count * VECTOR_SIZE };
    let given = scratch.take(2 * original.length);
    scratch.copy(given, original, memory)?;
    scratch.copy(given + original.length, original, memory)?;
    walk(array, count, MAX_TRANSFER, memory, |memory, index, piece| {
        if piece.start.is_null() {
            return Ok(());
        }
        let moved = scratch.take_for(piece, memory)?;
        scratch.write(given + index * VECTOR_SIZE, moved.0.as_bytes(), memory)
    })?;
    Ok(given)
}

pub fn deliver(
    array: Place,
    count: u64,
    outcome: Outcome,
    Delivery { memory, written }: &mut Delivery<impl Memory, impl FnMut(Span)>,
) -> Result<(), Fault> {
    match outcome {
        Outcome::Returned(total) if array.is_moved() => {
            let original = array.given + count.min(MAX_VECTORS) * VECTOR_SIZE;
            walk(original, count, total, *memory, |memory, index, piece| {
                let place =
                    Place { home: piece.start, given: vector(array.given, index, memory)?.start };
                Delivery { memory, written }.exactly(place, piece.length)
            })
        }
        // In place, the pieces need not be writable: they may have been sent, or skipped.
        Outcome::Returned(_) | Outcome::Faulted if !array.is_moved() => {
            let total = if let Outcome::Returned(total) = outcome { total } else { MAX_TRANSFER };
            // If the array cannot be read, the kernel wrote nothing.
            let _ = walk(array.home, count, total, *memory, |memory, _, piece| {
                Delivery { memory, written }.suspect(piece.start, piece.length);
                Ok(())
            });
            Ok(())
        }
        _ => Ok(()),
    }
}

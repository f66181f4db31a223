//! The strings and the small buffers that a call hands to the kernel.

use linux_raw_sys::general::{PATH_MAX, XATTR_SIZE_MAX};

use super::memory::load;
use super::{Fault, Memory};
use crate::syscalls::{Args, Param, Syscall};
use crate::{Addr, Span};

/// How many of an array's strings are looked at.
const MOST_TEXTS: u64 = 1024;

/// Gives the span of each, in which a string has its zero byte. It stops at the first pointer that it
/// cannot follow.
#[inline(always)]
pub fn inputs(
    row: &Syscall,
    args: &Args,
    memory: &mut impl Memory,
    piece: &mut impl FnMut(Span),
) -> Result<(), Fault> {
    let mut left = row.inputs;
    while left != 0 {
        let position = left.trailing_zeros() as usize;
        left &= left - 1;
        let Some(&start @ 1..) = args.get(position) else { continue };
        match row.params().get(position) {
            Some(&Param::Given { header }) => {
                let length =
                    args.get(position + 1).map_or(0, |it| (*it as u32).min(XATTR_SIZE_MAX));
                piece(Span { start: Addr(start), length: u64::from(length) + u64::from(header) });
            }
            Some(Param::Texts) => {
                for index in 0..MOST_TEXTS {
                    let text @ 1.. = load::<u64>(memory, Addr(start) + 8 * index)? else { break };
                    piece(measure(Addr(text), memory)?);
                }
            }
            _ => piece(measure(Addr(start), memory)?),
        }
    }
    Ok(())
}

fn measure(start: Addr, memory: &mut impl Memory) -> Result<Span, Fault> {
    const ONES: u64 = u64::MAX / 0xff;
    // An aligned word never reaches into the next page, which may be missing.
    let (first, lead) = (Addr(start.0 & !7), start.0 & 7);
    let (mut offset, mut before_start) = (0, (1 << (8 * lead)) - 1);
    while offset < u64::from(PATH_MAX) {
        let word = load::<u64>(memory, first + offset)? | before_start;
        let zeros = word.wrapping_sub(ONES) & !word & ONES << 7;
        if zeros != 0 {
            let length = offset + u64::from(zeros.trailing_zeros() / 8) + 1 - lead;
            return Ok(Span { start, length });
        }
        (offset, before_start) = (offset + 8, 0);
    }
    Ok(Span { start, length: offset - lead })
}

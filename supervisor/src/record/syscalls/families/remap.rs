//! `mremap` of memory that is one mapping natively, and several while it is recorded.
//!
//! The kernel merges like neighbours, but not once the tracking of written pages has marked one of
//! them. `mremap` takes a single mapping, so the recorder then moves the pieces one by one.

use std::io;

use linux_raw_sys::general::{
    MAP_ANONYMOUS, MAP_NORESERVE, MAP_PRIVATE, MREMAP_FIXED, MREMAP_MAYMOVE,
};
use syscalls::Sysno;
use trace_format::syscalls::Args;
use trace_format::{Addr, Span};

use crate::procfs::maps::{self, Details, Mapping};
use crate::record::failure::refusable;
use crate::record::model::Turn;
use crate::tracee::Task;

const MOVE_TO: u32 = MREMAP_MAYMOVE | MREMAP_FIXED;

pub struct SplitRemap {
    from: Span,
    new_length: u64,
    may_move: bool,
    target: Option<Addr>,
    /// The part of `from` that is kept, by mapping.
    pieces: Vec<Span>,
}

impl SplitRemap {
    /// `None` if the kernel gives the call its native result.
    pub fn of(task: Task, &[start, old, new, flags, target, _]: &Args) -> io::Result<Option<Self>> {
        let (from, new_length) = (Span::pages(Addr(start), old), Addr(new).page_up().0);
        let target = (flags == u64::from(MOVE_TO)).then_some(Addr(target));
        let is_wanted = match target {
            Some(start) => !from.overlaps(Span { start, length: new_length }),
            None => flags <= u64::from(MREMAP_MAYMOVE) && new_length > from.length,
        };
        let kept = Span { length: from.length.min(new_length), ..from };
        if !is_wanted
            || from.start != from.start.page_down()
            || maps::read(task)?.iter().filter(|it| it.range.overlaps(kept)).count() < 2
        {
            return Ok(None);
        }
        let mut mappings = maps::read_in_detail(task)?;
        mappings.retain(|(it, _)| it.range.overlaps(kept));
        let pieces: Vec<_> =
            mappings.iter().filter_map(|(it, _)| it.range.intersection(kept)).collect();
        let is_one = pieces.iter().map(|it| it.length).sum::<u64>() == kept.length
            && mappings.windows(2).all(|pair| would_merge(&pair[0], &pair[1]));
        Ok(is_one.then_some(Self { from, new_length, may_move: flags != 0, target, pieces }))
    }

    /// Returns the new address, or the kernel's refusal. Only the last piece, which may grow, can be
    /// refused, so that goes first.
    pub fn run(&self, turn: &mut Turn) -> io::Result<Addr> {
        let (last, others) = self.pieces.split_last().expect("there are several");
        let grown = self.new_length - (last.start - self.from.start);
        let move_to = |turn: &mut Turn, piece: &Span, length, target: Addr| {
            let place = target + (piece.start - self.from.start);
            turn.inject(
                Sysno::mremap,
                &[piece.start.0, piece.length, length, MOVE_TO.into(), place.0],
            )
        };
        let target = match self.target {
            Some(target) => move_to(turn, last, grown, target).map(|_| target)?,
            None => {
                match refusable(turn.inject(Sysno::mremap, &[last.start.0, last.length, grown]))? {
                    Ok(_) => return Ok(self.from.start),
                    Err(errno) if !self.may_move => return Err(errno.into()),
                    Err(_) => {}
                }
                let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
                let room = turn.inject(Sysno::mmap, &[0, self.new_length, 0, flags.into()])?;
                if let Err(error) = move_to(turn, last, grown, Addr(room)) {
                    turn.inject(Sysno::munmap, &[room, self.new_length])?;
                    return Err(error);
                }
                Addr(room)
            }
        };
        for piece in others {
            move_to(turn, piece, piece.length, target)?;
        }
        if last.end() < self.from.end() {
            turn.inject(Sysno::munmap, &[last.end().0, self.from.end() - last.end()])?;
        }
        Ok(target)
    }
}

fn would_merge(
    (low, low_details): &(Mapping, Details),
    (high, details): &(Mapping, Details),
) -> bool {
    // These two flags are the marks of tracking.
    let is_own = |flag: &&str| !matches!(*flag, "uw" | "sd");
    (low.inode, &low.name) == (high.inode, &high.name)
        && (low.inode == 0 || low.offset + low.range.length == high.offset)
        && low_details.flags().filter(is_own).eq(details.flags().filter(is_own))
}

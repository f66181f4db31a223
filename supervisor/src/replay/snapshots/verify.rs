//! Checks that a replay which has reached a snapshot equals it: in its threads, their registers, their
//! mappings, and every byte of memory. That tests the replay up to here, and the snapshot.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use linux_raw_sys::general::MADV_GUARD_INSTALL;
use rangemap::{RangeMap, RangeSet};
use rrpage::layout::RESERVED;
use trace_format::{Addr, Backing, Event, ObjectId, PAGE_SIZE, Pages, Registers, Span, ThreadId};

use crate::points::are_same_vectors;
use crate::procfs::maps;
use crate::replay::error::{damaged, mismatch};
use crate::replay::host::{HostTask, KERNEL_SPACE};
use crate::replay::{ReplayedThread, Replayer, stops};
use crate::trace::Trace;
use crate::trace::snapshots::PageReader;
use crate::tracee::contents::{read_file_pages, read_own_pages};

const PAGE: usize = PAGE_SIZE as usize;
/// Instructions leave some of these undefined, and CPUs differ in what they then hold.
const STATUS_FLAGS: u64 = 0x8d5;

/// What the snapshot says of one address space.
#[derive(Default)]
struct Space {
    protections: RangeMap<u64, u32>,
    /// The private mappings, less their guard regions, each with its address and its backing.
    private: RangeMap<u64, (Addr, Backing)>,
    stored: RangeSet<u64>,
}

struct Verifier<'a> {
    replayer: &'a Replayer,
    pages: PageReader,
    current: ThreadId,
    threads: BTreeSet<ThreadId>,
    spaces: BTreeMap<ThreadId, Space>,
    /// The parts of objects that are to be zeros.
    cleared: BTreeMap<ObjectId, RangeSet<u64>>,
}

/// `start` starts at the snapshot, and the replayer is just where that is.
pub fn verify(replayer: &mut Replayer, start: &Trace) -> Result<()> {
    let (pages, threads, spaces, cleared) = Default::default();
    let verifier = Verifier { replayer, pages, current: ThreadId(1), threads, spaces, cleared };
    verifier.run(start).map_err(|error| replayer.locate(error))
}

impl Verifier<'_> {
    fn run(mut self, start: &Trace) -> Result<()> {
        let (mut cursor, number) = (start.cursor(), self.replayer.position().event_number());
        ensure!(number == start.stops_before(), damaged("a snapshot is not where it claims to be"));
        for _ in start.first_index()..self.replayer.position().index() {
            let entry = cursor.read()?.ok_or_else(|| damaged("a snapshot has too few events"))?;
            self.follow(start, &entry.event())?;
        }
        let mut threads = self.replayer.processes().threads();
        if let Some((_, thread)) = threads.find(|(id, _)| !self.threads.contains(id)) {
            return Err(unequal(format_args!("a further thread, {}", thread.tid)));
        }
        self.spaces.iter().try_for_each(|(thread, space)| self.check_space(*thread, space))?;
        self.cleared.iter().try_for_each(|(id, zeros)| self.check_zeros(*id, zeros))
    }

    fn follow(&mut self, trace: &Trace, event: &Event) -> Result<()> {
        match *event {
            Event::Switch(thread) => self.current = thread,
            Event::Map { range, protection, backing } if !numbers(range).is_empty() => {
                let space = self.spaces.entry(self.current).or_default();
                space.protections.insert(numbers(range), protection);
                if !matches!(backing, Backing::Shared { .. }) {
                    space.private.insert(numbers(range), (range.start, backing));
                }
            }
            Event::Advise { range, advice: MADV_GUARD_INSTALL } if !numbers(range).is_empty() => {
                self.spaces.entry(self.current).or_default().private.remove(numbers(range));
            }
            Event::ObjectClear { id, offset, length } if offset.saturating_add(length) > offset => {
                self.cleared.entry(id).or_default().insert(offset..offset.saturating_add(length));
            }
            Event::SetRegisters { registers, extended } => {
                self.threads.insert(self.current);
                self.check_registers(&registers, extended.0)?;
            }
            Event::Pages(ref pages) => self.check_pages(trace, pages)?,
            _ => {}
        }
        Ok(())
    }

    fn check_registers(&self, expected: &Registers, extended: &[u8]) -> Result<()> {
        let thread = self.thread(self.current)?;
        let patches = self.replayer.processes().space_of(thread).patches();
        let [expected, found] = [expected, &thread.registers].map(|it| {
            // A syscall leaves the flags in `r11`.
            let r11 = if it.rcx == it.rip { it.r11 & !STATUS_FLAGS } else { it.r11 };
            let (rip, eflags) = (patches.origin(it.ip()).0, it.eflags & !STATUS_FLAGS);
            Registers { rip, eflags, r11, ..it.normalized() }
        });
        let differences = stops::differences(&expected, &found);
        ensure!(
            differences.is_empty(),
            unequal(format_args!("thread {}{differences}", thread.tid))
        );
        ensure!(
            are_same_vectors(&self.replayer.relayout().apply(extended), thread.extended.area()),
            unequal(format_args!("other vector registers in thread {}", thread.tid))
        );
        Ok(())
    }

    fn check_pages(&mut self, trace: &Trace, pages: &Pages) -> Result<()> {
        let (mut reader, mut found) = (std::mem::take(&mut self.pages), Vec::new());
        reader.read(trace, pages, &mut |start, expected| {
            let range = numbers(Span { start, length: expected.len() as u64 });
            ensure!(!range.is_empty(), damaged("a snapshot has pages at an impossible place"));
            found.clear();
            found.resize(expected.len(), 0);
            if let Some(id) = pages.object {
                self.cleared.entry(id).or_default().remove(range);
                self.replayer.objects().file_to_map(id)?.read_at(&mut found, start.0)?;
                return compare(start, expected, &found, &|| format!("object {}", id.0));
            }
            self.spaces.entry(self.current).or_default().stored.insert(range);
            let length = self.host(self.current)?.memory().peek(start, &mut found);
            compare(start, expected, &found[..length], &|| self.name(self.current))
        })?;
        self.pages = reader;
        Ok(())
    }

    /// Checks the mappings, and that each page which the snapshot lacks is as its mapping made it.
    fn check_space(&self, thread: ThreadId, space: &Space) -> Result<()> {
        let (task, name) = (self.host(thread)?.task(), || self.name(thread));
        let mut mappings = maps::read(task)?;
        // Some kernels keep the replay from unmapping its own vDSO.
        mappings.retain(|it| !it.name.to_string_lossy().starts_with("[v"));
        mappings.retain(|it| !it.range.overlaps(RESERVED) && it.range.start < KERNEL_SPACE);
        let found: RangeMap<_, _> =
            mappings.iter().map(|it| (numbers(it.range), it.protection)).collect();
        let (mut expected, mut found) = (space.protections.iter(), found.iter());
        let mut pairs = std::iter::from_fn(|| {
            Some([expected.next(), found.next()]).filter(|it| *it != [None; 2])
        });
        if let Some([expected, found]) = pairs.find(|[expected, found]| expected != found) {
            let at =
                Addr([expected, found].iter().flatten().map(|(it, _)| it.start).min().unwrap_or(0));
            return Err(unequal(format_args!("another mapping at {at} in {}", name())));
        }

        let lacking = space.private.iter().flat_map(|(range, _)| space.stored.gaps(range));
        let lacking: Vec<_> =
            lacking.map(|it| Span::between(Addr(it.start), Addr(it.end))).collect();
        let (mut outcome, mut expected) = (Ok(()), Vec::new());
        let read = read_own_pages(task, &lacking, &mut |start, found| {
            expected.clear();
            expected.resize(found.len(), 0);
            if let Some(&(first, Backing::Private { object, offset })) = space.private.get(&start) {
                let file = self.replayer.objects().file_to_map(object).map_err(io::Error::other)?;
                file.read_at(&mut expected, offset.wrapping_add(start - first.0))?;
            }
            outcome = compare(Addr(start), &expected, found, &name);
            outcome.as_ref().map(drop).map_err(|_| io::ErrorKind::Other.into())
        });
        outcome.and_then(|()| Ok(read?))
    }

    fn check_zeros(&self, id: ObjectId, zeros: &RangeSet<u64>) -> Result<()> {
        let (file, mut first) = (self.replayer.objects().file_to_map(id)?, None);
        for range in zeros.iter() {
            read_file_pages(file, range.clone(), &mut |start, found| {
                let page = found.chunks(PAGE).position(|page| page != [0; PAGE]);
                first = first.or(page.map(|page| Addr(start + (page * PAGE) as u64)));
                Ok(())
            })?;
        }
        first.map_or(Ok(()), |at| Err(unequal(format_args!("data at {at} in object {}", id.0))))
    }

    fn thread(&self, id: ThreadId) -> Result<&ReplayedThread> {
        self.replayer
            .processes()
            .thread(id)
            .ok_or_else(|| unequal("that one of its threads is missing"))
    }

    fn host(&self, thread: ThreadId) -> Result<&HostTask> {
        Ok(self.replayer.processes().space_of(self.thread(thread)?).host_to_read())
    }

    fn name(&self, thread: ThreadId) -> String {
        format!("process {}", self.thread(thread).map_or(0, |it| it.process.pid))
    }
}

fn compare(start: Addr, expected: &[u8], found: &[u8], name: &dyn Fn() -> String) -> Result<()> {
    if expected == found {
        return Ok(());
    }
    let at = start + expected.iter().zip(found).take_while(|(a, b)| a == b).count() as u64;
    Err(unequal(format_args!("other bytes at {at} in {}", name())))
}

fn unequal(found: impl std::fmt::Display) -> anyhow::Error {
    mismatch("the state that the snapshot here holds", found)
}

fn numbers(span: Span) -> std::ops::Range<u64> {
    span.start.0..span.end().0
}

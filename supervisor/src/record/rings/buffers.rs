//! Provided buffers, from which the kernel chooses when data arrives. It is given their stand-ins.

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;

use rrpage::record::Watch;
use trace_format::syscalls::uring::Sqe;
use trace_format::{Addr, Span};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::home::{Caller, Home};

/// Where a ring of buffers has its tail, which takes the last field of its first entry.
const TAIL: u64 = 14;

#[derive(Default)]
pub struct Buffers(Vec<Group>);

struct Group {
    id: u16,
    home: Rc<Home>,
    /// The id and the home of each that the kernel has, the oldest first.
    buffers: VecDeque<(u16, Span)>,
    ring: Option<BufferRing>,
}

/// The kernel's ring is the mirror of the program's.
#[derive(Clone, Copy)]
struct BufferRing {
    home: Span,
    place: u64,
    tail: u16,
}

/// `io_uring_buf`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    address: u64,
    length: u32,
    id: u16,
    tail: u16,
}

impl Buffers {
    /// Whether this address space can use the group. The kernel knows its buffers only by their places.
    pub fn is_open_to(&self, id: u16, home: &Rc<Home>) -> bool {
        self.0.iter().all(|it| it.id != id || Rc::ptr_eq(&it.home, home))
    }

    /// For `OP_PROVIDE_BUFFERS`. Gives the address for the kernel.
    pub fn provide(&mut self, caller: &mut Caller, sqe: &Sqe) -> io::Result<u64> {
        let ids = sqe.off..sqe.off.saturating_add(sqe.fd.into());
        let group = self.group(sqe.buf_index, caller.home);
        if ids.end > 1 << 16 || group.ring.is_some() {
            return Ok(sqe.addr);
        }
        // Those with the same ids were removed, or never got to the kernel.
        group.buffers.retain(|(id, _)| !ids.contains(&u64::from(*id)));
        if caller.witness.is_none() {
            return Ok(sqe.addr);
        }
        let (start, length) = (Addr(sqe.addr), u64::from(sqe.len));
        let place = caller.expose(Span { start, length: length * u64::from(sqe.fd) })?;
        let buffer = |id| (id as u16, Span { start: start + (id - sqe.off) * length, length });
        group.buffers.extend(ids.map(buffer));
        Ok(place)
    }

    /// For a ring that has been registered at `place`.
    pub fn add_ring(&mut self, id: u16, home: &Rc<Home>, span: Span, place: u64) {
        self.remove(id);
        self.group(id, home).ring = Some(BufferRing { home: span, place, tail: 0 });
    }

    pub fn has_ring_at(&self, address: Addr) -> bool {
        self.0.iter().any(|it| it.ring.is_some_and(|ring| ring.home.start == address))
    }

    pub fn remove(&mut self, id: u16) {
        self.0.retain(|it| it.id != id);
    }

    /// The home of a buffer that the kernel has used. `None` if it wrote there itself.
    pub fn take(&mut self, group: u16, id: u16) -> Option<Span> {
        let buffers = &mut self.0.iter_mut().find(|it| it.id == group)?.buffers;
        let (_, span) = buffers.remove(buffers.iter().position(|(other, _)| *other == id)?)?;
        Some(span).filter(|it| it.length != 0)
    }

    pub fn have_grown(&self, home: &Rc<Home>) -> bool {
        self.rings_in(home).any(|ring| tail_of(home, &ring).is_some_and(|tail| tail != ring.tail))
    }

    /// Gives the kernel what the program has added to its rings. While recording, that takes a `caller`.
    pub fn forward(&mut self, home: &Rc<Home>, mut caller: Option<&mut Caller>) -> io::Result<()> {
        for group in self.0.iter_mut().filter(|it| Rc::ptr_eq(&it.home, home)) {
            let Some(ring) = &mut group.ring else { continue };
            let Some(tail) = tail_of(home, ring).filter(|tail| *tail != ring.tail) else {
                continue;
            };
            for _ in 0..tail.wrapping_sub(ring.tail) {
                let at = ring.home.start + u64::from(ring.tail) * 16 % ring.home.length;
                let Some(mut entry) = home.read_value::<Entry>(at.0) else { break };
                let mut span = Span { start: Addr(entry.address), length: 0 };
                if let Some(caller) = &mut caller {
                    span.length = entry.length.into();
                    entry.address = caller.expose(span)?;
                }
                home.mirror.write(at, &entry.as_bytes()[..TAIL as usize])?;
                group.buffers.push_back((entry.id, span));
                ring.tail = ring.tail.wrapping_add(1);
            }
            home.mirror.write(ring.home.start + TAIL, ring.tail.as_bytes())?;
        }
        Ok(())
    }

    pub fn watches(&self, home: &Rc<Home>) -> impl Iterator<Item = Watch> {
        self.rings_in(home).filter(|ring| tail_of(home, ring).is_some()).map(|ring| Watch {
            words: [ring.home.start.0, ring.place].map(|start| start + TAIL - 2),
            mask: 0xffff_0000,
        })
    }

    pub fn list_busy(&self, home: &Rc<Home>, busy: &mut Vec<Span>) {
        for group in self.0.iter().filter(|it| Rc::ptr_eq(&it.home, home)) {
            busy.extend(
                group.buffers.iter().map(|(_, span)| *span).chain(group.ring.map(|it| it.home)),
            );
        }
    }

    fn rings_in(&self, home: &Rc<Home>) -> impl Iterator<Item = BufferRing> {
        self.0.iter().filter(|it| Rc::ptr_eq(&it.home, home)).filter_map(|it| it.ring)
    }

    fn group(&mut self, id: u16, home: &Rc<Home>) -> &mut Group {
        let position = self.0.iter().position(|it| it.id == id).unwrap_or_else(|| {
            self.0.push(Group { id, home: home.clone(), buffers: VecDeque::new(), ring: None });
            self.0.len() - 1
        });
        &mut self.0[position]
    }
}

/// `None` if the program has unmapped the ring.
fn tail_of(home: &Home, ring: &BufferRing) -> Option<u16> {
    home.read_value(ring.home.start.0 + TAIL)
}

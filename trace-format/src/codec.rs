//! The events that most calls log, written and read as `postcard` does it and
//! several times faster.

use core::num::NonZero;

use crate::{Addr, Bytes, Call, Completion, Event, Instruction};

/// The most that is written here, a varint's spare bytes included.
const ROOM: usize = 128;

/// Positions in [`Event`].
const ENTER: u8 = 1;
const RETURN: u8 = 2;
const WRITE: u8 = 3;
const INSTRUCTION: u8 = 17;
const INPUT: u8 = 36;
const COMPLETION: u8 = 44;

/// The bit in each byte of a varint that says that another follows.
const MORE: u64 = 0x8080_8080_8080_8080;

pub struct Encoder<'a> {
    room: &'a mut [u8; ROOM],
    length: usize,
}

impl<'a> Encoder<'a> {
    #[inline(always)]
    pub fn new(room: &'a mut [u8; ROOM]) -> Self {
        Self { room, length: 0 }
    }

    /// Like the next three, it returns the event's length.
    #[inline(always)]
    pub fn enter(mut self, call: &Call) -> usize {
        self.put([ENTER]);
        self.varint(call.number.into());
        self.put([call.args.len() as u8]);
        for arg in &call.args {
            self.varint(*arg);
        }
        self.varint(call.resume.0);
        self.put(call.digest.to_le_bytes());
        self.length
    }

    #[inline(always)]
    pub fn result(mut self, result: i64) -> usize {
        self.put([RETURN]);
        self.varint((result << 1 ^ result >> 63) as u64);
        self.length
    }

    #[inline(always)]
    pub fn input(mut self, address: Addr, length: u32, digest: u32) -> usize {
        self.put([INPUT]);
        self.varint(address.0);
        self.varint(length.into());
        self.put(digest.to_le_bytes());
        self.length
    }

    /// A `Write` up to its bytes.
    #[inline(always)]
    pub fn start_of_write(mut self, address: Addr, length: usize) -> usize {
        self.put([WRITE]);
        self.varint(address.0);
        self.varint(length as u64);
        self.length
    }

    #[inline(always)]
    fn put<const N: usize>(&mut self, bytes: [u8; N]) {
        self.room[self.length..][..N].copy_from_slice(&bytes);
        self.length += N;
    }

    #[inline(always)]
    fn varint(&mut self, value: u64) {
        if value < 1 << 7 {
            return self.put([value as u8]);
        }
        // Spreads the low 56 bits out, seven to a byte.
        let bytes = value & 0x0fff_ffff | (value & 0x00ff_ffff_f000_0000) << 4;
        let bytes = bytes & 0x0000_3fff_0000_3fff | (bytes & 0x0fff_c000_0fff_c000) << 2;
        let bytes = bytes & 0x007f_007f_007f_007f | (bytes & 0x3f80_3f80_3f80_3f80) << 1;
        if value < 1 << 56 {
            let spare = bytes.leading_zeros() / 8;
            self.put((bytes | MORE >> 8 >> (8 * spare)).to_le_bytes());
            self.length -= spare as usize;
        } else {
            self.put((bytes | MORE).to_le_bytes());
            // The top bit says both that a byte follows and what it holds.
            self.put([(value >> 56) as u8, 1]);
            self.length -= usize::from(value < 1 << 63);
        }
    }
}

impl<'a> Event<'a> {
    /// Decodes the event at the start of `bytes`, and moves past it.
    #[inline(always)]
    pub fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        let mut decoder = Decoder(bytes);
        let event;
        (event, *bytes) = match decoder.common_event() {
            Some(event) => (event, decoder.0),
            None => postcard::take_from_bytes(bytes).ok()?,
        };
        Some(event)
    }

    /// Moves past whole calls, several times faster than they could be decoded. Each has changed
    /// nothing but memory, has a number that is not `wanted`, and is followed at once by another `Enter`.
    #[inline]
    pub fn skip_calls(bytes: &mut &'a [u8], wanted: impl Fn(u32) -> bool) -> Skipped {
        let (mut decoder, mut skipped) = (Decoder(bytes), Skipped::default());
        while let Some((number, events)) = decoder.skip_call()
            && decoder.0.first() == Some(&ENTER)
            && !wanted(number)
        {
            skipped = Skipped { calls: skipped.calls + 1, events: skipped.events + events };
            *bytes = decoder.0;
        }
        skipped
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Skipped {
    pub calls: u64,
    pub events: u64,
}

/// It gives up on anything unusual, such as a number of more than 56 bits.
struct Decoder<'a>(&'a [u8]);

impl<'a> Decoder<'a> {
    #[inline(always)]
    fn common_event(&mut self) -> Option<Event<'a>> {
        match *self.0.split_off_first()? {
            ENTER => {
                let number = self.short_varint()?;
                let mut args = heapless::Vec::new();
                for _ in 0..self.short_varint()? {
                    args.push(self.varint()?).ok()?;
                }
                let resume = Addr(self.varint()?);
                let digest = self.digest()?;
                Some(Event::Enter(Call { number, args, resume, digest }))
            }
            RETURN => Some(Event::Return(self.signed()?)),
            WRITE => Some(Event::Write { address: Addr(self.varint()?), bytes: self.bytes()? }),
            INPUT => {
                let (address, length) = (Addr(self.varint()?), self.short_varint()?);
                let digest = self.digest()?;
                Some(Event::Input { address, length, digest })
            }
            INSTRUCTION => {
                let kind =
                    *[Instruction::Rdtsc, Instruction::Rdtscp].get(self.short_varint()? as usize)?;
                Some(Event::Instruction {
                    kind,
                    address: Addr(self.varint()?),
                    values: self.four()?,
                })
            }
            COMPLETION => {
                let (number, args, result) = (self.short_varint()?, self.four()?, self.signed()?);
                Some(Event::Completion(Completion { number, args, result, name: self.bytes()? }))
            }
            _ => None,
        }
    }

    /// Gives the number of the call, and how many events it has from its `Enter` to its `Return`.
    #[inline(always)]
    fn skip_call(&mut self) -> Option<(u32, u64)> {
        let (&ENTER, rest) = self.0.split_first()? else { return None };
        self.0 = rest;
        let (number, arity, mut events) = (self.short_varint()?, self.short_varint()?, 2);
        (arity <= 6).then_some(())?;
        for _ in 0..arity + 1 {
            self.varint()?;
        }
        self.digest()?;
        loop {
            let kind;
            (kind, self.0) = self.0.split_first()?;
            match *kind {
                RETURN => return self.varint().and(Some((number, events))),
                WRITE => _ = (self.varint()?, self.bytes()?),
                INPUT => _ = (self.varint()?, self.short_varint()?, self.digest()?),
                COMPLETION => {
                    _ = (self.short_varint()?, self.four()?, self.varint()?, self.bytes()?)
                }
                _ => return None,
            }
            events += 1;
        }
    }

    #[inline(always)]
    fn bytes(&mut self) -> Option<Bytes<'a>> {
        let length = self.varint()? as usize;
        let bytes;
        (bytes, self.0) = self.0.split_at_checked(length)?;
        Some(Bytes(bytes))
    }

    #[inline(always)]
    fn digest(&mut self) -> Option<u32> {
        let bytes;
        (bytes, self.0) = self.0.split_first_chunk()?;
        Some(u32::from_le_bytes(*bytes))
    }

    #[inline(always)]
    fn four(&mut self) -> Option<[u64; 4]> {
        Some([self.varint()?, self.varint()?, self.varint()?, self.varint()?])
    }

    #[inline(always)]
    fn signed(&mut self) -> Option<i64> {
        let folded = self.varint()? as i64;
        Some(folded >> 1 ^ -(folded & 1))
    }

    #[inline(always)]
    fn short_varint(&mut self) -> Option<u32> {
        let before = self.0.len();
        let value = self.varint()?;
        (before - self.0.len() <= 4).then_some(value as u32)
    }

    #[inline(always)]
    fn varint(&mut self) -> Option<u64> {
        let word = u64::from_le_bytes(*self.0.first_chunk()?);
        if word & 0x80 == 0 {
            self.0 = &self.0[1..];
            return Some(word & 0x7f);
        }
        let ends = NonZero::new(!word & MORE)?;
        self.0 = &self.0[ends.trailing_zeros() as usize / 8 + 1..];
        let bits = word & (ends.get() ^ (ends.get() - 1));
        let bits = bits & 0x007f_007f_007f_007f | (bits & 0x7f00_7f00_7f00_7f00) >> 1;
        let bits = bits & 0x0000_3fff_0000_3fff | (bits & 0x3fff_0000_3fff_0000) >> 2;
        Some(bits & 0x0fff_ffff | (bits & 0x0fff_ffff_0000_0000) >> 4)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Registers;

    fn check(event: &Event, rest: &[u8], encode: impl FnOnce(Encoder) -> usize) {
        let (mut room, mut buffer) = ([0xff; ROOM], [0; 512]);
        let length = encode(Encoder::new(&mut room));
        let expected = postcard::to_slice(event, &mut buffer).unwrap();
        assert_eq!(expected.split_at(length), (&room[..length], rest), "{event:?}");
        check_reading(buffer, length);
    }

    /// Damaged or not, an event reads the same.
    fn check_reading(buffer: [u8; 512], length: usize) {
        for (at, flip) in (0..length).flat_map(|at| [0, 1, 0x80].map(|flip| (at, flip))) {
            let mut bytes = buffer;
            bytes[at] ^= flip;
            let mut rest = &bytes[..];
            let taken = Event::take(&mut rest).map(|event| (event, rest));
            assert_eq!(taken, postcard::take_from_bytes(&bytes).ok());
        }
    }

    #[test]
    fn only_whole_calls_before_another_are_skipped() {
        let registers = Registers { rip: 1 << 46, rsi: 300, ..Registers::default() };
        let enter = |number| Event::Enter(Call::new(number, 3, &registers));
        let (address, name) = (Addr(1 << 40), Bytes(&[ENTER; 200]));
        let events = [
            enter(0),
            Event::Write { address, bytes: name },
            Event::Input { address, length: 9, digest: !0 },
            Event::Completion(Completion { number: 17, args: [500; 4], result: -1, name }),
            Event::Return(-200),
            enter(1),
            Event::Return(0),
            enter(2),
            Event::Return(0),
            Event::Clock(u64::MAX),
        ];
        let (mut buffer, mut starts) = ([0; 1024], [0; 11]);
        for (index, event) in events.iter().enumerate() {
            let room = &mut buffer[starts[index]..];
            starts[index + 1] = starts[index] + postcard::to_slice(event, room).unwrap().len();
        }
        let skip = |end: usize, wanted: u32| {
            let mut rest = &buffer[..end];
            let Skipped { calls, events } = Event::skip_calls(&mut rest, |it| it == wanted);
            assert_eq!(end - rest.len(), starts[events as usize]);
            (calls, events)
        };
        assert_eq!([9, 1, 0].map(|wanted| skip(starts[10], wanted)), [(2, 7), (1, 5), (0, 0)]);
        (0..=starts[5]).for_each(|end| assert_eq!(skip(end, 9), (0, 0)));
    }

    #[test]
    fn it_agrees_with_postcard_at_every_width() {
        let patterns = [1 << 63, u64::MAX, 0x9e37_79b9_7f4a_7c15, 0];
        for value in (0..64).flat_map(|shift| patterns.map(|pattern| pattern >> shift)) {
            for result in [value as i64, !value as i64] {
                check(&Event::Return(result), &[], |it| it.result(result));
            }
            let (address, bytes) = (Addr(value), &[7; 256][..value as u8 as usize]);
            let write = Event::Write { address, bytes: Bytes(bytes) };
            check(&write, bytes, |it| it.start_of_write(address, bytes.len()));
            let (length, digest) = (value as u32, !value as u32);
            let input = Event::Input { address, length, digest };
            check(&input, &[], |it| it.input(address, length, digest));
            let (kind, values) = (Instruction::Rdtscp, [value, 1, value >> 9, 0]);
            let (result, name) = (value as i64, Bytes(b"name"));
            let completion = Completion { number: 17, args: values, result, name };
            for (position, event) in [
                (INSTRUCTION, Event::Instruction { kind, address, values }),
                (COMPLETION, Event::Completion(completion)),
            ] {
                let mut buffer = [0; 512];
                let length = postcard::to_slice(&event, &mut buffer).unwrap().len();
                assert_eq!(buffer[0], position);
                check_reading(buffer, length);
            }
            let mut registers = Registers { rip: value, ..Registers::default() };
            registers.set_syscall_args([value; 6]);
            for arity in 0..=6 {
                let call = Call::new(value as u32, arity, &registers);
                check(&Event::Enter(call.clone()), &[], |it| it.enter(&call));
            }
        }
    }
}

//! The connection to a debugger: packet framing, acknowledgements and Ctrl-C.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// The longest packet that a debugger may send, and about the longest that it will ask for.
pub const MAX_PACKET: usize = 128 << 10;
const INTERRUPT: u8 = 0x03;

pub struct Link {
    stream: BufReader<TcpStream>,
    acknowledging: bool,
    /// Kept in case the debugger asks for it again.
    last_sent: Vec<u8>,
}

impl Link {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { stream: BufReader::new(stream), acknowledging: true, last_sent: Vec::new() })
    }

    /// The next packet's body, or `None` once the debugger has gone.
    pub fn receive(&mut self) -> io::Result<Option<Vec<u8>>> {
        match self.read_packet() {
            Err(error) if is_hang_up(&error) => Ok(None),
            result => result.map(Some),
        }
    }

    fn read_packet(&mut self) -> io::Result<Vec<u8>> {
        loop {
            match self.read_bytes()? {
                [b'$'] => {}
                [b'-'] if self.acknowledging => {
                    self.stream.get_ref().write_all(&self.last_sent)?;
                    continue;
                }
                // An acknowledgement, or a Ctrl-C that crossed a stop.
                _ => continue,
            }
            let mut body = Vec::new();
            (&mut self.stream).take(MAX_PACKET as u64).read_until(b'#', &mut body)?;
            if body.len() == MAX_PACKET {
                return Err(io::Error::other("the debugger sent an oversized packet"));
            }
            body.pop();
            let intact = number(&self.read_bytes::<2>()?) == Some(checksum(&body).into());
            if self.acknowledging {
                self.stream.get_ref().write_all(if intact { b"+" } else { b"-" })?;
            }
            if intact || !self.acknowledging {
                return Ok(body);
            }
        }
    }

    fn read_bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.stream.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// A debugger that has gone is noticed by the next [`Self::receive`].
    pub fn send(&mut self, body: &[u8]) -> io::Result<()> {
        self.last_sent = frame(body);
        match self.stream.get_ref().write_all(&self.last_sent) {
            Err(error) if is_hang_up(&error) => Ok(()),
            result => result,
        }
    }

    pub fn stop_acknowledging(&mut self) {
        self.acknowledging = false;
    }

    /// Whether the debugger has asked for a stop, or has gone. It never blocks.
    pub fn interrupted(&mut self) -> bool {
        while !self.stream.buffer().is_empty() || self.is_readable() {
            match self.stream.fill_buf() {
                Ok([] | [INTERRUPT | b'$', ..]) | Err(_) => return true,
                Ok(_) => self.stream.consume(1),
            }
        }
        false
    }

    fn is_readable(&self) -> bool {
        let mut watched = [PollFd::new(self.stream.get_ref(), PollFlags::IN)];
        poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
}

fn checksum(body: &[u8]) -> u8 {
    body.iter().fold(0, |sum, byte| sum.wrapping_add(*byte))
}

pub fn frame(body: &[u8]) -> Vec<u8> {
    [b"$", body, format!("#{:02x}", checksum(body)).as_bytes()].concat()
}

/// Appends bytes in the protocol's binary form.
pub fn escape_into(packet: &mut Vec<u8>, bytes: &[u8]) {
    for &byte in bytes {
        match byte {
            b'#' | b'$' | b'}' | b'*' => packet.extend([b'}', byte ^ 0x20]),
            _ => packet.push(byte),
        }
    }
}

pub fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)])).collect()
}

pub fn unhex(digits: &[u8]) -> Option<Vec<u8>> {
    digits.chunks(2).map(|pair| number(pair).filter(|_| pair.len() == 2).map(|n| n as u8)).collect()
}

/// Parses a number, which the protocol always gives in hexadecimal.
pub fn number(digits: &[u8]) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

/// Splits off what precedes the first `separator`, or everything where there is none.
pub fn split(bytes: &[u8], separator: u8) -> (&[u8], &[u8]) {
    memchr::memchr(separator, bytes).map_or((bytes, &[]), |at| (&bytes[..at], &bytes[at + 1..]))
}

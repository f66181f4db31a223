//! The connection to a client: packet framing, acknowledgements and Ctrl-C.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// The longest packet that a client may send, and about the longest that it will ask for.
pub const MAX_PACKET: usize = 128 << 10;
const INTERRUPT: u8 = 0x03;

/// A packet as it arrived: `$`, its body, `#` and two digits of checksum.
pub struct Packet(Vec<u8>);

impl Packet {
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn body(&self) -> &[u8] {
        &self.0[1..self.0.len() - 3]
    }

    fn is_intact(&self) -> bool {
        hex::decode(&self.0[self.0.len() - 2..]).is_ok_and(|sum| sum == [checksum(self.body())])
    }
}

pub struct Link {
    stream: BufReader<TcpStream>,
    acknowledging: bool,
    /// Kept in case the client asks for it again.
    last_sent: Vec<u8>,
    /// Whether the client has sent a Ctrl-C that has yet to have its effect.
    has_interrupt: bool,
}

impl Link {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let stream = BufReader::new(stream);
        Ok(Self { stream, acknowledging: true, last_sent: Vec::new(), has_interrupt: false })
    }

    /// Waits for the next packet. It returns `None` once the client has gone.
    pub fn receive(&mut self) -> io::Result<Option<Packet>> {
        match self.read_packet() {
            Err(error) if is_hang_up(&error) => Ok(None),
            result => result.map(Some),
        }
    }

    fn read_packet(&mut self) -> io::Result<Packet> {
        loop {
            match self.read_bytes()? {
                [b'$'] => {}
                [b'-'] if self.acknowledging => {
                    self.stream.get_ref().write_all(&self.last_sent)?;
                    continue;
                }
                // It crossed a stop, from which gdb may resume without the user seeing it.
                [INTERRUPT] => {
                    self.has_interrupt = true;
                    continue;
                }
                _ => continue,
            }
            let mut bytes = vec![b'$'];
            (&mut self.stream).take(MAX_PACKET as u64).read_until(b'#', &mut bytes)?;
            if bytes.len() > MAX_PACKET {
                return Err(io::Error::other("the debugger sent an oversized packet"));
            }
            bytes.extend(self.read_bytes::<2>()?);
            let packet = Packet(bytes);
            if !self.acknowledging {
                return Ok(packet);
            }
            self.stream.get_ref().write_all(if packet.is_intact() { b"+" } else { b"-" })?;
            if packet.is_intact() {
                return Ok(packet);
            }
        }
    }

    fn read_bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.stream.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    pub fn send(&mut self, body: &[u8]) -> io::Result<()> {
        self.send_framed([b"$", body, b"#", hex::encode([checksum(body)]).as_bytes()].concat())
    }

    /// Sends whole packets. If the client has gone, the next [`Self::receive`] says so.
    pub fn send_framed(&mut self, packets: Vec<u8>) -> io::Result<()> {
        if packets.is_empty() {
            return Ok(());
        }
        self.last_sent = packets;
        match self.stream.get_ref().write_all(&self.last_sent) {
            Err(error) if is_hang_up(&error) => Ok(()),
            result => result,
        }
    }

    pub fn stop_acknowledging(&mut self) {
        self.acknowledging = false;
    }

    /// Whether the client has asked for a stop, or has gone. It never blocks.
    pub fn interrupted(&mut self) -> bool {
        while !self.stream.buffer().is_empty() || self.is_readable() {
            match self.stream.fill_buf() {
                Ok([] | [b'$', ..]) | Err(_) => return true,
                Ok([INTERRUPT, ..]) => self.has_interrupt = true,
                Ok(_) => {}
            }
            self.stream.consume(1);
        }
        self.has_interrupt
    }

    pub fn forget_interrupt(&mut self) {
        self.has_interrupt = false;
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

/// Appends binary data to a packet's body, escaping the bytes that frame packets.
pub fn append_binary(body: &mut Vec<u8>, data: &[u8]) {
    for &byte in data {
        match byte {
            b'#' | b'$' | b'}' | b'*' => body.extend([b'}', byte ^ 0x20]),
            _ => body.push(byte),
        }
    }
}

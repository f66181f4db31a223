//! `/proc/PID/maps` and `smaps`.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};
use rrpage::layout::RESERVED;
use trace_format::{Addr, Span};

use super::dir::ProcDir;
use crate::faults;

/// Below this, the kernel maps nothing for an ordinary user.
pub const LOWEST: Addr = Addr(64 << 10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Span,
    /// `PROT_*` bits.
    pub protection: u32,
    pub shared: bool,
    pub offset: u64,
    /// The major and the minor number of the file system's device.
    pub device: [u32; 2],
    /// Zero for private anonymous memory.
    pub inode: u64,
    /// A path, a label such as `[stack]`, or nothing.
    pub name: PathBuf,
}

impl Mapping {
    /// Whether it is no part of a recorded program's memory, which has only shadows of the kernel's rings.
    pub fn is_recorders(&self) -> bool {
        let is_ring = |name| self.name.as_os_str() == name;
        self.range.overlaps(RESERVED)
            || self.shared && ["anon_inode:[io_uring]", "/[aio] (deleted)"].into_iter().any(is_ring)
    }
}

/// The task's mappings, in order of address.
pub fn read(task: impl Into<ProcDir>) -> io::Result<Vec<Mapping>> {
    faults::check()?;
    // Each read makes the kernel find its place again, so they should be few.
    let mut text = Vec::with_capacity(16 << 10);
    fs::File::open(task.into().path("maps"))?.take(u64::MAX).read_to_end(&mut text)?;
    Ok(text.split(|byte| *byte == b'\n').filter_map(parse).collect())
}

/// The first `count` of them, at a cost that does not depend on how many follow.
pub fn read_lowest(task: impl Into<ProcDir>, count: usize) -> io::Result<Vec<Mapping>> {
    let lines = BufReader::new(File::open(task.into().path("maps"))?).split(b'\n').take(count);
    lines.filter_map(|line| line.map(|line| parse(&line)).transpose()).collect()
}

/// The mapping that holds `address`.
pub fn at(task: impl Into<ProcDir>, address: Addr) -> io::Result<Mapping> {
    let mapping = read(task)?.into_iter().find(|it| it.range.contains(address));
    mapping.ok_or_else(|| io::Error::other(format!("nothing is mapped at {address}")))
}

fn parse(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |byte| *byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let (start, end) = text()?.split_once('-')?;
    let (flags, offset, device, inode) = (text()?, text()?, text()?, text()?);
    let (major, minor) = device.split_once(':')?;
    let protection = [('r', PROT_READ), ('w', PROT_WRITE), ('x', PROT_EXEC)]
        .into_iter()
        .filter_map(|(letter, bit)| flags.contains(letter).then_some(bit))
        .sum();
    Some(Mapping {
        range: Span::between(Addr(hex(start)?), Addr(hex(end)?)),
        protection,
        shared: flags.ends_with('s'),
        offset: hex(offset)?,
        device: [hex(major)? as u32, hex(minor)? as u32],
        inode: inode.parse().ok()?,
        name: unescape(fields.next().unwrap_or_default().trim_ascii_start()),
    })
}

/// The kernel writes a newline in a path as `\012`, and escapes nothing else.
fn unescape(mut name: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    while let Some(at) = memchr::memmem::find(name, br"\012") {
        path.extend(name[..at].iter().chain(b"\n"));
        name = &name[at + 4..];
    }
    OsStr::from_bytes(&[&path, name].concat()).into()
}

/// What `smaps` adds to a mapping.
#[derive(Default)]
pub struct Details {
    flags: String,
    pub is_partly_swapped: bool,
    /// Whether it has pages in memory that no file backs.
    pub has_own_pages: bool,
}

impl Details {
    /// `flag` is one of the two-letter codes of `VmFlags`.
    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags().any(|known| known == flag)
    }

    pub fn flags(&self) -> impl Iterator<Item = &str> {
        self.flags.split_whitespace()
    }
}

/// Much slower than [`read`]: the kernel walks the page tables.
pub fn read_in_detail(task: impl Into<ProcDir>) -> io::Result<Vec<(Mapping, Details)>> {
    faults::check()?;
    let mut all: Vec<(Mapping, Details)> = Vec::new();
    for line in fs::read(task.into().path("smaps"))?.split(|byte| *byte == b'\n') {
        if let Some(mapping) = parse(line) {
            all.push((mapping, Details::default()));
        } else if let Some((_, details)) = all.last_mut() {
            match str::from_utf8(line).ok().and_then(|line| line.split_once(':')) {
                Some(("VmFlags", flags)) => details.flags = flags.into(),
                Some(("Anonymous" | "Private_Hugetlb", size)) => {
                    details.has_own_pages |= size.trim() != "0 kB"
                }
                Some(("Swap", size)) => details.is_partly_swapped = size.trim() != "0 kB",
                _ => {}
            }
        }
    }
    Ok(all)
}

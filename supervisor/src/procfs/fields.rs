//! Files that have a `Name: value` on each line, such as `status`, `meminfo` and `fdinfo`.

use std::fs::File;
use std::io::{self, Read};

use crate::faults;

pub struct Fields(String);

impl Fields {
    pub fn read(path: &str) -> io::Result<Self> {
        read_text(path).map(Self)
    }

    /// The words after the colon.
    pub fn words(&self, name: &str) -> io::Result<std::str::SplitWhitespace<'_>> {
        let value = self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        Ok(value.ok_or(io::ErrorKind::InvalidData)?.split_whitespace())
    }

    pub fn number(&self, name: &str, radix: u32) -> io::Result<u64> {
        number(self.words(name)?.next(), radix)
    }

    /// A size, which the kernel gives in KiB.
    pub fn bytes(&self, name: &str) -> io::Result<u64> {
        Ok(self.number(name, 10)? << 10)
    }
}

pub fn number(word: Option<&str>, radix: u32) -> io::Result<u64> {
    let number = word.and_then(|word| u64::from_str_radix(word, radix).ok());
    number.ok_or(io::ErrorKind::InvalidData.into())
}

/// These files claim to be empty, so `fs::read` would spend calls on their size and on small reads.
pub fn read_text(path: &str) -> io::Result<String> {
    faults::check()?;
    let mut bytes = Vec::with_capacity(4096);
    File::open(path)?.take(u64::MAX).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

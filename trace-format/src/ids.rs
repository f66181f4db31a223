//! Addresses and identifiers.

use core::fmt;
use core::ops::{Add, Sub};

use serde::{Deserialize, Serialize};

pub const PAGE_SIZE: u64 = 4096;

/// An address in a traced process. Programs pass arbitrary values, so arithmetic wraps, as the
/// CPU's does, and the access that follows is what fails.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[repr(transparent)]
pub struct Addr(pub u64);

impl Addr {
    pub const NULL: Self = Self(0);

    pub const fn is_null(self) -> bool {
        self.0 == 0
    }

    pub const fn offset(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    pub const fn page_down(self) -> Self {
        Self(self.0 & !(PAGE_SIZE - 1))
    }

    pub const fn page_up(self) -> Self {
        self.offset(PAGE_SIZE - 1).page_down()
    }
}

impl Add<u64> for Addr {
    type Output = Self;
    fn add(self, bytes: u64) -> Self {
        self.offset(bytes)
    }
}

impl Sub<u64> for Addr {
    type Output = Self;
    fn sub(self, bytes: u64) -> Self {
        Self(self.0.wrapping_sub(bytes))
    }
}

impl Sub for Addr {
    type Output = u64;
    fn sub(self, lower: Self) -> u64 {
        self.0.wrapping_sub(lower.0)
    }
}

impl fmt::Display for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Debug for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[repr(transparent)]
        pub struct $name(pub u32);
    };
}

id! {
    /// A thread. Unlike a kernel tid, it never repeats within a trace. The first is 1.
    ThreadId
}
id! {
    /// A process, across its `exec`s. Unlike a pid, it never repeats within a trace. The first is 1.
    ProcessId
}
id! {
    /// Something that can be mapped: a file, or a piece of shared memory.
    ObjectId
}

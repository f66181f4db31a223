//! Floating-point and vector registers.

/// An `xsave` area in the standard layout, as ptrace gives and takes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExtendedState(Vec<u8>);

impl ExtendedState {
    pub const MAX_SIZE: usize = 16 << 10;

    pub fn from_area(area: Vec<u8>) -> Self {
        Self(area)
    }

    pub fn area(&self) -> &[u8] {
        &self.0
    }

    /// The form that a trace holds: without trailing zeros.
    pub fn trimmed(&self) -> &[u8] {
        let length = self.0.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
        &self.0[..length]
    }
}

//! The replayer.

use anyhow::{Result, bail};

use crate::trace::Trace;

#[derive(Debug, thiserror::Error)]
#[error("the replay diverged")]
pub struct Divergence;

pub fn run(_trace: &Trace) -> Result<()> {
    bail!("the replayer is not built yet")
}

//! Whether this machine and this release can replay a trace at all.

use anyhow::{Result, ensure};
use rrpage::layout::{ENTRY, RESERVED};
use trace_format::Header;

use crate::cpu;
use crate::trace::Damaged;

#[derive(Debug, thiserror::Error)]
#[error(
    "this machine's CPU lacks what the recorded program was offered: {}. Replay on a machine that \
     has that, or record again with `--cpu=LEVEL`. `--ignore-cpu` tries all the same",
    .0.join(", ")
)]
pub struct UnfitCpu(Vec<&'static str>);

pub fn check_cpu(header: &Header) -> Result<()> {
    let lacking = cpu::lacking_here(&header.needs);
    ensure!(lacking.is_empty(), UnfitCpu(lacking));
    Ok(())
}

/// A trace holds none of `rrpage`'s code. Its stubs jump to `rrpage`'s entry and its mappings leave
/// room for it, so only those two have to agree with this release.
pub fn check_layout(header: &Header) -> Result<()> {
    let Header { entry, reserved, .. } = *header;
    let has_room = reserved.start <= RESERVED.start && RESERVED.end() <= reserved.end();
    ensure!(entry == ENTRY && has_room, Damaged::UnsupportedLayout);
    Ok(())
}

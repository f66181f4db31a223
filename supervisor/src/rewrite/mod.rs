//! Plans changes to a program's code. Bytes go in and bytes come out: nothing here touches a tracee.

mod accesses;
mod branches;
mod cpuid;
mod decode;
mod elf;
mod hazards;
mod inputs;
mod laps;
mod resolver;
mod site;
mod spin;
mod stub;
#[cfg(test)]
mod tests;
mod time_stamp;
mod vdso;

pub use accesses::shared_accesses;
pub use decode::prepare_decoder;
pub use hazards::{Hazards, function_around, is_hand_written, scan};
pub use inputs::input_at;
#[cfg(feature = "replay")]
pub use inputs::{count_prefixes, untrapped};
pub use laps::{lap_sites, likely_path, reroute_lap, way_out_of_lap_sites};
pub use site::{Reroute, reroute_syscall};
pub use spin::{SpinSite, reroute_spin};
pub use stub::{INT3, MAX_STUB, SYSCALL, entries, jump_to_entry};
pub use time_stamp::reroute_time_stamp;
use trace_format::Addr;
pub use vdso::{Vdso, vdso, vdso_detours};

/// Machine code, and the address of its first byte.
#[derive(Clone, Copy)]
pub struct Code<'a> {
    pub start: Addr,
    pub bytes: &'a [u8],
}

impl<'a> Code<'a> {
    fn end(self) -> Addr {
        self.start + self.bytes.len() as u64
    }

    /// The part of this code that lies between two addresses.
    fn between(self, from: Addr, to: Addr) -> Code<'a> {
        let from = from.clamp(self.start, self.end());
        let to = to.clamp(from, self.end());
        let offsets = (from - self.start) as usize..(to - self.start) as usize;
        Code { start: from, bytes: &self.bytes[offsets] }
    }

    /// The part of this code from `before` bytes below `address` to `after` bytes above it.
    fn around(self, address: Addr, before: u64, after: u64) -> Code<'a> {
        self.between(Addr(address.0.saturating_sub(before)), address + after)
    }
}

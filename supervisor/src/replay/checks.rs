//! Compares the replayed memory with the digests that every trace holds.
//!
//! CPUs differ in a few bytes that `fxsave`, `fnstenv` and `pushf` store. The program need never use
//! those, yet they can lie in a sample, or in the padding of a structure that it sends. So on another
//! model of CPU a difference gives only a warning, unless it is in text.

use std::io::{self, Write};
use std::sync::Once;

use anyhow::{Result, ensure};
use trace_format::{Addr, Cpu, MAX_PAYLOAD, digest_wide};

use super::address_space::AddressSpace;
use super::error::{damaged, mismatch};
use super::stops::call_name;
use super::thread::ReplayedThread;
use crate::cpu::stores_the_same_bytes;

/// How much of a differing input the report shows.
const SHOWN: usize = 48;

/// Plays an `Input` that was taken on `recorded`, for a thread that is in a call.
pub fn check_input(
    (thread, space): (&ReplayedThread, &AddressSpace),
    (address, length, digest): (Addr, u32, u32),
    recorded: impl FnOnce() -> Cpu,
) -> Result<()> {
    let Some(bytes) = read_if_different(space, address, length, digest)? else { return Ok(()) };
    let call = call_name(thread.registers.rax as u32);
    let expected = format!("{call} to be given the recorded {length} bytes at {address}");
    ensure!(bytes.len() == length as usize, mismatch(expected, "unreadable memory"));
    let is_text = bytes.iter().rev().skip(1).all(|byte| *byte != 0);
    if is_text || stores_the_same_bytes(&recorded()) {
        let start = bytes[..bytes.len().min(SHOWN)].escape_ascii();
        return Err(mismatch(expected, format!("other bytes, starting \"{start}\"")));
    }
    static WARNING: Once = Once::new();
    warn(&WARNING, format!("{call} is given other bytes at {address} than were recorded"));
    Ok(())
}

/// Plays a `Sample` that was taken on `recorded`.
pub fn check_sample(
    space: &AddressSpace,
    (address, length, digest): (Addr, u32, u32),
    recorded: impl FnOnce() -> Cpu,
) -> Result<()> {
    if read_if_different(space, address, length, digest)?.is_some() {
        let difference = format!("memory differs in {address}-{}", address + u64::from(length));
        ensure!(!stores_the_same_bytes(&recorded()), mismatch("the recorded memory", difference));
        static WARNING: Once = Once::new();
        warn(&WARNING, difference);
    }
    Ok(())
}

fn warn(once: &Once, difference: String) {
    once.call_once(|| {
        let _ = writeln!(
            io::stderr(),
            "backspin: warning: {difference}, perhaps only in bytes that depend on the CPU; \
             registers, output and text are still checked"
        );
    });
}

fn read_if_different(
    space: &AddressSpace,
    address: Addr,
    length: u32,
    digest: u32,
) -> Result<Option<Vec<u8>>> {
    ensure!(length as usize <= MAX_PAYLOAD, damaged(format_args!("a digest of {length} bytes")));
    let mut bytes = vec![0; length as usize];
    let readable = space.host_to_read().memory().peek(address, &mut bytes);
    bytes.truncate(readable);
    Ok((readable != length as usize || digest_wide(&bytes) != digest).then_some(bytes))
}

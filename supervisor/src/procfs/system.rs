//! Facts about the whole machine.

use std::net::SocketAddrV4;
use std::{fs, io};

use super::dir::ProcDir;
use super::fields::{Fields, read_text};

/// In bytes.
pub struct MachineMemory {
    pub total: u64,
    /// What programs could still take without swapping.
    pub available: u64,
}

pub fn machine_memory() -> io::Result<MachineMemory> {
    let info = Fields::read("/proc/meminfo")?;
    Ok(MachineMemory { total: info.bytes("MemTotal")?, available: info.bytes("MemAvailable")? })
}

/// Whether every private writable page counts against a limit, even while it is shared.
pub fn has_strict_overcommit() -> bool {
    read_text("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode.trim() == "2")
}

/// Every process that this one can see.
pub fn processes() -> impl Iterator<Item = ProcDir> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(ProcDir)
}

/// The user whose socket connects `from` with `to`, if that socket is in this network namespace.
pub fn tcp_socket_owner(from: SocketAddrV4, to: SocketAddrV4) -> Option<u32> {
    // An IPv6 socket shows an IPv4 address as its last word, so only the columns' ends are compared.
    let [from, to] =
        [from, to].map(|end| format!("{:08X}:{:04X}", end.ip().to_bits().swap_bytes(), end.port()));
    ["/proc/self/net/tcp", "/proc/self/net/tcp6"].into_iter().find_map(|table| {
        read_text(table).ok()?.lines().find_map(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let [_, local, remote, _, _, _, _, user, ..] = fields[..] else { return None };
            (local.ends_with(&from) && remote.ends_with(&to)).then(|| user.parse().ok())?
        })
    })
}

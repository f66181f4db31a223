//! The time zone of the host that recorded, in which its programs' logs spell their times.
//!
//! It is kept as the bytes that the C library would use: a TZif file, or a POSIX rule from `TZ`.

use std::env;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustix::fs::CWD;

use super::files::open_regular;

/// The largest real TZif file has under 4 KiB.
pub const MAX_SIZE: u64 = 64 << 10;
const UTC: &[u8] = b"UTC0";

pub fn of_this_host() -> Vec<u8> {
    let Ok(name) = env::var("TZ") else {
        return read_tzif(Path::new("/etc/localtime")).unwrap_or(UTC.into());
    };
    let name = name.strip_prefix(':').unwrap_or(&name);
    let database = env::var_os("TZDIR").map_or("/usr/share/zoneinfo".into(), PathBuf::from);
    read_tzif(&database.join(name)).unwrap_or(name.into())
}

fn read_tzif(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    open_regular(CWD, path).ok()?.take(MAX_SIZE).read_to_end(&mut bytes).ok()?;
    bytes.starts_with(b"TZif").then_some(bytes)
}

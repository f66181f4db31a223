//! Files that a pack carries besides what was recorded, such as debug info.
//!
//! They are stored as objects, under ids that no recording reaches. No event names them, so a
//! release that does not know of them reads the pack all the same.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use rustix::fs::{CWD, MemfdFlags, memfd_create};
use trace_format::ObjectId;

use super::files::open_regular;

/// The ids from this one up are those of attachments.
pub const FIRST: ObjectId = ObjectId(1 << 31);
/// What a trace's directory has as its `time-zone` file.
pub const TIME_ZONE: ObjectId = ObjectId(u32::MAX - 1);
/// Says what the attachments from [`FIRST`] on are.
pub const CATALOG: ObjectId = ObjectId(u32::MAX);

/// The contents of an attachment that is yet to be packed.
pub enum Attachment {
    File(PathBuf),
    Bytes(Vec<u8>),
}

impl Attachment {
    pub(super) fn open(&self) -> io::Result<File> {
        match self {
            Self::File(path) => open_regular(CWD, path)
                .map_err(|error| io::Error::new(error.kind(), format!("{path:?}: {error}"))),
            Self::Bytes(bytes) => {
                let mut file = File::from(memfd_create("attachment", MemfdFlags::CLOEXEC)?);
                file.write_all(bytes).map(|()| file)
            }
        }
    }
}

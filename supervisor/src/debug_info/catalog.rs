//! Says what each of a pack's attachments is for.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use trace_format::ObjectId;

use crate::trace::attachments::CATALOG;
use crate::trace::{Damaged, Trace};

/// It allows for about a million files.
const MAX_SIZE: u64 = 256 << 20;

/// A path or a part of one, which need not be text.
pub type Name = Vec<u8>;

#[derive(Default, Serialize, Deserialize)]
pub struct Catalog {
    pub files: BTreeMap<Role, Contents>,
    /// The folders of `--sources`, as the debug info spells them.
    pub source_roots: BTreeSet<Name>,
}

/// How gdb comes to ask for a file. The variants are encoded by position, so add new ones at the end.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Role {
    /// Separate debug info, by this build id.
    BuildId(Vec<u8>),
    /// A recorded file, which gdb must read from the pack in order to find its debug info.
    Binary { object: ObjectId, name: Name },
    /// Separate debug info, by this name in the binary's `.gnu_debuglink`.
    DebugLink { object: ObjectId, name: Name },
    /// A package of split debug info, by the name of the binary.
    Dwp { object: ObjectId, name: Name },
    /// One unit's split debug info, by this name in its skeleton.
    Dwo(Name),
    /// A source file, by this path in the debug info.
    Source(Name),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Contents {
    /// A recorded object, or an attachment.
    pub object: ObjectId,
    /// The offsets at which gdb's copy has an underscore instead. [`super::split`] says why.
    pub underscores: Vec<u64>,
    /// In seconds since 1970. gdb warns of a source file that is newer than its program.
    pub modified: u64,
}

impl Catalog {
    /// It is empty for a trace that has none.
    pub fn of(trace: &Trace) -> Result<Self> {
        let Some(bytes) = trace.attachment(CATALOG, MAX_SIZE)? else { return Ok(Self::default()) };
        let undecodable =
            |_| Damaged::BadContents("its list of debug info cannot be decoded".into());
        Ok(postcard::from_bytes(&bytes).map_err(undecodable)?)
    }
}

pub fn path_of(name: &[u8]) -> PathBuf {
    OsStr::from_bytes(name).into()
}

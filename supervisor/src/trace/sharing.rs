//! Finds a copy that another trace of the same home already has, so that a new trace can link to it.
//!
//! A hard link leaves each trace whole when the other is deleted or moved, and leaves nothing behind
//! when both are. No list of copies is kept outside the traces, for the same reason. Each new trace
//! links to all that it shares, so it is enough to look at the latest few traces of each program.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::CWD;
use trace_format::framing::IndexEntry;
use zerocopy::FromBytes;

use super::contents;
use super::files::{INDEX, open_regular};

/// The link that makes a directory a trace home.
pub const LATEST: &str = "latest-trace";
/// How the folders begin in which the runs of a hunt record.
pub const RUN_PREFIX: &str = ".run-";
/// Where the runs of a hunt record away from its trace, this link beside them leads to that trace.
pub const HUNTED: &str = ".trace";

/// Looking for a smaller file would take longer than copying it.
const SMALLEST: u64 = 64 << 10;
/// These three bound the time that a large home adds to a recording's start.
const MAX_NEIGHBOURS: usize = 32;
const PER_PROGRAM: usize = 2;
const MAX_ENTRIES: usize = 4096;

/// The traces beside a new one, by the sizes of their copies.
pub struct Neighbours {
    own: PathBuf,
    /// Read when it is first needed, which is on the writer's thread.
    by_size: Option<HashMap<u64, Vec<PathBuf>>>,
}

impl Neighbours {
    pub fn of(trace: &Path) -> Self {
        Self { own: std::path::absolute(trace).unwrap_or_default(), by_size: None }
    }

    /// The traces that have a copy of this size.
    pub fn with_size(&mut self, size: u64) -> &[PathBuf] {
        if size < SMALLEST {
            return &[];
        }
        self.by_size.get_or_insert_with(|| survey(&self.own)).get(&size).map_or(&[], Vec::as_slice)
    }
}

/// Whether a neighbour's copy is fit to be part of a new trace: undamaged, and nobody else's to change.
pub fn is_sound(copy: &File, size: u64, address: blake3::Hash) -> bool {
    let owner = rustix::process::geteuid().as_raw();
    copy.metadata()
        .is_ok_and(|it| it.uid() == owner && it.mode() & 0o777 == 0o600 && it.len() == size)
        && contents::address_of(copy, size).is_ok_and(|found| found == address)
}

fn survey(own: &Path) -> HashMap<u64, Vec<PathBuf>> {
    let is_run = |path: &Path| {
        path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(RUN_PREFIX.as_bytes()))
    };
    let hunt = own.parent().filter(|_| is_run(own));
    let runs = hunt.into_iter().flat_map(entries).filter(|path| is_run(path));
    let hunted = hunt.and_then(|hunt| fs::read_link(hunt.join(HUNTED)).ok());
    let neighbours = latest_beside(hunted.as_deref().or(hunt).unwrap_or(own))
        .into_iter()
        .chain(runs.take(MAX_NEIGHBOURS));
    let mut by_size = HashMap::<_, Vec<_>>::new();
    for neighbour in neighbours.filter(|path| path != own) {
        for size in sizes_in(&neighbour) {
            let traces = by_size.entry(size).or_default();
            if traces.last() != Some(&neighbour) {
                traces.push(neighbour.clone());
            }
        }
    }
    by_size
}

/// The latest traces of each program in the home that `trace` is in, with those of its own program first.
fn latest_beside(trace: &Path) -> Vec<PathBuf> {
    let Some(home) = trace.parent().filter(|home| home.join(LATEST).is_symlink()) else {
        return Vec::new();
    };
    let name_and_number = |path: &Path| {
        let (name, number) = path
            .file_name()?
            .to_string_lossy()
            .rsplit_once('-')
            .map(|(a, b)| (a.to_owned(), b.parse::<u64>()))?;
        Some((name, number.ok()?))
    };
    let program = name_and_number(trace).map(|(name, _)| name);
    let mut traces: Vec<_> = entries(home)
        .filter(|path| path != trace)
        .filter_map(|path| {
            let (name, number) = name_and_number(&path)?;
            Some((Some(&name) != program.as_ref(), name, Reverse(number), path))
        })
        .collect();
    traces.sort();
    let latest = traces.chunk_by(|a, b| a.1 == b.1).flat_map(|it| it.iter().take(PER_PROGRAM));
    latest.take(MAX_NEIGHBOURS).map(|(.., path)| path.clone()).collect()
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn sizes_in(trace: &Path) -> Vec<u64> {
    const ENTRY: usize = size_of::<IndexEntry>();
    let mut index = Vec::new();
    let _ = open_regular(CWD, &trace.join(INDEX))
        .and_then(|it| it.take((MAX_ENTRIES * ENTRY) as u64).read_to_end(&mut index));
    let entries = index.chunks(ENTRY).flat_map(IndexEntry::read_from_bytes);
    entries.map(|entry| entry.size.get()).filter(|size| *size >= SMALLEST).collect()
}

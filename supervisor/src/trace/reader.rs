//! An open trace: a directory, or a packed file.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustix::fs::CWD;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use trace_format::framing::{IndexEntry, MAX_OBJECT, Preamble};
use trace_format::{Header, ObjectId, ProcessId};
use zerocopy::IntoBytes;

use super::chunks::{Chunk, read_whole};
use super::files::{self, Directory, EVENTS, TIME_ZONE, blame};
use super::objects::{is_copy, read_entry, write_to};
use super::packed::Packed;
use super::parts::{Part, PartName, Segments};
use super::snapshots::{Catalog, Listed, Snapshot};
use super::{Cursor, Damaged, StoredObject, attachments, zone};

#[derive(Debug, thiserror::Error)]
#[error(
    "{path:?} is not a trace that can be read ({cause}); name a directory that `backspin record` \
     wrote, or a file that `backspin pack` wrote, and that you may read"
)]
pub struct NotATrace {
    path: PathBuf,
    cause: String,
}

impl NotATrace {
    pub(super) fn new(path: &Path, cause: impl ToString) -> Self {
        Self { path: path.into(), cause: cause.to_string() }
    }

    /// For a directory whose events file cannot be opened.
    pub(super) fn for_events(path: &Path, error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::new(path, "it holds no events file"),
            _ => Self::new(path, format_args!("its events file: {error}")),
        }
    }
}

/// Clones are cheap, and share the open files.
#[derive(Clone)]
pub struct Trace {
    path: Arc<Path>,
    store: Arc<Store>,
    events: Arc<File>,
    pub(super) header: Arc<Chunk>,
    pub(super) segments: Arc<Segments>,
    catalog: Arc<Catalog>,
    /// The place in the catalog of the snapshot that its cursors start with, if they start with one.
    start: Option<usize>,
}

/// Where the copies of mapped files are.
enum Store {
    Directory(Arc<Directory>),
    Packed(Packed),
}

impl Trace {
    /// Reads the header only: later damage is found on reaching it.
    pub fn open(path: &Path) -> Result<Self> {
        let path = path.canonicalize().map_err(|error| match path.exists() {
            true => NotATrace::new(path, "it is a pipe or the like; save it to a file first"),
            false => NotATrace::new(path, error),
        })?;
        let not_a_trace = |error| blame(error, |it| NotATrace::new(&path, it));
        let mut names = Vec::new();
        let (header, events, store) = if path.is_dir() {
            let mut directory = Directory::open(&path).map_err(not_a_trace)?;
            names = list_parts(&mut directory);
            let events = directory
                .read(EVENTS)
                .map_err(|error| blame(error, |it| NotATrace::for_events(&path, it)))?;
            (Chunk::read_first(&events)?, events, Store::Directory(directory.into()))
        } else {
            let file = files::open_regular(CWD, &path).map_err(not_a_trace)?;
            let is_packed = files::starts_like(&file, Preamble::PACKED);
            ensure!(is_packed, NotATrace::new(&path, "it is some other kind of file"));
            let packed = Packed::open(file.try_clone()?)?;
            (packed.header()?, file, Store::Packed(packed))
        };
        ensure!(
            postcard::from_bytes::<Header>(&header.contents).is_ok(),
            Damaged::BadContents("its header cannot be decoded".into())
        );
        let events = Arc::new(events);
        let (segments, listed) = match &store {
            Store::Directory(directory) => {
                let listed = names.iter().filter_map(|name| {
                    let PartName::Snapshot(number) = *name else { return None };
                    Some(Listed { number, part: Part::open(directory, *name), offset: None })
                });
                (Segments::in_directory(events.clone(), directory, &names), listed.collect())
            }
            Store::Packed(packed) => (Segments::in_one(events.clone()), packed.snapshots()),
        };
        let first = segments.start().unwrap_or(header.end);
        let is_trimmed = first != header.end || listed.iter().any(|it| it.offset == Some(first));
        let catalog = Catalog::new(listed, (first, segments.end), is_trimmed)?;
        Ok(Self {
            path: path.into(),
            store: store.into(),
            events,
            header: header.into(),
            segments: segments.into(),
            catalog: catalog.into(),
            start: is_trimmed.then_some(0),
        })
    }

    /// In order. They include any that it starts with, and any before that.
    pub fn snapshots(&self) -> &[Snapshot] {
        &self.catalog.snapshots
    }

    /// What is wrong with a snapshot that is not among [`Self::snapshots`], if anything is.
    pub fn lost_snapshot(&self) -> Option<Damaged> {
        self.catalog.damage.clone().map(Damaged::BadContents)
    }

    /// The snapshot whose events come first, if the trace starts in mid-run.
    pub fn start(&self) -> Option<&Snapshot> {
        self.start.map(|place| &self.snapshots()[place])
    }

    /// The same trace, from the latest snapshot that is `early_enough`, or else from its beginning.
    /// Events keep their indices and their numbers.
    pub fn starting_at(&self, early_enough: impl Fn(&Snapshot) -> bool) -> Self {
        let latest = self.snapshots().iter().rposition(early_enough);
        Self { start: latest.or(self.catalog.is_trimmed.then_some(0)), ..self.clone() }
    }

    /// The same trace, as if all before its next snapshot had been dropped, if it has one.
    #[cfg(feature = "replay")]
    pub fn without_first_segment(&self) -> Option<Self> {
        let snapshots = self.snapshots()[usize::from(self.catalog.is_trimmed)..].to_vec();
        let damage = self.catalog.damage.clone();
        let catalog = Catalog { snapshots, is_trimmed: true, shift: self.catalog.shift, damage };
        let has_any = !catalog.snapshots.is_empty();
        has_any.then(|| Self { catalog: catalog.into(), start: Some(0), ..self.clone() })
    }

    /// The same trace, with all that it has kept.
    pub fn whole(&self) -> Self {
        self.starting_at(|_| false)
    }

    /// The index of the event that a new cursor is at.
    pub fn first_index(&self) -> u64 {
        self.start().map_or(self.catalog.shift, |it| it.index - it.landmark.events)
    }

    /// The number of the latest stop before that.
    pub fn stops_before(&self) -> u64 {
        self.start().map_or(0, Snapshot::stops)
    }

    /// The oldest process that is alive there.
    pub fn first_process(&self) -> ProcessId {
        self.start().map_or(ProcessId(1), |it| it.landmark.first_process)
    }

    /// The index of the event that a snapshot knows by `recorded`, unless that has been dropped.
    pub fn index_of(&self, recorded: u64) -> Option<u64> {
        let index = recorded.saturating_add(self.catalog.shift);
        let first = self.snapshots().first().filter(|_| self.catalog.is_trimmed);
        first.is_none_or(|first| index >= first.index).then_some(index)
    }

    /// The same for the start of a process or a program. One that was dropped is in the first snapshot.
    pub fn index_of_start(&self, recorded: u64) -> u64 {
        self.index_of(recorded).unwrap_or_else(|| self.whole().first_index())
    }

    /// Fails for an event that is older than all that the trace has kept.
    pub fn check_kept(&self, event: u64) -> Result<()> {
        let first = self.whole().stops_before() + 1;
        ensure!(
            event >= first || first == 1,
            "event {event} has been dropped from the trace: the first that is kept is {first}"
        );
        Ok(())
    }

    /// The offsets between which the events lay when the trace was opened.
    pub(super) fn extent(&self) -> (u64, u64) {
        let first = self.snapshots().first().filter(|_| self.catalog.is_trimmed);
        (first.map_or(self.header.end, |it| it.landmark.offset), self.segments.end)
    }

    pub(super) fn part(&self, name: PartName) -> Result<Part> {
        match &*self.store {
            Store::Directory(directory) => Part::open(directory, name),
            Store::Packed(packed) => packed.part(name),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The version of the format that it is written in.
    pub fn version(&self) -> Result<u32> {
        let mut preamble = Preamble::CURRENT;
        read_whole(&self.events, preamble.as_mut_bytes(), 0)?;
        Ok(preamble.version.get())
    }

    pub fn is_packed(&self) -> bool {
        matches!(*self.store, Store::Packed(_))
    }

    /// The bytes that it takes, holes aside.
    pub fn size(&self) -> io::Result<u64> {
        let size = |status: fs::Metadata| status.len().min(status.blocks().saturating_mul(512));
        if self.is_packed() {
            return self.events.metadata().map(size);
        }
        let files = fs::read_dir(&self.path)?.filter_map(|entry| entry.ok()?.metadata().ok());
        Ok(files.map(size).sum())
    }

    pub fn header(&self) -> Header<'_> {
        postcard::from_bytes(&self.header.contents).expect("it was decoded on opening")
    }

    /// A cursor at the first event.
    pub fn cursor(&self) -> Cursor {
        Cursor::start_of(self)
    }

    /// Writes a stored object's first contents to `into`, which is empty or all zeros, and grows it
    /// to their size. Holes stay holes. On an error, what was written must not be used.
    pub fn copy_object(&self, id: ObjectId, into: &File) -> Result<()> {
        let size = self.entry(id)?.size.get();
        if into.metadata()?.len() < size {
            into.set_len(size).context("cannot make room for a mapped file")?;
        }
        self.read_object(id, write_to(into))
    }

    /// A stored object as a file. Unlike [`Self::copy_object`], this may verify no contents.
    pub fn stored_object(&self, id: ObjectId) -> Result<StoredObject> {
        let entry = self.entry(id)?;
        match &*self.store {
            Store::Directory(directory) => StoredObject::open(directory, &self.path, entry),
            Store::Packed(packed) => packed.stored_object(id),
        }
    }

    /// The hash of a stored object's contents.
    pub fn address_of(&self, id: ObjectId) -> Result<[u8; 32]> {
        Ok(self.entry(id)?.address)
    }

    pub fn size_of(&self, id: ObjectId) -> Result<u64> {
        Ok(self.entry(id)?.size.get())
    }

    /// As [`zone::of_this_host`] gave it while recording. Early traces have none.
    pub fn time_zone(&self) -> Result<Option<Vec<u8>>> {
        let Store::Directory(directory) = &*self.store else {
            return self.attachment(attachments::TIME_ZONE, zone::MAX_SIZE);
        };
        let (Ok(file), mut bytes) = (directory.read(TIME_ZONE), Vec::new()) else {
            return Ok(None);
        };
        file.take(zone::MAX_SIZE).read_to_end(&mut bytes).context("cannot read the trace")?;
        Ok(Some(bytes))
    }

    /// Only a pack has any.
    pub fn attachment(&self, id: ObjectId, max_size: u64) -> Result<Option<Vec<u8>>> {
        match &*self.store {
            Store::Directory(_) => Ok(None),
            Store::Packed(packed) => packed.attachment(id, max_size),
        }
    }

    pub(super) fn attachment_ids(&self) -> Result<Vec<ObjectId>> {
        match &*self.store {
            Store::Directory(_) => Ok(Vec::new()),
            Store::Packed(packed) => packed.attachment_ids(),
        }
    }

    pub(super) fn entry(&self, id: ObjectId) -> Result<IndexEntry> {
        let entry = match &*self.store {
            Store::Directory(directory) => read_entry(directory, id)?,
            Store::Packed(packed) => packed.entry(id)?,
        };
        let problem = "claims an impossible size".into();
        ensure!(entry.size.get() <= MAX_OBJECT, Damaged::BadObject { id, problem });
        Ok(entry)
    }

    /// Gives `take` each offset and the data there, zeros aside, and then verifies the whole.
    pub(super) fn read_object(
        &self,
        id: ObjectId,
        take: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> Result<()> {
        match &*self.store {
            Store::Directory(_) => self.stored_object(id)?.read(take),
            Store::Packed(packed) => packed.read_object(id, take),
        }
    }
}

/// The directory's parts, in order. If a recorder may yet delete some, they are held open.
fn list_parts(directory: &mut Directory) -> Vec<PartName> {
    /// Files go once in a while, so that this is plenty.
    const ATTEMPTS: usize = 100;

    let (is_live, mut parts) = (files::is_being_recorded(&directory.path), Vec::new());
    for _ in 0..ATTEMPTS {
        let mut names = directory.names();
        parts = names.iter().filter_map(|name| PartName::parse(name)).collect();
        parts.sort_unstable();
        if !is_live || parts.is_empty() {
            break;
        }
        let is_bounded = matches!(parts[0], PartName::Segment(_));
        names.retain(|name| PartName::parse(name).is_some() || is_bounded && is_copy(name));
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        // A listing that has missed a change differs from the next.
        let listed_again = |directory: &Directory| {
            directory
                .names()
                .iter()
                .filter_map(|it| PartName::parse(it))
                .all(|it| parts.contains(&it))
        };
        if directory.hold(&names) && listed_again(directory) {
            break;
        }
    }
    parts
}

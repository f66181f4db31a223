//! A file that is to be copied into a trace.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use super::backlog::Errand;
use super::contents::{self, Contents};

/// A file that has been left alone for this long is not expected to change in the next moments.
pub const SETTLED: Duration = Duration::from_secs(600);

pub struct Original {
    /// It is closed before the errand ends, so that a deleted file has given its room back by then.
    file: File,
    pub size: u64,
    /// The rest of the copy is a hole.
    part: Range<u64>,
    modified: Option<SystemTime>,
    was_changed: bool,
    /// Until the file has been cloned.
    errand: Option<Errand>,
}

impl Original {
    pub fn new(file: File, size: u64, part: Range<u64>, errand: Errand) -> Self {
        let modified = file.metadata().and_then(|status| status.modified()).ok();
        Self { file, size, part, modified, was_changed: false, errand: Some(errand) }
    }

    /// As [`contents::scan`].
    pub fn scan(&self, take: &mut dyn FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<Contents> {
        let is_settled =
            self.modified.and_then(|it| it.elapsed().ok()).is_some_and(|it| it > SETTLED);
        let check = || self.errand.as_ref().filter(|_| !is_settled).map_or(Ok(()), Errand::check);
        let take = |offset, data: &[u8]| check().and_then(|()| take(offset, data));
        let contents = contents::scan_part(&self.file, self.size, self.part.clone(), take)?;
        check().map(|()| contents)
    }

    /// No less than a copy would take on the disk.
    pub fn most_data(&self) -> io::Result<u64> {
        Ok((self.part.end - self.part.start)
            .min(self.file.metadata()?.blocks().saturating_mul(512)))
    }

    /// Makes `copy`, which is empty, share the file's blocks if the file system can. It then stands in
    /// for the file, which need keep still no longer.
    pub fn clone_into(&mut self, copy: &File) -> io::Result<bool> {
        if self.part != (0..self.size) || rustix::fs::ioctl_ficlone(copy, &self.file).is_err() {
            return Ok(false);
        }
        self.errand.as_ref().map_or(Ok(()), Errand::check)?;
        self.was_changed = self.was_changed();
        self.file = copy.try_clone()?;
        self.errand = None;
        Ok(true)
    }

    /// A file that has grown is taken to have been appended to, which leaves the copy right.
    pub fn was_changed(&self) -> bool {
        let has_changed =
            |now: std::fs::Metadata| now.len() <= self.size && now.modified().ok() != self.modified;
        let is_read = self.errand.is_some() && !self.part.is_empty();
        self.was_changed || is_read && self.file.metadata().is_ok_and(has_changed)
    }
}

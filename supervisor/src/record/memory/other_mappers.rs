//! Looks for processes outside the recording that have a file mapped for writing, and warns of them.
//!
//! Stores through a mapping leave no sign, so the mapping itself has to be looked for. That means
//! reading about every process of the machine, so a thread of its own does it, for many files at once.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::Instant;

use linux_raw_sys::general::PROT_WRITE;

use crate::procfs::{self, ProcDir, maps};
use crate::sys::process::spawn_without_signals;

/// After a search, the thread rests for this many times as long as that took.
const REST: u32 = 50;
/// How many files one search takes, and how many warnings a recording gives.
const MOST_FILES: usize = 4096;
const MOST_WARNINGS: usize = 16;

/// A file's inode and its name.
type Wanted = (u64, PathBuf);

#[derive(Default)]
pub struct OtherMappers(RefCell<Option<(Sender<Wanted>, JoinHandle<()>)>>);

impl OtherMappers {
    pub fn look_for(&self, inode: u64, path: PathBuf) {
        let mut searcher = self.0.borrow_mut();
        *searcher = searcher.take().or_else(|| {
            let (files, queue) = mpsc::channel();
            Some((files, spawn_without_signals("mapper-search", move || serve(&queue)).ok()?))
        });
        if let Some((files, _)) = &*searcher {
            let _ = files.send((inode, path));
        }
    }
}

impl Drop for OtherMappers {
    fn drop(&mut self) {
        let thread = self.0.take().map(|(_, thread)| thread);
        thread.into_iter().for_each(|thread| drop(thread.join()));
    }
}

fn serve(queue: &Receiver<Wanted>) {
    let (mut next_search, mut warned) = (Instant::now(), Vec::new());
    while let Ok(first) = queue.recv() {
        let rest =
            || queue.recv_timeout(next_search.saturating_duration_since(Instant::now())).ok();
        let mut files = HashMap::from([first]);
        for (inode, path) in std::iter::from_fn(rest) {
            files.extend((files.len() < MOST_FILES).then_some((inode, path)));
        }
        let began = Instant::now();
        for process in procfs::processes().filter(is_outside) {
            for mapping in maps::read(process).unwrap_or_default() {
                if mapping.shared
                    && mapping.protection & PROT_WRITE != 0
                    && files.get(&mapping.inode) == Some(&mapping.name)
                    && warned.len() < MOST_WARNINGS
                    && !warned.contains(&mapping.inode)
                {
                    warned.push(mapping.inode);
                    let _ = writeln!(
                        io::stderr(),
                        "backspin: warning: process {}, which is outside the recording, has {:?} mapped \
                         too; replay will diverge if it writes there, so record both from one parent",
                        process.0,
                        mapping.name
                    );
                }
            }
        }
        next_search = began + began.elapsed() * REST;
    }
}

/// The recorder is not, though it may map a file to look at its code.
fn is_outside(process: &ProcDir) -> bool {
    let own = ProcDir::own().0;
    process.0 != own && process.tracer().is_ok_and(|tracer| tracer != own)
}

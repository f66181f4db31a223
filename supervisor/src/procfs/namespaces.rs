//! A thread's ids in the PID namespaces that it belongs to.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use super::dir::ProcDir;
use super::fields::Fields;

/// A namespace, for as long as anything keeps it alive.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Namespace(u64);

impl Namespace {
    fn at(link: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self(fs::metadata(link)?.ino()))
    }
}

/// A thread's innermost namespace and its id there, which name it whichever `/proc` it is seen in.
#[derive(PartialEq)]
pub struct LocalId(Namespace, i32);

impl LocalId {
    /// For the thread that has this directory in any mount of `/proc`.
    pub fn at(directory: &Path) -> io::Result<Self> {
        let status = Fields::read(&directory.join("status").to_string_lossy())?;
        let innermost = ids(&status, "NSpid").last().copied().ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self(Namespace::at(directory.join("ns/pid"))?, innermost))
    }
}

impl ProcDir {
    /// Its namespace of a kind such as `pid` or `ipc`. `None` if the kernel lacks that kind.
    pub fn namespace(self, kind: &str) -> Option<Namespace> {
        Namespace::at(self.path(format_args!("ns/{kind}"))).ok()
    }

    /// Whether its process is the first of a PID namespace.
    pub fn is_init(self) -> io::Result<bool> {
        Ok(ids(&self.status()?, "NStgid").last() == Some(&1))
    }

    /// How many PID namespaces it belongs to, counting from this process's own.
    pub fn namespace_depth(self) -> io::Result<usize> {
        Ok(ids(&self.status()?, "NSpid").len())
    }

    /// Its id in the PID namespace at this depth.
    pub fn id_at_depth(self, depth: usize) -> io::Result<i32> {
        Ok(ids(&self.status()?, "NSpid").get(depth.wrapping_sub(1)).copied().unwrap_or(self.0))
    }

    /// Whether `id` names it or its process in the PID namespace `namespace`, which is at this depth.
    pub fn has_id_in(self, namespace: Namespace, depth: usize, id: i32) -> io::Result<bool> {
        let (mut member, mut status) = (self, self.status()?);
        let has_id = |name| ids(&status, name).get(depth.wrapping_sub(1)) == Some(&id);
        if !has_id("NSpid") && !has_id("NStgid") {
            return Ok(false);
        }
        // An inner namespace was made by an ancestor that lives in the one around it.
        while ids(&status, "NSpid").len() > depth {
            member = Self(status.number("PPid", 10)? as i32);
            status = member.status()?;
        }
        Ok(member.namespace("pid") == Some(namespace))
    }

    /// By how many nanoseconds its time namespace has put the monotonic clock forward.
    pub fn monotonic_offset(self) -> i64 {
        let offsets = fs::read_to_string(self.path("timens_offsets")).unwrap_or_default();
        let words = offsets.split_whitespace().skip(1).take(2);
        words
            .filter_map(|word| word.parse().ok())
            .fold(0, |sum, part: i64| sum * 1_000_000_000 + part)
    }

    fn status(self) -> io::Result<Fields> {
        Fields::read(&self.path("status"))
    }
}

/// The outermost first. A kernel without PID namespaces has no such line.
fn ids(status: &Fields, name: &str) -> Vec<i32> {
    status.words(name).into_iter().flatten().filter_map(|id| id.parse().ok()).collect()
}

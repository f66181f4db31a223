//! Finds split debug info, and makes names for it that gdb will look up in the pack.
//!
//! gdb opens a `.dwo` file by the name in its skeleton, and searches its folders of debug info only
//! for a relative name that leads to no file. So in the copy of the skeleton that gdb reads, a few
//! bytes of each name become underscores: `/build/../a.dwo` turns into `_build/__/a.dw_`. Joining the
//! files into one `.dwp` would need no such change, but gdb 13 crashes on those of DWARF 5.

use std::path::{Path, PathBuf};

use super::catalog::{Name, path_of};
use super::elf::{Elf, Skeleton};

/// The package for the binary that was at `binary`.
pub fn find_dwp(skeletons: &[Skeleton], binary: &Path, folders: &[PathBuf]) -> Option<PathBuf> {
    let beside = binary.with_added_extension("dwp");
    let elsewhere = folders.iter().filter_map(|folder| Some(folder.join(beside.file_name()?)));
    let belongs =
        |path: &PathBuf| Elf::open(path).is_some_and(|it| it.is_dwp_of(skeletons).unwrap_or(false));
    [beside.clone()].into_iter().chain(elsewhere).find(belongs)
}

pub fn find_dwo(skeleton: &Skeleton, binary: &Path, folders: &[PathBuf]) -> Option<PathBuf> {
    let name = path_of(&skeleton.name);
    let moved = [name.as_path(), name.file_name()?.as_ref()];
    let places = binary.parent().into_iter().chain(folders.iter().map(PathBuf::as_path));
    let elsewhere = places.flat_map(|place| moved.map(|name| place.join(name)));
    let belongs = |path: &PathBuf| {
        Elf::open(path).is_some_and(|it| it.is_dwo_of(skeleton.id).unwrap_or(false))
    };
    [skeleton.directory.join(&name)].into_iter().chain(elsewhere).find(belongs)
}

/// The name by which gdb will find a skeleton's file in the pack, and the offsets in the skeleton's
/// ELF file that must become underscores for that. `None` if the name must change and cannot.
pub fn rename(skeleton: &Skeleton) -> Option<(Name, Vec<u64>)> {
    let is_parent = |part: &[u8]| part == b"..";
    let mut name = skeleton.name.clone();
    let Some(start) = skeleton.name_offset else {
        let is_usable = !name.starts_with(b"/") && !name.split(|it| *it == b'/').any(is_parent);
        return is_usable.then_some((name, Vec::new()));
    };
    name.split_mut(|it| *it == b'/').filter(|it| is_parent(it)).for_each(|it| it.fill(b'_'));
    if name.starts_with(b"/") {
        name[0] = b'_';
    }
    *name.last_mut()? = b'_';
    let pairs = (start..).zip(name.iter().zip(&skeleton.name));
    let offsets = pairs.filter(|(_, (new, old))| new != old).map(|(offset, _)| offset).collect();
    Some((name, offsets))
}

//! How much more memory, and how many more tasks, a process's cgroups allow. Both versions are read.

use std::io;
use std::path::{Path, PathBuf};

use super::dir::ProcDir;
use super::fields::read_text;
use super::system::machine_memory;

/// The files that limit memory, each with the one that gives its use: version 2, and then version 1.
/// The first only slows a process down.
const MEMORY_LIMITS: [[&str; 2]; 4] = [
    ["memory.high", "memory.current"],
    ["memory.max", "memory.current"],
    ["memory.limit_in_bytes", "memory.usage_in_bytes"],
    ["memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"],
];

/// The directories of a process's cgroups and of their ancestors, as far as they can be seen.
pub struct Cgroups(Vec<PathBuf>);

impl Cgroups {
    pub fn of(process: ProcDir) -> io::Result<Self> {
        let memberships = read_text(&process.path("cgroup")).unwrap_or_default();
        Ok(Self::find(&memberships, &read_text("/proc/self/mountinfo")?))
    }

    fn find(memberships: &str, mounts: &str) -> Self {
        let lists = |list: &str, name: &str| list.split(',').any(|it| it == name);
        let mut directories = Vec::new();
        for mount in mounts.lines() {
            let words: Vec<_> = mount.split(' ').collect();
            let [_, _, _, root, place, .., kind, _, options] = words[..] else { continue };
            let is_mounted = |controllers: &str| match kind {
                "cgroup2" => controllers.is_empty(),
                "cgroup" => {
                    ["memory", "pids"].iter().any(|it| lists(controllers, it) && lists(options, it))
                }
                _ => false,
            };
            for membership in memberships.lines() {
                if let [_, controllers, path] = membership.splitn(3, ':').collect::<Vec<_>>()[..]
                    && is_mounted(controllers)
                    && let Ok(path) = Path::new(path).strip_prefix(root)
                {
                    directories.extend(path.ancestors().map(|it| Path::new(place).join(it)));
                }
            }
        }
        Self(directories)
    }

    /// The bytes that can be added before any of them, or the machine, runs out.
    pub fn spare_memory(&self) -> u64 {
        let machine = machine_memory().map_or(0, |memory| memory.available);
        machine.min(self.room_under(&MEMORY_LIMITS, idle_cache))
    }

    /// The same, but only up to where the kernel kills a process, having dropped all cached files.
    pub fn memory_until_kill(&self) -> u64 {
        let machine = machine_memory().map_or(u64::MAX, |memory| memory.available);
        machine.min(self.room_under(&MEMORY_LIMITS[1..], whole_cache))
    }

    fn room_under(&self, limits: &[[&str; 2]], cache: fn(&MemoryStat) -> u64) -> u64 {
        let spare_in = |directory: &PathBuf| {
            let pairs = limits.iter();
            let rooms = pairs.filter_map(|[limit, used]| room(directory, limit, used));
            let stat = || MemoryStat(text(directory, "memory.stat").unwrap_or_default());
            Some(rooms.min()?.saturating_add(cache(&stat())))
        };
        self.0.iter().filter_map(spare_in).fold(u64::MAX, u64::min)
    }

    pub fn spare_tasks(&self) -> u64 {
        let rooms = self.0.iter().filter_map(|it| room(it, "pids.max", "pids.current"));
        rooms.min().unwrap_or(u64::MAX)
    }
}

/// `None` if there is no such limit.
fn room(directory: &Path, limit: &str, used: &str) -> Option<u64> {
    let number = |name| text(directory, name)?.trim().parse::<u64>().ok();
    Some(number(limit)?.saturating_sub(number(used)?))
}

struct MemoryStat(String);

impl MemoryStat {
    /// Version 1 may have both names, and only the first covers descendants.
    fn either(&self, names: [&str; 2]) -> u64 {
        let field = |name: &str| {
            self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
        };
        field(names[0]).or_else(|| field(names[1])).unwrap_or(0)
    }
}

/// The cached pages of files that nobody would miss.
fn idle_cache(stat: &MemoryStat) -> u64 {
    let unwritten = stat.either(["total_dirty", "file_dirty"]);
    stat.either(["total_inactive_file", "inactive_file"]).saturating_sub(unwritten)
}

fn whole_cache(stat: &MemoryStat) -> u64 {
    stat.either(["total_inactive_file", "inactive_file"])
        + stat.either(["total_active_file", "active_file"])
}

fn text(directory: &Path, name: &str) -> Option<String> {
    read_text(directory.join(name).to_str()?).ok()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_tightest_limit_of_any_ancestor_counts() {
        let top = tempfile::tempdir().unwrap();
        let files = [
            ("two/pod/memory.max", "9000"),
            ("two/pod/memory.current", "8000"),
            ("two/pod/memory.stat", "active_file 7\ninactive_file 500\nfile_dirty 100"),
            ("two/pod/app/memory.max", "max"),
            ("two/pod/app/memory.current", "10"),
            ("two/pod/app/pids.max", "20"),
            ("two/pod/app/pids.current", "17"),
            ("one/memory.limit_in_bytes", "5000"),
            ("one/memory.usage_in_bytes", "4000"),
            ("one/memory.stat", "inactive_file 1\ntotal_inactive_file 30"),
        ];
        for (name, contents) in files {
            fs::create_dir_all(top.path().join(name).parent().unwrap()).unwrap();
            fs::write(top.path().join(name), contents).unwrap();
        }
        let top = top.path().display();
        let mounts = format!(
            "1 0 0:1 / {top}/two rw shared:4 - cgroup2 cgroup2 rw\n\
             2 0 0:2 /docker/7 {top}/one rw - cgroup cgroup rw,memory"
        );
        let two = Cgroups::find("0::/pod/app", &mounts);
        assert_eq!((two.spare_memory(), two.spare_tasks()), (1400, 3));
        assert_eq!(two.memory_until_kill(), 1507);
        let one = Cgroups::find("5:cpu:/pod\n4:memory:/docker/7", &mounts);
        assert_eq!((one.spare_memory(), one.spare_tasks()), (1030, u64::MAX));
    }
}

//! One file in place of a trace.

use std::fs;

use trace_format::framing::{PackedEntry, PackedTable, Preamble};
use zerocopy::{FromBytes, IntoBytes};

use super::{edit, info, replay};
use crate::harness::{Run, Sandbox};

pub const FIRST_ENTRY: usize = size_of::<Preamble>() + size_of::<PackedTable>();

#[test]
fn every_command_takes_a_packed_trace_and_gdb_needs_nothing_else() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("plugin", &["-O0", "-shared", "-fPIC", "-DLIBRARY"]);
    sandbox.shell("mv plugin link.so");
    sandbox.add_guest("plugin", &["-O0"]);
    let recorded = sandbox.record(&["-o", "trace"], &["./plugin"]).succeeds();
    let dumped = sandbox.shell("backspin dump trace");
    sandbox.shell(
        "backspin pack -o first trace; backspin pack -o packed first; cmp first packed
         backspin rm trace first; rm link.so; cp /bin/true plugin",
    );
    let files = sandbox.shell("find .");

    replay(&sandbox, "packed").succeeds().prints_the_same_as(&recorded);
    sandbox.shell("backspin dump packed").prints_the_same_as(&dumped);
    assert_eq!(info(&sandbox, "packed")["packed"], true);
    let gdb = sandbox.shell(
        "backspin replay packed -- -batch -ex 'set breakpoint pending on' -ex 'break triple' \
         -ex continue -ex continue -ex reverse-continue -ex backtrace",
    );
    assert!(gdb.stdout.contains("#0  triple (number=14)") && gdb.stdout.contains("main"), "{gdb}");
    sandbox.shell("find .").prints_the_same_as(&files);
}

#[test]
fn nothing_is_readable_by_others_whatever_the_umask() {
    let modes = Sandbox::new().shell(
        "umask 0; backspin record true; backspin pack -o packed
         find .local packed ! -type l -printf '%y%m\n' | sort -u",
    );
    assert_eq!(modes.stdout, "d700\nf600\n");
}

#[test]
fn packing_overwrites_nothing_and_leaves_nothing_half_made() {
    let sandbox = Sandbox::new();
    sandbox.shell("backspin record -o trace true; echo mine > kept");
    let pack = |name| sandbox.backspin(&["pack", "-o", name, "trace"]).run();
    pack("kept").exits_with(1).complains_of(&["overwrites nothing"]);
    replay(&sandbox, "kept").exits_with(66);
    edit(&sandbox, "trace/index", |index| index.iter_mut().for_each(|byte| *byte ^= 1));
    pack("new").exits_with(65);
    sandbox.shell("grep -q mine kept; test ! -e new");
}

#[test]
fn a_damaged_file_replays_up_to_the_damage() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("chatter", &[]);
    let recorded = sandbox.record(&[], &["./chatter", "120"]).exits_with(3);
    sandbox.shell("backspin pack -o packed");
    let whole = fs::read(sandbox.path("packed")).unwrap();
    let (mut random, mut longest) = (fastrand::Rng::with_seed(1), 0);
    for round in 0..16 {
        let (mut file, at) = (whole.clone(), random.usize(1..whole.len()) >> (round % 4 / 3 * 14));
        match round % 2 {
            0 => file.truncate(at),
            _ => file[at] ^= 1 << random.u8(..8),
        }
        sandbox.write("damaged", file);
        let replayed = replay(&sandbox, "damaged").exits_with(65);
        assert!(recorded.stdout.starts_with(&replayed.stdout), "{replayed}");
        assert_eq!(replayed.stderr.lines().count(), 1, "{replayed}");
        longest = longest.max(replayed.stdout.len());
    }
    assert!(longest > 0);
}

#[test]
fn absurd_sizes_and_counts_are_refused_in_little_memory() {
    let sandbox = Sandbox::new();
    sandbox.shell("backspin record true; backspin pack -o packed");
    let whole = fs::read(sandbox.path("packed")).unwrap();
    let table = PackedTable::read_from_prefix(&whole[size_of::<Preamble>()..]).unwrap().0;
    let entry = PackedEntry::read_from_prefix(&whole[FIRST_ENTRY..]).unwrap().0;
    let (objects, header) = (table.objects.get(), table.header.get());
    let with_table = |table: PackedTable| (size_of::<Preamble>(), table.as_bytes().to_vec());
    let with_entry = |size: u64, offset, data_length| {
        let mut object = entry.object;
        object.size = size.into();
        (FIRST_ENTRY, PackedEntry::new(object, offset, data_length).as_bytes().to_vec())
    };
    for (at, bytes) in [
        with_table(PackedTable::new(u32::MAX, header)),
        with_table(PackedTable::new(objects, u64::MAX)),
        with_entry(u64::MAX, entry.offset.get(), 1),
        with_entry(1 << 55, entry.offset.get(), 1 << 55),
        with_entry(entry.object.size.get(), u64::MAX, 1),
    ] {
        let mut file = whole.clone();
        file[at..][..bytes.len()].copy_from_slice(&bytes);
        sandbox.write("absurd", file);
        let script = "ulimit -v 200000; exec backspin replay -a absurd";
        sandbox.command("sh").args(["-c", script]).run().exits_with(65);
    }
}

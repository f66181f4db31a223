//! Points are named in a program that runs natively, and sought in a copy of it from before.

use std::path::Path;
use std::time::{Duration, Instant};

use trace_format::{Addr, Event, Span};

use super::resident::writable_mappings;
use super::*;
use crate::executor::testing::Guest;
use crate::executor::{Breakpoints, OnHit, Outcome, Reason, Request};
use crate::procfs::Pagemap;

const STRETCH: Duration = Duration::from_millis(2);

/// Runs the guest for a while, and names the moment at which it stops.
fn name(guest: &mut Guest, namer: &mut Namer) -> Search {
    let began = Instant::now();
    guest.run_natively_for(STRETCH);
    let nanoseconds = began.elapsed().as_nanos() as u64;
    let (mut hashes, mut search) = (PageHashes::default(), None);
    let mut receive = |event: &Event| match event {
        Event::PageHashes(pairs) => hashes.extend(*pairs),
        Event::Point(point) => search = Some(Search::new(point, hashes.clone())),
        other => panic!("{other:?}"),
    };
    namer.choose_method(&mut guest.task).unwrap();
    let mut draft = namer.draft(&guest.task, &guest.memory, 0, nanoseconds).unwrap();
    draft.hash(guest.task.task(), &guest.memory);
    draft.emit(&mut receive);
    search.unwrap()
}

fn seek(guest: &mut Guest, search: &mut Search, request: Request) -> Result<Outcome, SearchError> {
    search.run(&mut guest.executor, &mut guest.task, &guest.memory, request)
}

/// Those that work on this machine.
fn methods(guest: &mut Guest) -> Vec<DirtyTracking> {
    match dirty::WriteTracker::new(&mut guest.fork().task) {
        Ok(_) => vec![DirtyTracking::Userfaultfd, DirtyTracking::Hash],
        Err(error) => {
            skip_part!("userfaultfd cannot track writes here: {error}");
            vec![DirtyTracking::Hash]
        }
    }
}

#[track_caller]
fn finds_points_in(start: &mut Guest) {
    for method in methods(start) {
        let (mut recorded, mut replayed) = (start.fork(), start.fork());
        let mut namer = Namer::new(Some(method));
        for _ in 0..4 {
            let mut search = name(&mut recorded, &mut namer);
            let outcome = seek(&mut replayed, &mut search, Request::default()).unwrap();
            assert_eq!(outcome.reason, Reason::Probe);
            replayed.assert_same_state(&recorded);
        }
    }
}

macro_rules! loops {
    ($($name:ident $(if $feature:tt)?: $source:expr,)*) => {$(
        #[test]
        fn $name() {
            $(if !is_x86_feature_detected!($feature) {
                skip!("the CPU lacks {}", $feature);
            })?
            finds_points_in(&mut Guest::assemble($source));
        }
    )*};
}

loops! {
    laps_that_differ_in_a_register: "lap: inc r9; jmp lap",
    laps_that_differ_in_rcx: "mov rcx, 0x7654321080000000; lap: loop lap",
    laps_that_do_not_differ: "lap: pause; jmp lap",
    laps_that_differ_in_memory: "lap: inc qword ptr [rip + data + 4096]; jmp lap",
    laps_that_differ_in_memory_that_nothing_leads_to: "
        .set pointer, data
            lea rax, [rip + data + 8192]
            mov [rip + pointer], rax
        lap: mov rax, [rip + pointer]
            inc qword ptr [rax + 72]
            xor eax, eax
            .rept 20; pause; .endr
            jmp lap",
    laps_that_differ_in_xmm: "
            mov eax, 1; cvtsi2sd xmm1, eax
        lap: addsd xmm12, xmm1; jmp lap",
    laps_that_differ_in_the_top_of_ymm if "avx2": "
            vpcmpeqd xmm1, xmm1, xmm1
            vperm2i128 ymm1, ymm1, ymm1, 1
        lap: vpsubq ymm3, ymm3, ymm1; jmp lap",
    laps_that_differ_in_a_high_zmm if "avx512f": "
            vpternlogd zmm1, zmm1, zmm1, 255
        lap: vpsubq zmm20, zmm20, zmm1; jmp lap",
    laps_that_differ_in_a_mask if "avx512bw": "
            kxnorq k1, k1, k1
        lap: kaddq k2, k2, k1; jmp lap",
    laps_that_differ_in_x87: "fld1; fldz; lap: fadd st(0), st(1); jmp lap",
    laps_of_generated_code: "jmp lap; .section .jit; lap: inc qword ptr [rip + data]; jmp lap",
    laps_of_long_string_instructions: "
        lap: inc qword ptr [rip + data]
            mov al, [rip + data]
            lea rdi, [rip + data + 8]
            mov ecx, 65000
            rep stosb
            xor eax, eax
            jmp lap",
}

#[test]
fn laps_of_perl() {
    let script = "getppid; my ($i, @a) = 0; $a[$i++ % 500] = $i * 3 while 1";
    let mut guest = Guest::start(Path::new("/usr/bin/perl"), &["-e", script]);
    while guest.run(Request { budget: Some(5_000_000), ..Request::default() }).reason
        == Reason::Syscall
    {
        guest.make_syscall();
    }
    finds_points_in(&mut guest);
}

#[test]
fn a_page_that_changed_back_is_still_compared() {
    // The first visit to `spin` differs from later ones only in a page that then changes back.
    let mut start = Guest::assemble(
        "   mov byte ptr [rip + data + 8192], 0
            mov byte ptr [rip + data + 12288], 0
        idle: cmp byte ptr [rip + data], 0
            je idle
            mov byte ptr [rip + data + 8192], 1
        spin: .rept 200; nop; .endr
            mov byte ptr [rip + data + 8192], 0
            jmp spin",
    );
    for method in methods(&mut start) {
        let (mut recorded, mut replayed) = (start.fork(), start.fork());
        let mut namer = Namer::new(Some(method));
        for go in [0, 1] {
            for guest in [&recorded, &replayed] {
                guest.task.write(start.symbol("data"), &[go]).unwrap();
            }
            seek(&mut replayed, &mut name(&mut recorded, &mut namer), Request::default()).unwrap();
            replayed.assert_same_state(&recorded);
        }
    }
}

#[test]
fn a_search_can_be_made_in_pieces() {
    let mut recorded = Guest::assemble("lap: inc qword ptr [rip + data]; there: jmp lap");
    let (mut whole, mut pieces) = (recorded.fork(), recorded.fork());
    let mut search = name(&mut recorded, &mut Namer::new(None));
    let addresses = &[recorded.symbol("there")];
    let with = |on_hit| Breakpoints { addresses, conditions: &[], on_hit, skip_start: true };

    let noting = Request { breakpoints: with(OnHit::Note), ..Request::default() };
    let expected = seek(&mut whole, &mut search.clone(), noting).unwrap();
    assert_eq!(expected.latest_hit, Some(expected.executed / 2 * 2 - 1));

    let mut executed = 0;
    for _ in 0..3 {
        let stopping = Request { breakpoints: with(OnHit::Stop), ..Request::default() };
        let outcome = seek(&mut pieces, &mut search, stopping).unwrap();
        assert_eq!(outcome.reason, Reason::Breakpoint);
        executed += outcome.executed;
    }
    assert_eq!(executed, 5);
    let third = Request { budget: Some(expected.executed / 3), ..Request::default() };
    loop {
        let outcome = seek(&mut pieces, &mut search, third).unwrap();
        executed += outcome.executed;
        if outcome.reason != Reason::Budget {
            break assert_eq!((executed, outcome.reason), (expected.executed, Reason::Probe));
        }
    }
    pieces.assert_same_state(&recorded);
}

#[test]
fn a_point_that_never_matches_is_reported() {
    let mut recorded = Guest::assemble("mov [rip + data], rsp; lap: inc rax; jmp lap");
    let mut replayed = recorded.fork();
    let page = recorded.symbol("data");
    replayed.task.write(page + 2000, &[1]).unwrap();
    let mut namer = Namer::new(None);
    let error = seek(&mut replayed, &mut name(&mut recorded, &mut namer), Request::default());
    let report = error.unwrap_err().to_string();
    assert!(report.contains("the search gave up"), "{report}");
    assert!(report.ends_with(&format!("but memory differs in page {page}")), "{report}");
}

#[test]
fn a_syscall_ahead_of_the_point_is_reported() {
    let mut recorded = Guest::assemble("lap: cmp byte ptr [rip + data], 0; je lap; end: syscall");
    let mut replayed = recorded.fork();
    replayed.task.write(recorded.symbol("data"), &[1]).unwrap();
    let mut search = name(&mut recorded, &mut Namer::new(None));
    let report = seek(&mut replayed, &mut search, Request::default()).unwrap_err().to_string();
    assert!(report.contains(&format!("a syscall at {}", recorded.symbol("end"))), "{report}");
}

#[test]
fn checksums_name_the_pages_that_differ() {
    let guest = Guest::assemble("syscall");
    let page = guest.symbol("data") + 4096;
    guest.task.write(page, &[1]).unwrap();
    let mut hashes = PageHashes::default();
    let mut receive = |event: &Event| {
        if let Event::PageHashes(pairs) = event {
            hashes.extend(*pairs);
        }
    };
    checksum(*guest.task, &guest.memory, &mut receive).unwrap();
    verify_checksum(*guest.task, &guest.memory, &hashes).unwrap();
    guest.task.write(page + 4095, &[1]).unwrap();
    let differing = verify_checksum(*guest.task, &guest.memory, &hashes).unwrap_err();
    assert_eq!(differing.0, [Span::pages(page, 1)]);
}

/// Maps a gigabyte, privately or not, and writes to two pages of it.
fn map_sparsely(guest: &mut Guest, sharing: u32) -> [Span; 2] {
    use linux_raw_sys::general::{MAP_ANONYMOUS, MAP_NORESERVE};
    let (length, flags) = (1 << 30, u64::from(sharing | MAP_ANONYMOUS | MAP_NORESERVE));
    let start = guest.task.inject(syscalls::Sysno::mmap, &[0, length, 3, flags, !0, 0]).unwrap();
    let no_huge_pages = linux_raw_sys::general::MADV_NOHUGEPAGE.into();
    let _ = guest.task.inject(syscalls::Sysno::madvise, &[start, length, no_huge_pages]);
    [1 << 12, 1 << 29].map(|offset| {
        guest.task.write(Addr(start + offset), &[1]).unwrap();
        Span::pages(Addr(start + offset), 1)
    })
}

#[test]
fn only_pages_that_were_touched_are_read() {
    use linux_raw_sys::general::{MAP_PRIVATE, MAP_SHARED};
    for sharing in [MAP_PRIVATE, MAP_SHARED] {
        let mut guest = Guest::assemble("lap: jmp lap");
        let touched = map_sparsely(&mut guest, sharing);
        for method in methods(&mut guest) {
            name(&mut guest, &mut Namer::new(Some(method)));
        }
        let mut mappings = writable_mappings(*guest.task).unwrap().into_iter();
        let mapping = mappings.find(|it| it.range.overlaps(touched[0])).unwrap();
        let pagemap = Pagemap::open(*guest.task).unwrap();
        for list in [Pagemap::resident, Pagemap::resident_by_entries] {
            let mut found = Vec::new();
            list(&pagemap, &mapping, &mut found).unwrap();
            assert_eq!(found, touched);
        }
    }
}

#[test]
fn hashing_leaves_a_fork_its_shared_pages() {
    let mut guest = Guest::assemble(".bss; heap: .skip 1 << 22; .text; syscall");
    let heap = guest.symbol("heap");
    guest.task.write(heap, &vec![1; 1 << 22]).unwrap();
    let _checkpoint = guest.fork();
    checksum(*guest.task, &guest.memory, &mut |_| {}).unwrap();
    assert!(Pagemap::open(*guest.task).unwrap().is_shared_by_fork(heap + (1 << 21)));
}

#[test]
fn the_kernel_reports_just_the_written_pages() {
    use linux_raw_sys::general::{MAP_PRIVATE, MAP_SHARED};
    let mut guest = Guest::assemble("syscall");
    let folder = guest.task.proc_path("fd");
    let descriptors = || std::fs::read_dir(&folder).unwrap().count();
    let before = descriptors();
    let Ok(mut tracker) = dirty::WriteTracker::new(&mut guest.task) else {
        skip!("userfaultfd cannot track writes here");
    };
    assert_eq!(descriptors(), before);
    let task = guest.task.task();
    let mut written = || tracker.take_written(task, 0).unwrap();
    assert!(!written().is_empty());
    for sharing in [MAP_PRIVATE, MAP_SHARED] {
        let touched = map_sparsely(&mut guest, sharing);
        assert_eq!(written(), touched);
        assert_eq!(written(), []);
        guest.task.write(touched[1].start, &[1]).unwrap();
        assert_eq!(written(), [touched[1]]);
    }
}

#[test]
fn pages_that_were_set_aside_count_until_their_stretch_ends() {
    let mut guest = Guest::assemble("syscall");
    let Ok(mut tracker) = dirty::WriteTracker::new(&mut guest.task) else {
        skip!("userfaultfd cannot track writes here");
    };
    let task = guest.task.task();
    let touched = map_sparsely(&mut guest, linux_raw_sys::general::MAP_PRIVATE);
    tracker.set_aside(task, || 1);
    for (stretch, page) in [(2, touched[0]), (2, touched[1])] {
        task.write(page.start, &[1]).unwrap();
        assert_eq!(tracker.set_aside(task, || stretch), 1);
    }
    assert_eq!(tracker.take_written(task, 2).unwrap(), touched[..2]);
    task.write(touched[0].start, &[2]).unwrap();
    tracker.set_aside(task, || 3);
    assert_eq!(tracker.take_written(task, 4).unwrap(), []);
}

#[test]
fn a_count_is_unique_only_on_the_way_to_a_conditional_branch() {
    let guest = Guest::assemble(
        "straight: inc rax; jz straight
        roundabout: call 1f; 1: jmp straight
        endless: inc qword ptr [rip + data]; jmp endless
        leaf: inc qword ptr [rip + data]; ret; jz leaf
        dispatch: jmp rax; jz dispatch
        trapped: hlt; jz trapped",
    );
    let places = ["straight", "roundabout", "endless", "leaf", "dispatch", "trapped"];
    let unique = places.map(|place| count_is_unique_at(&guest.memory, guest.symbol(place)));
    assert_eq!(unique, [true, true, false, false, false, false]);
}

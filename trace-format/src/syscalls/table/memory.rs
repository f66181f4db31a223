//! The address space.

use linux_raw_sys::general::{
    MADV_COLD, MADV_COLLAPSE, MADV_DODUMP, MADV_DOFORK, MADV_DONTDUMP, MADV_DONTFORK,
    MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_FREE, MADV_GUARD_INSTALL, MADV_GUARD_REMOVE,
    MADV_HUGEPAGE, MADV_HWPOISON, MADV_KEEPONFORK, MADV_MERGEABLE, MADV_NOHUGEPAGE, MADV_NORMAL,
    MADV_PAGEOUT, MADV_POPULATE_READ, MADV_POPULATE_WRITE, MADV_RANDOM, MADV_REMOVE,
    MADV_SEQUENTIAL, MADV_SOFT_OFFLINE, MADV_UNMERGEABLE, MADV_WILLNEED, MADV_WIPEONFORK,
};

use super::vocabulary::*;

const MINUS_ONE: u32 = u32::MAX;

const ADVISE: Syscall = instant(madvise, &[Pointer, Size, Command]);
const ADVISE_PROCESS: Syscall = instant(process_madvise, &[Fd, Pointer, Size, Command, Flags]);

#[rustfmt::skip]
pub const ROWS: &[Syscall] = &[
    instant(mmap, &[Pointer, Size, Flags, Flags, Fd, Long]).memory(MemoryCall::Mmap).giving_address(),
    instant(munmap, &[Pointer, Size]).memory(MemoryCall::Munmap),
    instant(mprotect, &[Pointer, Size, Flags]).memory(MemoryCall::Mprotect),
    instant(pkey_mprotect, &[Pointer, Size, Flags, Int]).memory(MemoryCall::Mprotect),
    instant(mremap, &[Pointer, Size, Size, Flags, Pointer]).memory(MemoryCall::Mremap).giving_address(),
    instant(brk, &[Pointer]).memory(MemoryCall::Brk).giving_address(),
    ADVISE.only(EINVAL, &[ADVICE]),
    ADVISE_PROCESS.refused(EINVAL, "this advice could change memory unrecorded").except(&[choice!(3 {
        MADV_COLD | MADV_PAGEOUT | MADV_WILLNEED | MADV_COLLAPSE => ADVISE_PROCESS,
    })]),

    call(msync, &[Pointer, Size, Flags]).slow(SlowCall::Flush),
    instant(mincore, &[Pointer, Size, edit_in(Room::Pages(1))]),
    instant(mlock, &[Pointer, Size]).slow(SlowCall::Populate),
    instant(mlock2, &[Pointer, Size, Flags]).slow(SlowCall::Populate),
    instant(munlock, &[Pointer, Size]),
    instant(mlockall, &[Flags]).slow(SlowCall::LockAll),
    instant(munlockall, &[]),
    instant(mseal, &[Pointer, Size, Flags]),
    instant(membarrier, &[Int, Flags, Int]),
    instant(process_vm_readv, &[Int, VECTORS, Unsigned, Pointer, Size, Flags]),
    instant(process_vm_writev, &[Int, Pointer, Size, Pointer, Size, Flags]).slow(SlowCall::ProcessVmWritev),
    call(process_mrelease, &[Fd, Flags]),

    instant(mbind, &[Pointer, Size, Int, Pointer, Size, Flags]),
    instant(set_mempolicy, &[Int, Pointer, Size]),
    instant(set_mempolicy_home_node, &[Pointer, Size, Size, Flags]),
    instant(get_mempolicy, &[INT, edit_in(Room::Bits(2)), Size, Pointer, Flags]),
    instant(migrate_pages, &[Int, Size, Pointer, Pointer]),
    instant(move_pages, &[Int, Size, Pointer, Pointer, edit_in(array(1, 4)), Flags]),

    call(pkey_alloc, &[Flags, Flags]).hidden(ENOSPC, "replay does not restore protection keys"),
    instant(pkey_free, &[Int]),
    call(userfaultfd, &[Flags]).hidden(ENOSYS, "it would fill pages outside syscalls"),
    call(memfd_secret, &[Flags]).hidden(ENOSYS, "the recorder could not read its pages"),
    call(remap_file_pages, &[Pointer, Size, Flags, Size, Flags]).obsolete(),
    call(uselib, &[Text]).obsolete(),
];

#[rustfmt::skip]
const ADVICE: Choice = choice!(2 {
    MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_FREE | MADV_REMOVE | MADV_GUARD_INSTALL | MADV_GUARD_REMOVE => ADVISE.memory(MemoryCall::Madvise),
    MADV_WIPEONFORK | MADV_KEEPONFORK | MADV_DONTFORK | MADV_DOFORK => ADVISE.memory(MemoryCall::Madvise),
    MADV_NORMAL | MADV_RANDOM | MADV_SEQUENTIAL | MADV_WILLNEED | MADV_COLD | MADV_PAGEOUT | MADV_POPULATE_READ => ADVISE,
    MADV_POPULATE_WRITE => ADVISE.slow(SlowCall::Populate),
    MADV_HUGEPAGE | MADV_NOHUGEPAGE | MADV_COLLAPSE | MADV_MERGEABLE | MADV_UNMERGEABLE | MADV_DONTDUMP | MADV_DODUMP => ADVISE,
    MADV_HWPOISON | MADV_SOFT_OFFLINE => ADVISE.refused(EPERM, "replay cannot imitate broken memory"),
    MINUS_ONE => ADVISE.hidden(EINVAL, "it is no advice, and BoringSSL checks that the kernel says so"),
});

//! Paths, directories, attributes and mounts.

use linux_raw_sys::general::O_TRUNC;

use super::vocabulary::*;

const STAT: Param = out(size_of::<kernel::stat>());
const STATFS: Param = out(size_of::<kernel::statfs>());
const FILE_HANDLE: Param = edit_in(Room::SelfCounted { offset: 0, unit: 1, header: 8 });
const XATTR_ARGS: Param = Out(Output::Indirect { address: 0, length: 8 });

const RESIZE: Handler = Handler::File(FileCall::Resize { directory: None, path: 0 });
const RESIZE_AT: Handler = Handler::File(FileCall::Resize { directory: Some(0), path: 1 });

const OPEN: Syscall = call(open, &[Text, Flags, Mode]);
const OPENAT: Syscall = call(openat, &[Fd, Text, Flags, Mode]);
const OPEN_BY_HANDLE: Syscall = call(open_by_handle_at, &[Fd, Pointer, Flags]);

#[rustfmt::skip]
pub const ROWS: &[Syscall] = &[
    OPEN.except(&[choice!(1 & O_TRUNC { O_TRUNC => OPEN.by(RESIZE) })]),
    OPENAT.except(&[choice!(2 & O_TRUNC { O_TRUNC => OPENAT.by(RESIZE_AT) })]),
    // Its flags are in memory, so any call may truncate.
    call(openat2, &[Fd, Text, Pointer, Size]).by(RESIZE_AT),
    call(creat, &[Text, Mode]).by(RESIZE),
    call(truncate, &[Text, Long]).by(RESIZE),
    call(name_to_handle_at, &[Fd, Text, FILE_HANDLE, edit(8), Flags]),
    OPEN_BY_HANDLE.except(&[choice!(2 & O_TRUNC { O_TRUNC => OPEN_BY_HANDLE.unrecordable("the file that it truncates may be mapped") })]),

    call(stat, &[Text, STAT]),
    call(lstat, &[Text, STAT]),
    call(fstat, &[Fd, STAT]),
    call(newfstatat, &[Fd, Text, STAT, Flags]),
    call(statx, &[Fd, Text, Flags, Flags, out(size_of::<kernel::statx>())]),
    call(statfs, &[Text, STATFS]),
    call(fstatfs, &[Fd, STATFS]),
    call(access, &[Text, Mode]),
    call(faccessat, &[Fd, Text, Mode]),
    call(faccessat2, &[Fd, Text, Mode, Flags]),
    call(readlink, &[Text, bytes(2), Int]),
    call(readlinkat, &[Fd, Text, bytes(3), Int]),
    call(getdents, &[Fd, bytes(2), Unsigned]).with_gaps(),
    call(getdents64, &[Fd, bytes(2), Unsigned]).with_gaps(),

    instant(getcwd, &[bytes(1), Size]),
    call(chdir, &[Text]),
    call(fchdir, &[Fd]),
    call(chroot, &[Text]),
    instant(umask, &[Mode]),

    call(mkdir, &[Text, Mode]),
    call(mkdirat, &[Fd, Text, Mode]),
    call(mknod, &[Text, Mode, Flags]),
    call(mknodat, &[Fd, Text, Mode, Flags]),
    call(rmdir, &[Text]),
    call(unlink, &[Text]),
    call(unlinkat, &[Fd, Text, Flags]),
    call(rename, &[Text, Text]),
    call(renameat, &[Fd, Text, Fd, Text]),
    call(renameat2, &[Fd, Text, Fd, Text, Flags]),
    call(link, &[Text, Text]),
    call(linkat, &[Fd, Text, Fd, Text, Flags]),
    call(symlink, &[Text, Text]),
    call(symlinkat, &[Text, Fd, Text]),

    call(chmod, &[Text, Mode]),
    call(fchmod, &[Fd, Mode]),
    call(fchmodat, &[Fd, Text, Mode]),
    call(fchmodat2, &[Fd, Text, Mode, Flags]),
    call(chown, &[Text, Int, Int]),
    call(lchown, &[Text, Int, Int]),
    call(fchown, &[Fd, Int, Int]),
    call(fchownat, &[Fd, Text, Int, Int, Flags]),
    call(utime, &[Text, Pointer]),
    call(utimes, &[Text, Pointer]),
    call(futimesat, &[Fd, Text, Pointer]),
    call(utimensat, &[Fd, Text, Pointer, Flags]),
    call(file_getattr, &[Fd, Text, edit_in(array(3, 1)), Size, Flags]),
    call(file_setattr, &[Fd, Text, Pointer, Size, Flags]),

    call(getxattr, &[Text, Text, bytes(3), Size]),
    call(lgetxattr, &[Text, Text, bytes(3), Size]),
    call(fgetxattr, &[Fd, Text, bytes(3), Size]),
    instant(getxattrat, &[Fd, Text, Flags, Text, XATTR_ARGS, Size]),
    call(listxattr, &[Text, bytes(2), Size]),
    call(llistxattr, &[Text, bytes(2), Size]),
    call(flistxattr, &[Fd, bytes(2), Size]),
    call(listxattrat, &[Fd, Text, Flags, bytes(4), Size]),
    call(setxattr, &[Text, Text, GIVEN, Size, Flags]),
    call(lsetxattr, &[Text, Text, GIVEN, Size, Flags]),
    call(fsetxattr, &[Fd, Text, GIVEN, Size, Flags]),
    call(setxattrat, &[Fd, Text, Flags, Text, Pointer, Size]),
    call(removexattr, &[Text, Text]),
    call(lremovexattr, &[Text, Text]),
    call(fremovexattr, &[Fd, Text]),
    call(removexattrat, &[Fd, Text, Flags, Text]),

    call(mount, &[Text, Text, Text, Flags, Pointer]),
    call(umount2, &[Text, Flags]),
    call(pivot_root, &[Text, Text]),
    call(open_tree, &[Fd, Text, Flags]),
    call(open_tree_attr, &[Fd, Text, Flags, Pointer, Size]),
    call(move_mount, &[Fd, Text, Fd, Text, Flags]),
    call(mount_setattr, &[Fd, Text, Flags, Pointer, Size]),
    call(fsopen, &[Text, Flags]),
    call(fsconfig, &[Fd, Unsigned, Text, Pointer, Int]),
    call(fsmount, &[Fd, Flags, Flags]),
    call(fspick, &[Fd, Text, Flags]),
    call(statmount, &[Pointer, edit_in(array(2, 1)), Size, Flags]),
    call(listmount, &[Pointer, returned(array(2, 8)), Size, Flags]),
    instant(quotactl, &[Flags, Text, Int, QUOTA]),
    instant(quotactl_fd, &[Fd, Flags, Int, QUOTA]),
    call(ustat, &[Flags, Pointer]).undescribed(),
    call(sysfs, &[Int, Pointer, Pointer]).undescribed(),
];

/// The largest answer to any quota command: `fs_quota_statv`.
const QUOTA: Param = edit(160);

//! The machine as a whole, keys and security modules.

use super::vocabulary::*;

const PROBE: &str = "only the kernel's own probes may call it";

#[rustfmt::skip]
pub const ROWS: &[Syscall] = &[
    instant(uname, &[out(6 * 65)]),
    instant(sysinfo, &[out(112)]),
    instant(getrandom, &[bytes(1), Size, Flags]),
    call(syslog, &[Command, Pointer, Int]).except(&[SYSLOG]),

    call(sethostname, &[GIVEN, Int]),
    call(setdomainname, &[Pointer, Int]),
    call(acct, &[Text]),
    call(swapon, &[Text, Flags]),
    call(swapoff, &[Text]),
    call(reboot, &[Flags, Flags, Flags, Pointer]),
    call(vhangup, &[]),
    call(init_module, &[Pointer, Size, Text]),
    call(finit_module, &[Fd, Text, Flags]),
    call(delete_module, &[Text, Flags]),
    call(kexec_load, &[Pointer, Size, Pointer, Flags]),
    call(kexec_file_load, &[Fd, Fd, Size, Text, Flags]),
    call(iopl, &[Int]).refused(EPERM, "reads from I/O ports cannot be recorded"),
    call(ioperm, &[Size, Size, Int]).refused(EPERM, "reads from I/O ports cannot be recorded"),
    call(bpf, &[Int, Pointer, Unsigned]).undescribed(),
    // On `E2BIG` the kernel writes the size that it wants, which follows the type.
    call(perf_event_open, &[edit(8), Int, Int, Fd, Flags]).slow(SlowCall::PerfEventOpen),
    call(uprobe, &[]).refused(ENXIO, PROBE),
    call(uretprobe, &[]).refused(ENOSYS, PROBE),

    call(add_key, &[Text, Text, GIVEN, Size, Int]),
    call(request_key, &[Text, Text, Text, Int]),
    KEY.only(EOPNOTSUPP, &[KEYCTL]),
    instant(landlock_create_ruleset, &[Pointer, Size, Flags]),
    instant(landlock_add_rule, &[Fd, Int, Pointer, Flags]),
    call(landlock_restrict_self, &[Fd, Flags]),
    instant(lsm_get_self_attr, &[Unsigned, edit_in(Room::Pointed { arg: 2, unit: 1 }), LENGTH, Flags]),
    instant(lsm_set_self_attr, &[Unsigned, Pointer, Unsigned, Flags]),
    instant(lsm_list_modules, &[edit_in(Room::Pointed { arg: 1, unit: 1 }), LENGTH, Flags]),

    absent(_sysctl),
    absent(create_module),
    absent(get_kernel_syms),
    absent(query_module),
    absent(nfsservctl),
    absent(getpmsg),
    absent(putpmsg),
    absent(afs_syscall),
    absent(tuxcall),
    absent(security),
    absent(lookup_dcookie),
    absent(vserver),
];

const SYSLOG_ACTION_READ: u32 = 2;
const SYSLOG_ACTION_READ_ALL: u32 = 3;
const SYSLOG_ACTION_READ_CLEAR: u32 = 4;

#[rustfmt::skip]
const SYSLOG: Choice = choice!(0 {
    SYSLOG_ACTION_READ | SYSLOG_ACTION_READ_ALL | SYSLOG_ACTION_READ_CLEAR => call(syslog, &[Command, bytes(2), Int]),
});

const KEY: Syscall = call(keyctl, &[Command, Pointer, Pointer, Pointer, Pointer]);

/// Declares constants with the values 0, 1, 2 and so on.
macro_rules! numbered {
    ($($name:ident)+) => {
        #[allow(non_camel_case_types)]
        enum Position { $($name),+ }
        $(const $name: u32 = Position::$name as u32;)+
    };
}

numbered! {
    KEYCTL_GET_KEYRING_ID KEYCTL_JOIN_SESSION_KEYRING KEYCTL_UPDATE KEYCTL_REVOKE KEYCTL_CHOWN
    KEYCTL_SETPERM KEYCTL_DESCRIBE KEYCTL_CLEAR KEYCTL_LINK KEYCTL_UNLINK KEYCTL_SEARCH KEYCTL_READ
    KEYCTL_INSTANTIATE KEYCTL_NEGATE KEYCTL_SET_REQKEY_KEYRING KEYCTL_SET_TIMEOUT
    KEYCTL_ASSUME_AUTHORITY KEYCTL_GET_SECURITY KEYCTL_SESSION_TO_PARENT KEYCTL_REJECT
    KEYCTL_INSTANTIATE_IOV KEYCTL_INVALIDATE KEYCTL_GET_PERSISTENT KEYCTL_DH_COMPUTE
    KEYCTL_PKEY_QUERY KEYCTL_PKEY_ENCRYPT KEYCTL_PKEY_DECRYPT KEYCTL_PKEY_SIGN KEYCTL_PKEY_VERIFY
    KEYCTL_RESTRICT_KEYRING KEYCTL_MOVE KEYCTL_CAPABILITIES KEYCTL_WATCH_KEY
}

#[rustfmt::skip]
const KEYCTL: Choice = choice!(0 {
    KEYCTL_GET_KEYRING_ID | KEYCTL_JOIN_SESSION_KEYRING | KEYCTL_UPDATE | KEYCTL_REVOKE | KEYCTL_CHOWN | KEYCTL_SETPERM => KEY,
    KEYCTL_CLEAR | KEYCTL_LINK | KEYCTL_UNLINK | KEYCTL_SEARCH | KEYCTL_INSTANTIATE | KEYCTL_NEGATE | KEYCTL_SET_REQKEY_KEYRING => KEY,
    KEYCTL_SET_TIMEOUT | KEYCTL_ASSUME_AUTHORITY | KEYCTL_SESSION_TO_PARENT | KEYCTL_REJECT | KEYCTL_INSTANTIATE_IOV => KEY,
    KEYCTL_INVALIDATE | KEYCTL_GET_PERSISTENT | KEYCTL_PKEY_VERIFY | KEYCTL_RESTRICT_KEYRING | KEYCTL_MOVE | KEYCTL_WATCH_KEY => KEY,
    KEYCTL_DESCRIBE | KEYCTL_READ | KEYCTL_GET_SECURITY => call(keyctl, &[Command, Int, edit_in(array(3, 1)), Size]),
    KEYCTL_DH_COMPUTE => call(keyctl, &[Command, Pointer, bytes(3), Size, Pointer]),
    KEYCTL_PKEY_QUERY => call(keyctl, &[Command, Int, Int, Text, edit(56)]),
    KEYCTL_PKEY_ENCRYPT | KEYCTL_PKEY_DECRYPT | KEYCTL_PKEY_SIGN => call(keyctl, &[Command, Pointer, Text, Pointer, returned(Room::Fixed(u16::MAX))]),
    KEYCTL_CAPABILITIES => instant(keyctl, &[Command, edit_in(array(2, 1)), Size]),
});

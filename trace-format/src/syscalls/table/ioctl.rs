//! `ioctl` requests.

use linux_raw_sys::ioctl::*;

use super::vocabulary::*;

const fn request(argument: Param) -> Syscall {
    call(ioctl, &[Fd, Command, argument])
}

const BARE: Syscall = call(ioctl, &[Fd, Command]);

pub const ROWS: &[Syscall] = &[request(Pointer).undescribed().except(&[KNOWN])];

const SIOCGSTAMPNS: u32 = 0x8907;
const SIOCETHTOOL: u32 = 0x8946;
const SIOCOUTQNSD: u32 = 0x894b;
const SIOCGSKNS: u32 = 0x894c;
const SIOCGIWNAME: u32 = 0x8b01;
const FS_IOC_GETFSUUID: u32 = 0x8011_1500;
const PERF_EVENT_IOC_ENABLE: u32 = 0x2400;
const PERF_EVENT_IOC_DISABLE: u32 = 0x2401;
const PERF_EVENT_IOC_REFRESH: u32 = 0x2402;
const PERF_EVENT_IOC_RESET: u32 = 0x2403;
const PERF_EVENT_IOC_ID: u32 = 0x8008_2407;
const USERFAULTFD_IOC_NEW: u32 = 0xaa00;
const SECCOMP_IOCTL_NOTIF_RECV: u32 = 0xc050_2100;

const INTERFACE: Param = edit(40);
const FIEMAP: Param = edit_in(Room::SelfCounted { offset: 24, unit: 56, header: 32 });
/// The count is 16 bits wide, but the field after it must be zero.
const DEDUPE_RANGE: Param = edit_in(Room::SelfCounted { offset: 16, unit: 32, header: 24 });
const FSMAP: Param = edit_in(Room::SelfCounted { offset: 8, unit: 64, header: 192 });
const VERITY_DIGEST: Param = edit(4 + 64);
const INTERFACE_LIST: Param = Out(Output::Indirect { address: 8, length: 0 });

#[rustfmt::skip]
const KNOWN: Choice = choice!(1 {
    // Terminals.
    TCGETS | TIOCGLCKTRMIOS => request(out(size_of::<kernel::termios>())),
    TCGETS2 => request(out(size_of::<kernel::termios2>())),
    TIOCGWINSZ => request(out(size_of::<kernel::winsize>())),
    // Any descriptor.
    FIONREAD | FIGETBSZ | FIOGETOWN => request(INT),
    FIONBIO | FIOASYNC | FIOSETOWN => request(Pointer),
    FIOCLEX | FIONCLEX => BARE,
    FIOQSIZE => request(LONG),
    // Terminals, less often.
    TCGETA => request(edit(size_of::<kernel::termio>())),
    TCSETS | TCSETS2 | TCSETA | TIOCSWINSZ | TIOCSPGRP | TIOCSPTLCK | TIOCPKT | TIOCSTI | TIOCSETD | TIOCSLCKTRMIOS => request(Pointer),
    TCSETSW | TCSETSF | TCSETSW2 | TCSETSF2 | TCSETAW | TCSETAF => request(Pointer),
    TIOCGPGRP | TIOCGSID | TIOCGPTN | TIOCGPTLCK | TIOCGPKT | TIOCGEXCL | TIOCGETD | TIOCGDEV | TIOCOUTQ => request(INT),
    TCFLSH | TCXONC | TIOCSCTTY | TIOCSIG | TIOCGPTPEER => request(Int),
    TIOCNOTTY | TIOCEXCL | TIOCNXCL | TIOCCONS | TIOCVHANGUP | TIOCSBRK | TIOCCBRK => BARE,
    TCSBRK | TCSBRKP | TIOCMIWAIT => request(Int).waits(Wait::Always),
    // Serial lines and consoles.
    TIOCMGET | TIOCGSOFTCAR | TIOCSERGETLSR | KDGETMODE | KDGKBMODE | KDGKBMETA => request(INT),
    TIOCMSET | TIOCMBIS | TIOCMBIC | TIOCSSOFTCAR | TIOCSSERIAL => request(Pointer),
    TIOCGSERIAL => request(edit(72)),
    TIOCGICOUNT => request(edit(80)),
    TIOCGRS485 | TIOCSRS485 => request(edit(32)),
    KDGKBTYPE | KDGETLED | KDGKBLED => request(out(1)),
    VT_GETMODE => request(edit(8)),
    VT_GETSTATE => request(edit(6)),
    // Sockets.
    SIOCATMARK | SIOCGPGRP | SIOCOUTQNSD => request(INT),
    SIOCGSTAMP | SIOCGSTAMPNS | SIOCGSTAMP_NEW | SIOCGSTAMPNS_NEW => request(TIME),
    SIOCGIFCONF => request(INTERFACE_LIST).waits(Wait::Never),
    SIOCGIFNAME | SIOCGIFINDEX | SIOCGIFFLAGS | SIOCGIFADDR | SIOCGIFDSTADDR | SIOCGIFBRDADDR | SIOCGIFNETMASK => request(INTERFACE),
    SIOCGIFMETRIC | SIOCGIFMTU | SIOCGIFHWADDR | SIOCGIFMAP | SIOCGIFTXQLEN | SIOCGIFPFLAGS | SIOCGIWNAME => request(INTERFACE),
    SIOCSIFNAME | SIOCSIFFLAGS | SIOCSIFADDR | SIOCSIFDSTADDR | SIOCSIFBRDADDR | SIOCSIFNETMASK | SIOCDIFADDR => request(INTERFACE),
    SIOCSIFMETRIC | SIOCSIFMTU | SIOCSIFHWADDR | SIOCSIFTXQLEN | SIOCADDMULTI | SIOCDELMULTI | TUNSETIFF | TUNGETIFF => request(INTERFACE),
    SIOCSPGRP | SIOCADDRT | SIOCDELRT | SIOCSARP | SIOCDARP => request(Pointer),
    SIOCETHTOOL => request(Pointer).waits(Wait::Never).slow(SlowCall::Ethtool),
    SIOCGARP => request(edit(68)),
    // Files.
    FICLONE => request(Fd).changes(0, FileChange::Whole),
    FICLONERANGE => request(Pointer).changes(0, FileChange::Whole),
    FIDEDUPERANGE => request(DEDUPE_RANGE),
    FS_IOC_FIEMAP => request(FIEMAP),
    FS_IOC_GETFSMAP => request(FSMAP),
    FS_IOC_MEASURE_VERITY => request(VERITY_DIGEST),
    // These declare a `long`, but most file systems write an `int`.
    FS_IOC_GETFLAGS | FS_IOC_GETVERSION | FS_IOC_FSGETXATTR | FS_IOC_GETFSLABEL | FS_IOC_GETFSUUID | FITRIM => request(edit_in(Room::Declared)),
    FS_IOC_SETFLAGS | FS_IOC_SETVERSION | FS_IOC_FSSETXATTR | FS_IOC_SETFSLABEL | FS_IOC_ENABLE_VERITY => request(Pointer),
    FS_IOC_GET_ENCRYPTION_POLICY => request(edit(12)),
    FS_IOC_GET_ENCRYPTION_POLICY_EX => request(edit(32)),
    FIBMAP => request(edit(4)),
    // Block devices, randomness and namespaces.
    BLKSSZGET | BLKPBSZGET | BLKBSZGET | BLKROGET | BLKIOMIN | BLKIOOPT | BLKALIGNOFF | BLKDISCARDZEROES => request(INT),
    BLKGETSIZE | BLKGETSIZE64 | BLKRAGET | BLKGETDISKSEQ => request(LONG),
    BLKSECTGET | BLKROTATIONAL => request(edit(4)),
    BLKFLSBUF | BLKRRPART | NS_GET_USERNS | NS_GET_PARENT | NS_GET_NSTYPE | SIOCGSKNS => BARE,
    RNDGETENTCNT | NS_GET_OWNER_UID => request(INT),
    PERF_EVENT_IOC_ENABLE | PERF_EVENT_IOC_DISABLE | PERF_EVENT_IOC_REFRESH | PERF_EVENT_IOC_RESET => request(Int),
    PERF_EVENT_IOC_ID => request(LONG),
    USERFAULTFD_IOC_NEW => request(Flags).hidden(ENOTTY, "it would fill pages outside syscalls"),
    SECCOMP_IOCTL_NOTIF_RECV => request(edit_in(Room::Declared)).waits(Wait::UntilReadable),
});

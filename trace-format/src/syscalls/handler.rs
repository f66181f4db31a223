//! What the recorder does about a call.

/// Whether a call can block, which decides what happens to the baton while it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// It cannot wait for another thread. The baton stays, and the kernel writes outputs in place.
    Never,
    /// It usually returns at once. The baton stays, but can be taken away.
    Rarely,
    /// It waits unless the descriptor in the first argument is readable or non-blocking.
    UntilReadable,
    /// It waits unless the descriptor in the first argument is writable or non-blocking.
    UntilWritable,
    /// It is made in order to wait. The baton goes to another thread.
    Always,
}

/// What the recorder does about a call besides logging its result and outputs. The fast path has to
/// know every variant but [`Handler::Slow`], so a new one of those leaves `rrpage` as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handler {
    /// Nothing.
    Plain,
    /// A `futex` operation that wakes other threads.
    Wake,
    /// `wait4` and `waitid`, by which a tracer also learns that a thread has stopped.
    Wait4,
    /// `io_uring_enter`.
    EnterRing,
    /// `io_submit`.
    SubmitAio,
    /// `io_getevents`.
    ReapAio,
    File(FileCall),
    Descriptor(DescriptorCall),
    Memory(MemoryCall),
    Signal(SignalCall),
    Slow(SlowCall),
}

impl Handler {
    /// Whether the call is one of `io_uring` or of native AIO.
    pub fn concerns_ring(self) -> bool {
        matches!(
            self,
            Self::EnterRing | Self::SubmitAio | Self::ReapAio | Self::Slow(SlowCall::Ring)
        )
    }
}

/// Changes a file, which may be mapped, or may be the recorder's stdout or stderr.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileCall {
    /// Changes the contents or size of the file open at argument `fd`.
    Change { fd: u8, change: FileChange },
    /// `open` and its kin with `O_TRUNC`, `creat` and `truncate`: resizes the file at argument
    /// `path`, which is relative to the descriptor at argument `directory` if there is one.
    Resize { directory: Option<u8>, path: u8 },
}

/// Changes the descriptor table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DescriptorCall {
    Close,
    CloseRange,
    /// Returns a copy of the descriptor in the first argument: `dup` and `F_DUPFD`.
    Duplicate,
    /// `dup2` and `dup3`.
    DuplicateOnto,
    Unshare,
}

/// Changes the address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryCall {
    Mmap,
    Munmap,
    /// `mprotect` and `pkey_mprotect`.
    Mprotect,
    Mremap,
    Madvise,
    Brk,
}

/// Changes which signals come, or what they do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SignalCall {
    Sigaction,
    Sigprocmask,
    /// Starts or stops a timer that sends signals.
    SetTimer(TimerSetting),
}

/// A call that always takes ptrace stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlowCall {
    /// Fails without reaching the kernel. With `quiet`, programs expect that and nobody is warned.
    Refuse {
        errno: u32,
        reason: &'static str,
        quiet: bool,
    },
    /// Programs cannot do without it, and no trace can hold it. So the trace ends, and the call runs.
    EndTrace {
        reason: &'static str,
    },
    Shmat,
    Shmdt,
    /// `fork`, `vfork`, `clone` and `clone3`.
    Clone,
    /// `execve` and `execveat`.
    Exec,
    Exit,
    ExitGroup,
    SetTidAddress,
    /// `arch_prctl` that sets the base of FS or GS.
    SetSegmentBase,
    SetName,
    /// Changes a user, a group or the capabilities.
    SetCredentials,
    /// `PR_SET_DUMPABLE` and `PR_GET_DUMPABLE`: a process that is not dumpable cannot be read.
    Dumpable,
    /// Asks or says whether `rdtsc` or `cpuid` faults, which the recorder has set for itself.
    Faulting,
    /// `PR_SET_CHILD_SUBREAPER`: the process would inherit the recorder's own orphans too.
    SetSubreaper,
    /// `setrlimit`, and `prlimit64` with a new limit.
    SetLimit,
    /// Any call that gets or sets `RLIMIT_AS`.
    AddressSpaceLimit,
    /// `mlockall`.
    LockAll,
    GetAffinity,
    SetAffinity,
    Sigreturn,
    RestartSyscall,
    /// `seccomp` and `prctl` calls that install or report on a filter, or on `no_new_privs`.
    Seccomp,
    Ptrace,
    ProcessVmWritev,
    /// It may write anywhere, as an unknown `ioctl` may.
    Undescribed,
    /// It writes a node number beside each `FUTEX2_NUMA` futex that has none.
    FutexNodes,
    /// The priority-inheriting operations of `futex`.
    PiFutex,
    /// `PR_SET_SYSCALL_USER_DISPATCH`.
    UserDispatch,
    PerfEventOpen,
    /// Any other call of `io_uring`, or one of native AIO.
    Ring,
    /// `SIOCETHTOOL`, whose output has a size that its command decides.
    Ethtool,
    /// It writes a file's pages to the disk.
    Flush,
    /// It faults pages in as if they were written to: `mlock` and `MADV_POPULATE_WRITE`.
    Populate,
    /// `personality` with `READ_IMPLIES_EXEC`.
    ReadImpliesExec,
}

/// Where a call gives a timer's next tick. Zero stops the timer. Numbers are argument positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimerSetting {
    Seconds(u8),
    /// An `itimerval` or `itimerspec`, or null for zero.
    Pointer(u8),
    /// The timer is deleted.
    Never,
}

impl TimerSetting {
    /// Whether the call is `timer_settime` or `timer_delete`, whose first argument names the timer.
    pub fn is_of_posix_timer(self) -> bool {
        matches!(self, Self::Pointer(2) | Self::Never)
    }
}

/// Which part of a file a call changes. Numbers are argument positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileChange {
    /// As many bytes as it returns, from the program's memory, at the file's position.
    Write,
    /// The same, at the offset in this argument (the file's position where that is -1).
    WriteAt(u8),
    /// As many bytes as it returns, from another descriptor. The offsets are pointers, maybe null.
    Copy { source: u8, source_offset: Option<u8>, target_offset: Option<u8> },
    /// The range that these arguments give: `fallocate`.
    Range { offset: u8, length: u8 },
    /// Only the size: `ftruncate`.
    Size,
    /// Any part: `FICLONE`.
    Whole,
}

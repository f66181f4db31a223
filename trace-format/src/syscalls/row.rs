//! A row of the syscall table, and the words in which rows are written.

use linux_raw_sys::errno::ENOSYS;
use syscalls::Sysno;

use super::handler::{DescriptorCall, FileCall, MemoryCall, SignalCall, SlowCall};
use super::{Args, FileChange, Handler, Param, Wait};

#[derive(Clone, Copy, Debug)]
pub struct Syscall {
    pub(super) number: Option<Sysno>,
    params: [Param; 6],
    arity: u8,
    /// A bit for each argument that is an output.
    pub(super) outputs: u8,
    /// A bit for each argument that [`super::inputs`] looks at.
    pub(super) inputs: u8,
    /// Whether the kernel may skip some of the bytes that it says it wrote.
    pub(super) leaves_gaps: bool,
    returns_address: bool,
    wait: Wait,
    haste: Haste,
    timeout: Option<Timeout>,
    handler: Handler,
    /// Tried in order. Where no case matches, this row applies.
    choices: &'static [Choice],
}

/// What keeps a call from waiting.
#[derive(Clone, Copy, Debug)]
enum Haste {
    Nothing,
    Flag { arg: u8, flag: u16 },
    ZeroTimeout { arg: u8 },
}

/// The argument that limits a wait which the kernel cannot resume once it has been interrupted.
#[derive(Clone, Copy, Debug)]
pub enum Timeout {
    Milliseconds(u8),
    Timespec(u8),
    /// Three words, of which the last is null or leads to a `timespec`.
    Indirect(u8),
}

/// Other rows, selected by some bits of an argument.
#[derive(Debug)]
pub(super) struct Choice {
    pub arg: u8,
    pub mask: u64,
    pub cases: &'static [Case],
}

/// The row for some values of an argument.
#[derive(Debug)]
pub struct Case {
    pub(super) values: &'static [u32],
    /// The name of each value, followed by a space.
    pub(super) names: &'static str,
    pub row: Syscall,
}

impl Case {
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.names.split_whitespace()
    }
}

impl Choice {
    /// The matching case, and which of its values matched.
    #[inline]
    fn select(&self, args: &Args) -> Option<(&'static Case, usize)> {
        let key = args[usize::from(self.arg)] & self.mask;
        self.cases.iter().find_map(|case| {
            Some((case, case.values.iter().position(|value| u64::from(*value) == key)?))
        })
    }
}

impl Syscall {
    pub fn name(&self) -> &'static str {
        self.number.map_or("unknown", |number| number.name())
    }

    #[inline]
    pub fn arity(&self) -> usize {
        self.arity.into()
    }

    #[inline]
    pub fn params(&self) -> &[Param] {
        &self.params[..self.arity()]
    }

    #[inline]
    pub fn handler(&self) -> Handler {
        self.handler
    }

    #[inline(always)]
    pub fn wait(&self, args: &Args) -> Wait {
        let hurried = match self.haste {
            Haste::Nothing => false,
            Haste::Flag { arg, flag } => args[usize::from(arg)] & u64::from(flag) != 0,
            Haste::ZeroTimeout { arg } => args[usize::from(arg)] as u32 == 0,
        };
        if hurried { Wait::Rarely } else { self.wait }
    }

    /// `None` also where these arguments ask for no wait or an endless one.
    #[inline(always)]
    pub fn timeout(&self, args: &Args) -> Option<Timeout> {
        self.timeout.filter(|timeout| match *timeout {
            Timeout::Milliseconds(arg) => args[usize::from(arg)] as i32 > 0,
            Timeout::Timespec(arg) | Timeout::Indirect(arg) => args[usize::from(arg)] != 0,
        })
    }

    pub fn returns_address(&self) -> bool {
        self.returns_address
    }

    /// The rows that stand in for this one, given certain arguments.
    pub fn cases(&self) -> impl Iterator<Item = &'static Case> + use<> {
        self.choices.iter().flat_map(|choice| choice.cases)
    }

    pub(super) fn command_name(&self, args: &Args) -> Option<&'static str> {
        let (case, index) = self.choices.first()?.select(args)?;
        case.names().nth(index)
    }

    #[inline(always)]
    pub(super) fn resolve(&'static self, args: &Args) -> &'static Self {
        let mut row = self;
        while let Some((case, _)) = row.choices.iter().find_map(|choice| choice.select(args)) {
            row = &case.row;
        }
        row
    }
}

pub(super) const UNKNOWN: Syscall = Syscall {
    number: None,
    params: [Param::Pointer; 6],
    arity: 6,
    outputs: 0,
    inputs: 0,
    leaves_gaps: false,
    returns_address: false,
    wait: Wait::Never,
    haste: Haste::Nothing,
    timeout: None,
    handler: Handler::Slow(SlowCall::Refuse {
        errno: ENOSYS,
        reason: "Backspin does not know it",
        quiet: false,
    }),
    choices: &[],
};

/// A call that [rarely](Wait::Rarely) waits, and needs no handler.
pub(super) const fn call(number: Sysno, params: &[Param]) -> Syscall {
    let mut row = Syscall { number: Some(number), arity: 0, wait: Wait::Rarely, ..UNKNOWN }
        .by(Handler::Plain);
    while (row.arity as usize) < params.len() {
        let param = params[row.arity as usize];
        row.params[row.arity as usize] = param;
        row.outputs |= (matches!(param, Param::Out(_)) as u8) << row.arity;
        let is_input = matches!(param, Param::Text | Param::Texts | Param::Given { .. });
        row.inputs |= (is_input as u8) << row.arity;
        row.arity += 1;
    }
    row
}

/// A call that [never](Wait::Never) waits.
pub(super) const fn instant(number: Sysno, params: &[Param]) -> Syscall {
    call(number, params).waits(Wait::Never)
}

/// A call that is [made to wait](Wait::Always).
pub(super) const fn blocking(number: Sysno, params: &[Param]) -> Syscall {
    call(number, params).waits(Wait::Always)
}

/// A call that waits until its first argument is readable.
pub(super) const fn reading(number: Sysno, params: &[Param]) -> Syscall {
    call(number, params).waits(Wait::UntilReadable)
}

/// A call that writes the program's memory to its first argument, once that is writable.
pub(super) const fn writing(number: Sysno, params: &[Param]) -> Syscall {
    call(number, params).waits(Wait::UntilWritable).changes(0, FileChange::Write)
}

/// A number that Linux reserves, or no longer implements.
pub(super) const fn absent(number: Sysno) -> Syscall {
    call(number, &[]).hidden(ENOSYS, "Linux does not implement it on x86-64")
}

impl Syscall {
    pub(super) const fn waits(self, wait: Wait) -> Self {
        Self { wait, ..self }
    }

    pub(super) const fn unless_flag(self, arg: u8, flag: u32) -> Self {
        assert!(flag <= u16::MAX as u32);
        Self { haste: Haste::Flag { arg, flag: flag as u16 }, ..self }
    }

    pub(super) const fn unless_zero(self, arg: u8) -> Self {
        Self { haste: Haste::ZeroTimeout { arg }, ..self }
    }

    pub(super) const fn within(self, timeout: Timeout) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    pub(super) const fn by(self, handler: Handler) -> Self {
        Self { handler, ..self }
    }

    pub(super) const fn descriptor(self, call: DescriptorCall) -> Self {
        self.by(Handler::Descriptor(call))
    }

    pub(super) const fn memory(self, call: MemoryCall) -> Self {
        self.by(Handler::Memory(call))
    }

    pub(super) const fn signal(self, call: SignalCall) -> Self {
        self.by(Handler::Signal(call))
    }

    pub(super) const fn slow(self, call: SlowCall) -> Self {
        self.by(Handler::Slow(call))
    }

    pub(super) const fn changes(self, fd: u8, change: FileChange) -> Self {
        self.by(Handler::File(FileCall::Change { fd, change }))
    }

    pub(super) const fn with_gaps(self) -> Self {
        Self { leaves_gaps: true, ..self }
    }

    pub(super) const fn giving_address(self) -> Self {
        Self { returns_address: true, ..self }
    }

    /// The table cannot say what it writes, so the recorder finds that out.
    pub(super) const fn undescribed(self) -> Self {
        self.slow(SlowCall::Undescribed)
    }

    /// Fails, with a warning.
    pub(super) const fn refused(self, errno: u32, reason: &'static str) -> Self {
        self.waits(Wait::Never).by(Handler::Slow(SlowCall::Refuse { errno, reason, quiet: false }))
    }

    /// Fails as on a kernel without the feature, which programs are ready for.
    pub(super) const fn hidden(self, errno: u32, reason: &'static str) -> Self {
        self.waits(Wait::Never).by(Handler::Slow(SlowCall::Refuse { errno, reason, quiet: true }))
    }

    /// Ends the trace, and then runs as it does natively.
    pub(super) const fn unrecordable(self, reason: &'static str) -> Self {
        self.slow(SlowCall::EndTrace { reason })
    }

    pub(super) const fn obsolete(self) -> Self {
        self.refused(ENOSYS, "it is obsolete")
    }

    /// Refuses the commands that `choices` lack.
    pub(super) const fn only(self, errno: u32, choices: &'static [Choice]) -> Self {
        self.refused(errno, "Backspin does not know this command").except(choices)
    }

    pub(super) const fn except(self, choices: &'static [Choice]) -> Self {
        Self { choices, ..self }
    }
}

/// A [`Choice`], written like a `match` on the low half of an argument, or on `argument & mask`.
macro_rules! choice {
    ($arg:literal { $($cases:tt)* }) => {
        choice!($arg & (u32::MAX) { $($cases)* })
    };
    ($arg:literal & $mask:tt { $($($value:ident)|+ => $row:expr),+ $(,)? }) => {
        $crate::syscalls::row::Choice {
            arg: $arg,
            mask: $mask as u64,
            cases: &[$($crate::syscalls::Case {
                values: &[$($value),+],
                names: concat!($(stringify!($value), " "),+),
                row: $row,
            }),+],
        }
    };
}
pub(super) use choice;

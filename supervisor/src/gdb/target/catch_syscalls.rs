//! gdb's `catch syscall`.

use gdbstub::target::TargetResult;
use gdbstub::target::ext::catch_syscalls::{CatchSyscalls, SyscallNumbers};

use crate::debugger::Syscalls;
use crate::gdb::session::Session;

impl CatchSyscalls for Session {
    fn enable_catch_syscalls(
        &mut self,
        numbers: Option<SyscallNumbers<'_, u64>>,
    ) -> TargetResult<(), Self> {
        let these =
            |numbers: SyscallNumbers<u64>| Syscalls::These(numbers.map(|it| it as u32).collect());
        self.catching.syscalls = numbers.map_or(Syscalls::All, these);
        Ok(())
    }

    fn disable_catch_syscalls(&mut self) -> TargetResult<(), Self> {
        self.catching.syscalls = Syscalls::None;
        Ok(())
    }
}

//! The name of the executable, for a client that was started without one.

use gdbstub::common::Pid;
use gdbstub::target::TargetResult;
use gdbstub::target::ext::exec_file::ExecFile;

use super::copy_piece;
use crate::gdb::session::Session;

impl ExecFile for Session {
    fn get_exec_file(
        &self,
        _: Option<Pid>,
        offset: u64,
        length: usize,
        buffer: &mut [u8],
    ) -> TargetResult<usize, Self> {
        Ok(copy_piece(&self.executable_name(), offset, length, buffer))
    }
}

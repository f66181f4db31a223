//! The auxiliary vector, as the kernel gave it to the program.

use gdbstub::target::TargetResult;
use gdbstub::target::ext::auxv::Auxv;

use super::copy_piece;
use crate::gdb::session::Session;

impl Auxv for Session {
    fn get_auxv(&self, offset: u64, length: usize, buffer: &mut [u8]) -> TargetResult<usize, Self> {
        Ok(copy_piece(&self.debugger.auxv(), offset, length, buffer))
    }
}

//! The list of loaded libraries.

use gdbstub::target::TargetResult;
use gdbstub::target::ext::libraries::LibrariesSvr4;

use super::copy_piece;
use crate::gdb::session::Session;

impl LibrariesSvr4 for Session {
    fn get_libraries_svr4(
        &self,
        offset: u64,
        length: usize,
        buffer: &mut [u8],
    ) -> TargetResult<usize, Self> {
        Ok(copy_piece(self.library_list.as_ref().ok_or(())?.as_bytes(), offset, length, buffer))
    }
}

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
        let mut list = self.library_list.borrow_mut();
        // The client reads it in pieces, and it is made for the first.
        if offset == 0 {
            *list = self.list_libraries();
        }
        Ok(copy_piece(list.as_ref().ok_or(())?.as_bytes(), offset, length, buffer))
    }
}

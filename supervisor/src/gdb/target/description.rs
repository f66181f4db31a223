//! The target description, which tells a client what registers there are.

use gdbstub::target::TargetResult;
use gdbstub::target::ext::target_description_xml_override::TargetDescriptionXmlOverride;

use super::copy_piece;
use crate::gdb::session::Session;

impl TargetDescriptionXmlOverride for Session {
    fn target_description_xml(
        &self,
        file: &[u8],
        offset: u64,
        length: usize,
        buffer: &mut [u8],
    ) -> TargetResult<usize, Self> {
        let file = String::from_utf8_lossy(file);
        let document = self.register_table.description(&file, self.client.is_gdb).ok_or(())?;
        Ok(copy_piece(document.as_bytes(), offset, length, buffer))
    }
}

//! What the binary is made of.

use object::LittleEndian;
use object::elf::{DT_NEEDED, FileHeader64, PT_INTERP};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};

#[test]
fn the_binary_is_static() {
    let file = std::fs::read(env!("CARGO_BIN_EXE_backspin")).unwrap();
    let header = FileHeader64::<LittleEndian>::parse(&*file).unwrap();
    for segment in header.program_headers(LittleEndian, &*file).unwrap() {
        assert_ne!(segment.p_type(LittleEndian), PT_INTERP);
        let dynamic = segment.dynamic(LittleEndian, &*file).unwrap().unwrap_or_default();
        assert!(dynamic.iter().all(|entry| entry.tag32(LittleEndian) != Some(DT_NEEDED)));
    }
}

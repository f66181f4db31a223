//! The compiled `rrpage`, and the addresses of its `rr_*` labels.
#![allow(dead_code, reason = "some labels are global only so that other assembly can use them")]

use trace_format::Addr;

pub const BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/rrpage.bin"));

include!(concat!(env!("OUT_DIR"), "/symbols.rs"));

const _: () = assert!(ENTRY.0 == rrpage::layout::ENTRY.0, "link.ld and layout.rs disagree");

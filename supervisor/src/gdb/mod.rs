//! The remote protocol, and starting gdb.

use std::ffi::OsString;
use std::process::ExitStatus;

use anyhow::{Result, bail};

use crate::trace::Trace;

pub fn serve(_trace: &Trace, _port: u16) -> Result<()> {
    bail!("the gdb server is not built yet")
}

pub fn launch(_trace: &Trace, _arguments: &[OsString]) -> Result<ExitStatus> {
    bail!("the gdb server is not built yet")
}

//! The session as `gdbstub` sees it. Each file implements one of its extension traits.

mod arch;
mod auxv;
mod base;
mod breakpoints;
mod catch_syscalls;
mod description;
mod exec_file;
mod extended_mode;
mod host_io;
mod libraries;
mod monitor;
mod register_access;
mod resume;
mod reverse;

use gdbstub::target::Target;
use gdbstub::target::ext::base::BaseOps;
use gdbstub::target::ext::{self, target_description_xml_override as xml};

use self::arch::X86_64;
use super::session::Session;

/// Tells `gdbstub` that the session implements the traits behind these methods.
macro_rules! supports {
    ($($method:ident: $operations:ty),* $(,)?) => {
        $(fn $method(&mut self) -> Option<$operations> {
            Some(self)
        })*
    };
}
use supports;

impl Target for Session {
    type Arch = X86_64;
    type Error = anyhow::Error;

    fn base_ops(&mut self) -> BaseOps<'_, X86_64, anyhow::Error> {
        BaseOps::MultiThread(self)
    }

    supports! {
        support_auxv: ext::auxv::AuxvOps<'_, Self>,
        support_breakpoints: ext::breakpoints::BreakpointsOps<'_, Self>,
        support_catch_syscalls: ext::catch_syscalls::CatchSyscallsOps<'_, Self>,
        support_exec_file: ext::exec_file::ExecFileOps<'_, Self>,
        support_extended_mode: ext::extended_mode::ExtendedModeOps<'_, Self>,
        support_host_io: ext::host_io::HostIoOps<'_, Self>,
        support_libraries_svr4: ext::libraries::LibrariesSvr4Ops<'_, Self>,
        support_monitor_cmd: ext::monitor_cmd::MonitorCmdOps<'_, Self>,
        support_target_description_xml_override: xml::TargetDescriptionXmlOverrideOps<'_, Self>,
    }

    fn use_rle(&self) -> bool {
        false
    }
}

/// Copies the piece of a document that a client asks for, and returns the piece's length.
fn copy_piece(document: &[u8], offset: u64, length: usize, buffer: &mut [u8]) -> usize {
    let rest = document.get(offset as usize..).unwrap_or_default();
    // Escaping may double the data, and the reply must still fit a packet.
    let length = rest.len().min(length).min(buffer.len() / 2);
    buffer[..length].copy_from_slice(&rest[..length]);
    length
}

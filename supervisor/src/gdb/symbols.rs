//! The addresses of a few of the program's symbols, which gdb looks up for the server.

use trace_format::Addr;

#[derive(Clone, Copy)]
pub enum Symbol {
    /// glibc's description, for debuggers, of where a link map holds its library's TLS module id.
    TlsModuleField,
    /// The same, of where it holds the offset of a library's TLS from the thread pointer.
    TlsOffsetField,
    /// The same, of where [`Self::LoaderGlobals`] holds the list of TLS modules.
    TlsModulesField,
    LoaderGlobals,
    /// The head of the loader's list of libraries.
    LoaderDebug,
    /// The head of the list of code that a JIT has registered with gdb.
    JitDescriptor,
    /// The function that a JIT calls after it has changed that list.
    JitNotify,
}

/// In the order of [`Symbol`].
const NAMES: [&str; 7] = [
    "_thread_db_link_map_l_tls_modid",
    "_thread_db_link_map_l_tls_offset",
    "_thread_db_rtld_global__dl_tls_dtv_slotinfo_list",
    "_rtld_global",
    "_r_debug",
    "__jit_debug_descriptor",
    "__jit_debug_register_code",
];

#[derive(Clone, Default)]
pub struct Symbols([Option<Addr>; NAMES.len()]);

impl Symbols {
    pub fn address(&self, symbol: Symbol) -> Option<Addr> {
        self.0[symbol as usize]
    }

    /// Notes gdb's answer, and returns the next name to ask for. Any other name starts a new round.
    pub fn learn(&mut self, name: &[u8], address: Option<Addr>) -> Option<&'static str> {
        let Some(index) = NAMES.iter().position(|known| known.as_bytes() == name) else {
            return Some(NAMES[0]);
        };
        self.0[index] = address;
        NAMES.get(index + 1).copied()
    }
}

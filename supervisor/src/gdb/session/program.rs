//! What a client is told of the program: its executable, its libraries and their thread-local data.

use trace_format::{Addr, ThreadId};

use super::Session;
use crate::gdb::files::mapped_libraries;
use crate::gdb::loader::{Library, Loader};
use crate::gdb::symbols::Symbol;
use crate::gdb::tls::Tls;
use crate::gdb::xml;

impl Session {
    pub fn executable_name(&self) -> Vec<u8> {
        self.files.announce_executable(&self.debugger, self.client.is_gdb)
    }

    /// The document from which a client learns the libraries. There is none for a static program.
    pub fn list_libraries(&self) -> Option<String> {
        let (mut link_maps, loader) = (self.link_maps(), Loader(&self.debugger));
        let has_loader = loader.interpreter().is_some()
            || self.inferior.symbols.address(Symbol::LoaderDebug).is_some();
        self.inferior.libraries.replace(has_loader.then(|| fingerprint(&link_maps)));
        if let Some(own) = loader.own_entry().filter(|_| self.client.is_gdb)
            && !link_maps.iter().any(|library| library.dynamic == own.dynamic)
        {
            link_maps.push(own);
        }
        has_loader.then(|| self.describe_libraries(&link_maps))
    }

    /// Whether gdb's list of libraries is out of date.
    pub(super) fn libraries_have_changed(&self) -> bool {
        let is_stale = |shown: &Vec<_>| *shown != fingerprint(&self.link_maps());
        self.client.is_gdb && self.inferior.libraries.borrow().as_ref().is_some_and(is_stale)
    }

    fn link_maps(&self) -> Vec<Library> {
        Loader(&self.debugger).link_maps(self.inferior.symbols.address(Symbol::LoaderDebug))
    }

    /// The executable is usually the first in the list. But where it is the loader, the program that
    /// it runs comes first, and gdb is to read that as a library.
    fn describe_libraries(&self, link_maps: &[Library]) -> String {
        let (executable, is_gdb) = (self.debugger.executable().0, self.client.is_gdb);
        let (mut main, mut elements) = (String::new(), String::new());
        for (library, file) in mapped_libraries(link_maps, &self.debugger) {
            if file.object != executable || !main.is_empty() {
                elements += &format!(
                    r#"<library name="{}" lm="{}" l_addr="{:#x}" l_ld="{}" lmid="{}"/>"#,
                    xml::attribute(&self.files.announce(
                        &file.name,
                        &file.path,
                        file.object,
                        is_gdb
                    )),
                    library.link_map,
                    library.bias,
                    library.dynamic,
                    library.namespace
                );
            } else {
                main = format!(r#" main-lm="{}""#, library.link_map);
            }
        }
        // lldb would take that attribute for the address of a pointer to `r_debug`.
        let main = if is_gdb { &main } else { "" };
        format!(r#"<library-list-svr4 version="1.0"{main}>{elements}</library-list-svr4>"#)
    }

    /// Where a thread keeps the thread-local variables of the file behind a link map.
    pub fn thread_local_block(&self, thread: ThreadId, link_map: Addr) -> Option<Addr> {
        let thread_pointer = Addr(self.debugger.registers(thread).ok()?.fs_base);
        let (loader, symbols) = (Loader(&self.debugger), &self.inferior.symbols);
        Tls { loader, symbols, thread_pointer }.block(link_map)
    }
}

fn fingerprint(link_maps: &[Library]) -> Vec<(Addr, Addr)> {
    link_maps.iter().map(|library| (library.link_map, library.dynamic)).collect()
}

//! What a client is told of the program: its executable, its libraries and their thread-local data.

use trace_format::{Addr, ThreadId};

use super::Session;
use crate::gdb::files::with_objects;
use crate::gdb::loader::Loader;
use crate::gdb::symbols::Symbol;
use crate::gdb::xml;

impl Session {
    pub fn executable_name(&self) -> Vec<u8> {
        let (object, path) = self.debugger.executable();
        self.files.announce(&path, object, self.client.is_gdb)
    }

    /// There is no list where the loader was run as the program. gdb then finds it by a symbol.
    pub fn read_libraries(&mut self) {
        let has_loader = Loader(&mut self.debugger).interpreter().is_some();
        self.library_list = has_loader.then(|| self.list_libraries());
    }

    fn list_libraries(&mut self) -> String {
        let link_maps = Loader(&mut self.debugger).link_maps();
        let mut list = String::from(r#"<library-list-svr4 version="1.0""#);
        // lldb would take this for the address of a pointer to `r_debug`.
        if let Some(executable) = link_maps.first().filter(|_| self.client.is_gdb) {
            list += &format!(r#" main-lm="{}""#, executable.link_map);
        }
        list += ">";
        let libraries = link_maps.get(1..).unwrap_or_default();
        for (library, object) in with_objects(libraries, &mut self.debugger) {
            let name = self.files.announce(&library.name, object, self.client.is_gdb);
            list += &format!(
                r#"<library name="{}" lm="{}" l_addr="{:#x}" l_ld="{}" lmid="{}"/>"#,
                xml::attribute(&name),
                library.link_map,
                library.bias,
                library.dynamic,
                library.namespace
            );
        }
        list + "</library-list-svr4>"
    }

    /// Where a thread keeps the thread-local variables of the file behind a link map.
    pub fn thread_local_block(&mut self, thread: ThreadId, link_map: Addr) -> Option<Addr> {
        let pointer = Addr(self.debugger.registers(thread).ok()?.fs_base);
        let mut loader = Loader(&mut self.debugger);
        match loader.link_maps().first() {
            _ if pointer.is_null() => None,
            Some(executable) if executable.link_map != link_map => {
                loader.library_tls(pointer, link_map, self.symbols.address(Symbol::TlsModuleField)?)
            }
            _ => loader.executable_tls(pointer),
        }
    }
}

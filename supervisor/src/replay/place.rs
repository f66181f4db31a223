//! Says where in the program a thread is, for the report of a divergence.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rrpage::layout::ENTRY;
use trace_format::{Addr, Registers};

use super::address_space::AddressSpace;
use super::objects::Objects;
use super::thread::ReplayedThread;
use crate::debug_info::tables::{Known, RIP};
use crate::debug_info::{Library, Location, Module};
use crate::procfs::maps;
use crate::trace::Trace;

const MOST_CALLS: usize = 8;

/// The calls that the thread is in, innermost first, each as in `0x5500 in save (/src/a.c:12)`. They
/// end where there is no unwind table.
pub fn backtrace(
    (thread, space): (&ReplayedThread, &AddressSpace),
    objects: &Objects,
    trace: &Trace,
) -> Vec<String> {
    let Registers { rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, rip, .. } = thread.registers;
    let Registers { r8, r9, r10, r11, r12, r13, r14, r15, .. } = thread.registers;
    let ip = space.patches().origin(Addr(if rip == ENTRY.0 { rcx } else { rip })).0;
    let mut known: Known =
        [rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15, ip]
            .map(Some);

    let task = space.host_to_read().task();
    let (mappings, library) = (maps::read(task).unwrap_or_default(), Library::new(trace).ok());
    let read = |address| task.read_value(Addr(address)).ok();
    let (mut modules, mut lines, mut follows_call) = (HashMap::new(), Vec::new(), false);
    while let Some(ip) = known[RIP].map(Addr).filter(|_| lines.len() < MOST_CALLS) {
        let within = ip - u64::from(follows_call);
        let found = library.as_ref().and_then(|library| {
            let mapping = mappings.iter().find(|it| it.range.contains(within))?;
            let id = objects.stored_as(&mapping.name)?;
            let load = || Module::load(library, id, OsStr::from_bytes(&objects.path(id)?).into());
            let module = modules.entry(id).or_insert_with(load).as_ref()?;
            let address = module.address_at(mapping.offset + (within - mapping.range.start))?;
            let location = module.locate(library, address).pop()?;
            let is_main = location.function.as_deref() == Some("main");
            let caller = module.tables.caller(address, &known, &read).filter(|_| !is_main);
            Some((describe(module, location), caller))
        });
        let (place, caller) = found.unwrap_or_default();
        lines.push(format!("{ip}{place}"));
        let Some(caller) = caller else { break };
        (known, follows_call) = (caller.registers, !caller.was_interrupted);
    }
    lines
}

fn describe(module: &Module, Location { function, file, line }: Location) -> String {
    let source = file.zip(line).map(|(file, line)| format!("{file}:{line}"));
    let source = source.unwrap_or_else(|| module.path.display().to_string());
    format!("{} ({source})", function.map(|name| format!(" in {name}")).unwrap_or_default())
}

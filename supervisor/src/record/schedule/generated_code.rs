//! A `cpuid` traps only where the recorder has found it in a file. Anywhere else it answers for the
//! core that it runs on, so an address space that may hold other code stays on one core, and the
//! trace says which.

use std::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{MAP_ANONYMOUS, MAP_PRIVATE, MAP_TYPE, PROT_EXEC};
use trace_format::Event;
use trace_format::syscalls::{Args, Handler};

use crate::cpu::core_identity;
use crate::record::model::Thread;
use crate::record::recorder::Recorder;

impl Recorder {
    /// After an `mmap` or an `mprotect`.
    pub fn note_protection(&mut self, thread: &mut Thread, handler: Handler, args: &Args) {
        let maps_private_file =
            handler == Handler::Mmap && args[3] as u32 & (MAP_TYPE | MAP_ANONYMOUS) == MAP_PRIVATE;
        if args[2] as u32 & PROT_EXEC != 0 && !maps_private_file {
            self.bind_to_core(thread);
        }
    }

    /// For a thread whose address space runs no code meanwhile.
    pub fn bind_to_core(&mut self, thread: &mut Thread) {
        if thread.space.slot.generates_code.swap(true, Relaxed) {
            return;
        }
        self.pin_group(thread);
        let core = thread.group.core.get();
        thread.space.bound_core.set(core);
        match core.and_then(|core| Some((core as u32, core_identity(core)?))) {
            Some((core, identity)) => {
                self.journal.log(thread, &Event::BindToCore { core, identity })
            }
            None => self.journal.warn(
                "cannot keep generated code on one core; if it runs cpuid, replay may diverge"
                    .into(),
            ),
        }
    }
}

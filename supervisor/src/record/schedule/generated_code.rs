//! The recorder replaces each `cpuid` that it finds in a file. In an address space that may hold other
//! code, it has the CPU trap them all. That slows down context switches, so other spaces go without.
//!
//! Where the CPU cannot, such a `cpuid` answers for the core that it runs on. The space then stays on
//! one core, and the trace says which.

use std::io;
use std::rc::Rc;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use linux_raw_sys::general::{MAP_ANONYMOUS, MAP_PRIVATE, MAP_TYPE, PROT_EXEC};
use syscalls::Sysno;
use trace_format::Event;
use trace_format::syscalls::{Args, Handler};

use crate::cpu::core_identity;
use crate::record::model::{Space, Thread, UNMOVED};
use crate::record::recorder::Recorder;
use crate::sys::cpu::{ARCH_SET_CPUID, probe_cpuid_faulting};

static CPUID_CAN_FAULT: LazyLock<bool> = LazyLock::new(|| probe_cpuid_faulting().is_ok());

impl Recorder {
    /// After an `mmap` or an `mprotect`.
    pub fn note_protection(&mut self, thread: &mut Thread, handler: Handler, args: &Args) {
        let maps_private_file =
            handler == Handler::Mmap && args[3] as u32 & (MAP_TYPE | MAP_ANONYMOUS) == MAP_PRIVATE;
        if args[2] as u32 & PROT_EXEC != 0 && !maps_private_file {
            self.expect_generated_code(thread);
        }
    }

    /// For a thread whose address space runs no code meanwhile.
    pub fn expect_generated_code(&mut self, thread: &mut Thread) {
        if thread.space.slot.generates_code.swap(true, Relaxed) {
            return;
        }
        if !*CPUID_CAN_FAULT {
            return self.bind_to_core(thread);
        }
        // The setting is a thread's own, so each has to pass through the supervisor's hands.
        let siblings = self.threads.values().filter(|it| Rc::ptr_eq(&it.space, &thread.space));
        siblings.for_each(|sibling| sibling.slot.needs_help.store(true, SeqCst));
    }

    fn bind_to_core(&mut self, thread: &mut Thread) {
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

impl Space {
    pub fn may_hold_generated_code(&self) -> bool {
        self.slot.generates_code.load(Relaxed)
    }
}

impl Thread {
    /// While this holds, its calls take the slow path, where it comes to rest.
    pub fn lacks_cpuid_faulting(&self) -> bool {
        !self.cpuid_faults && self.space.may_hold_generated_code() && *CPUID_CAN_FAULT
    }

    /// For a thread at rest, before it goes on.
    pub fn make_cpuid_fault_if_needed(&mut self) -> io::Result<()> {
        // An interrupted call is still the kernel's. Its restart or its signal's handler comes next.
        if self.lacks_cpuid_faulting() && self.task.registers()?.orig_rax == UNMOVED {
            self.task.inject(Sysno::arch_prctl, &[ARCH_SET_CPUID, 0])?;
            self.cpuid_faults = true;
            self.slot.needs_help.store(false, SeqCst);
        }
        Ok(())
    }
}

//! The program's own seccomp filters, once the trace has ended.
//!
//! The kernel goes on enforcing them. Two things are left to do: a call that they hand to a tracer must
//! not simply be resumed, and a new filter needs the prefix, since some calls are still of our making.

use std::io;
use std::mem::offset_of;

use linux_raw_sys::general::{__NR_exit, __NR_prctl, __NR_seccomp};
use rrpage::layout::IMAGE;
use seccomp_filter::{IMAGE_FLAGS, IMAGE_PROTECTION};
use syscalls::Sysno;
use trace_format::{Addr, Registers};
use zerocopy::{FromZeros, IntoBytes};

use crate::record::seccomp::{self, Encoded, Request, Trapped};
use crate::record::trapping::has_inherited_filter;
use crate::tracee::{Memory, Signal, Stopped, Task, image};

/// Keeps the call of a seccomp stop from running, for this reason.
pub fn refuse(stopped: &Stopped, why: Trapped) -> io::Result<()> {
    stopped.skip_syscall()?;
    if why != Trapped::NotStrict {
        return Ok(());
    }
    // Strict mode ends only the thread.
    let registers = stopped.registers()?;
    if stopped.status_masks(["Threads"])? == [1] || registers.rcx != registers.rip {
        return stopped.send(Signal::SIGKILL);
    }
    stopped.set_registers(&Registers { orig_rax: __NR_exit.into(), rdi: 0, ..registers })
}

/// What the x86-64 call of a seccomp stop asks seccomp for.
pub fn request(stopped: &Stopped) -> io::Result<Option<Request>> {
    let number = stopped.user_word(offset_of!(Registers, orig_rax))? as u32;
    if ![__NR_seccomp, __NR_prctl].contains(&number) {
        return Ok(None);
    }
    Ok(Request::of(number, stopped.registers()?.syscall_args()))
}

/// Makes that call for the task. What cannot be read or has no room for the prefix is left to the
/// kernel, which then rejects it or installs it as it is.
pub fn install(stopped: &mut Stopped, memory: &Memory, request: Request) -> io::Result<()> {
    let entered = stopped.registers()?;
    let (flags, filter) = match request {
        Request::Strict if has_inherited_filter() || count_filters(stopped.task()) > Some(1) => {
            return Ok(());
        }
        Request::Strict => (0, None),
        Request::Filter(flags, address) => match read_filter(memory, address) {
            Some(filter) => (flags, Some(filter)),
            None => return Ok(()),
        },
    };
    let mut start = [0; 64];
    let is_mapped = memory.peek(IMAGE.start, &mut start) != 0;
    if is_mapped && !image::BYTES.starts_with(&start) {
        return Ok(());
    }
    let mut result = if is_mapped { 0 } else { map_image(stopped, memory)? };
    if result >= 0 {
        let filter = filter.map_or_else(|| seccomp::strict_filter(stopped), Ok)?;
        result = seccomp::install(stopped, memory, flags, &filter)?;
    }
    stopped.set_registers(&Registers { rax: result as u64, ..entered.normalized() })
}

pub fn may_have_own_filter(task: Task) -> bool {
    count_filters(task) != Some(1)
}

/// The recorder's is one of them. Linux tells from 5.9 on.
fn count_filters(task: Task) -> Option<u64> {
    task.status_masks(["Seccomp_filters"]).ok().map(|[count]| count)
}

fn read_filter(memory: &Memory, address: Addr) -> Option<Vec<Encoded>> {
    let read = |at, into: &mut [u8]| (memory.peek(at, into) == into.len()).then_some(());
    let mut header = [0u64; 2];
    read(address, header.as_mut_bytes())?;
    let mut filter = vec![Encoded::new_zeroed(); (header[0] as u16).into()];
    read(Addr(header[1]), filter.as_mut_bytes())?;
    (!filter.is_empty() && seccomp::fits(&filter)).then_some(filter)
}

/// For a program that was started after the trace had ended. Gives the result of the `mmap`.
fn map_image(stopped: &mut Stopped, memory: &Memory) -> io::Result<i64> {
    let args = [IMAGE.start.0, IMAGE.length, IMAGE_PROTECTION.into(), IMAGE_FLAGS.into(), 0, 0];
    let result = stopped.run_instead(Sysno::mmap, args)?;
    if result >= 0 {
        memory.poke(IMAGE.start, image::BYTES)?;
    }
    Ok(result)
}

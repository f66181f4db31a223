//! Reads the arguments of a few syscalls from the program's memory, as the replay passes them.
//!
//! A trace holds what the kernel gave the program, and not what the program gave the kernel. Two
//! such things matter to a debugger: which signals the program ignores, and the names that threads
//! get through `/proc`, as from `pthread_setname_np`. The calls that set them are played alone, and
//! what they say is kept with the replay's threads, so that checkpoints hold it. So is the number of a
//! call that the kernel restarts, which its result replaces.

use std::io;

use anyhow::Result;
use linux_raw_sys::auxvec::AT_EXECFN;
use linux_raw_sys::general::{O_ACCMODE, O_DIRECTORY, O_EXCL, O_RDONLY};
use syscalls::Sysno;
use trace_format::{Addr, Call, Event, Registers};

use super::catches::{asks_for_restart, call_in_progress};
use super::inspect::{auxiliary_value, read_memory};
use crate::replay::{Observer, Played, Replayer, ThreadNaming};
use crate::tracee::{Signal, Stop, Stopped, Task, Waited};

const IGNORED_BY_DEFAULT: [Signal; 4] =
    [Signal::SIGCHLD, Signal::SIGCONT, Signal::SIGURG, Signal::SIGWINCH];
const SIG_DFL: u64 = 0;
const SIG_IGN: u64 = 1;

/// `/proc/PID/task/TID/comm` fits.
const LONGEST_PATH: usize = 48;

const OPEN: u32 = Sysno::open as u32;
const OPENAT: u32 = Sysno::openat as u32;
const WRITE: u32 = Sysno::write as u32;
const CLOSE: u32 = Sysno::close as u32;
const SIGACTION: u32 = Sysno::rt_sigaction as u32;

/// Like [`Replayer::play`], and it reads the arguments of a call that it plays.
pub fn play(replayer: &mut Replayer, observer: &mut impl Observer) -> Result<Played> {
    let Some(entry) = replayer.peek()? else { return Ok(Played::Events) };
    let (event, is_naming) = (entry.event(), replayer.processes().naming().is_some());
    let is_alone = are_wanted(&event, is_naming);
    match event {
        Event::Return(result) if asks_for_restart(result) => {
            let number = call_in_progress(replayer.processes().current()?.0);
            replayer.set_restarted_call(Some(number))?;
        }
        Event::Signal { .. } => replayer.set_restarted_call(None)?,
        _ => {}
    }
    let played = replayer.play(&mut Reader { observer, is_naming, is_alone })?;
    if played == Played::Events {
        read(replayer, &event)?;
    }
    Ok(played)
}

/// Adds to another observer that a call whose arguments are wanted is played alone.
struct Reader<'a, O> {
    observer: &'a mut O,
    is_naming: bool,
    is_alone: bool,
}

impl<O: Observer> Observer for Reader<'_, O> {
    fn may_batch(&self, index: u64, event: &Event) -> bool {
        !self.is_alone
            && !are_wanted(event, self.is_naming)
            && self.observer.may_batch(index, event)
    }

    fn wait(&mut self, task: Task) -> io::Result<Waited> {
        self.observer.wait(task)
    }

    fn claims(&mut self, task: &Stopped, stop: Stop, at: &mut Registers) -> io::Result<bool> {
        self.observer.claims(task, stop, at)
    }
}

#[inline]
fn are_wanted(event: &Event, is_naming: bool) -> bool {
    let Event::Enter(Call { number, args, .. }) = event else {
        return matches!(event, Event::Return(result) if asks_for_restart(*result));
    };
    match (*number, &args[..]) {
        (SIGACTION, [_, action, ..]) => *action != 0,
        (OPEN, [_, flags, ..]) | (OPENAT, [_, _, flags, ..]) => {
            *flags as u32 & O_ACCMODE != O_RDONLY && *flags as u32 & (O_EXCL | O_DIRECTORY) == 0
        }
        (WRITE | CLOSE, _) => is_naming,
        _ => false,
    }
}

/// To be called with an event that has just been played alone.
pub fn read(replayer: &mut Replayer, event: &Event) -> Result<()> {
    let is_wanted = are_wanted(event, replayer.processes().naming().is_some());
    let (number, args) = match event {
        Event::Enter(Call { number, args, .. }) if is_wanted => (number, args),
        Event::SetRegisters { .. } => return note_new_program(replayer),
        _ => return Ok(()),
    };
    let (id, (thread, _)) = (replayer.processes().current_id(), replayer.processes().current()?);
    let (process, pid, tid) = (thread.process.id, thread.process.pid, thread.tid);
    let naming = replayer.processes().naming().filter(|naming| naming.writer == id);
    match (*number, &args[..]) {
        (SIGACTION, &[signal @ 1..=64, action, ..]) => {
            let (signal, handler) = (Signal(signal as u8), bytes_at(replayer, action, 8)?);
            let is_ignored = handler == SIG_IGN.to_le_bytes()
                || handler == SIG_DFL.to_le_bytes() && IGNORED_BY_DEFAULT.contains(&signal);
            replayer.set_ignored(process, signal, is_ignored);
        }
        (OPEN, &[path, ..]) | (OPENAT, &[_, path, ..]) => {
            if let Some(tid) = thread_named_by(&string_at(replayer, path, LONGEST_PATH)?, pid, tid)
            {
                replayer.set_naming(Some(ThreadNaming { writer: id, tid }));
            }
        }
        // The C library writes the name, or gives up and closes the file, before any other call.
        (WRITE, &[_, start, length]) if let Some(naming) = naming => {
            let name = string_at(replayer, start, length.min(16) as usize)?;
            replayer.rename_tid(naming.tid, &name);
            replayer.set_naming(None);
        }
        (CLOSE, _) if naming.is_some() => replayer.set_naming(None),
        _ => {}
    }
    Ok(())
}

/// Names the thread that has just started a program as the kernel does: after the path that it gave
/// to `exec`, which may be that of a link or a script. The old program's handlers are gone too.
fn note_new_program(replayer: &mut Replayer) -> Result<()> {
    let (thread, _) = replayer.processes().current()?;
    // Only a thread that has just started a program has reached no stop, and has no event number.
    let path = auxiliary_value(&thread.process.auxv, AT_EXECFN).filter(|_| thread.last_event == 0);
    let Some(path) = path else { return Ok(()) };
    let (process, tid, path) = (thread.process.id, thread.tid, string_at(replayer, path, 4096)?);
    IGNORED_BY_DEFAULT.into_iter().for_each(|signal| replayer.set_ignored(process, signal, true));
    if !path.is_empty() && !path.starts_with(b"/dev/fd/") {
        let name = path.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
        replayer.rename_tid(tid, name);
    }
    Ok(())
}

/// The thread whose `comm` a path is, for a caller with these ids.
fn thread_named_by(path: &[u8], pid: i32, tid: i32) -> Option<i32> {
    let owner = str::from_utf8(path).ok()?.strip_prefix("/proc/")?.strip_suffix("/comm")?;
    match owner.rsplit('/').next()? {
        "self" => Some(pid),
        "thread-self" => Some(tid),
        number => number.parse().ok(),
    }
}

fn bytes_at(replayer: &Replayer, start: u64, most: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; most];
    let length = read_memory(replayer.processes().current()?.1, Addr(start), &mut bytes);
    bytes.truncate(length);
    Ok(bytes)
}

fn string_at(replayer: &Replayer, start: u64, most: usize) -> Result<Vec<u8>> {
    Ok(bytes_at(replayer, start, most)?.into_iter().take_while(|byte| *byte != 0).collect())
}

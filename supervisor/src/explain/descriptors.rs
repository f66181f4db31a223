//! What a descriptor led to, and who sent the bytes that came out of a pipe.

use std::collections::{BTreeSet, HashMap};
use std::ops::ControlFlow;

use anyhow::Result;
use linux_raw_sys::general::{F_DUPFD, F_DUPFD_CLOEXEC};
use linux_raw_sys::net::MSG_PEEK;
use syscalls::Sysno;
use trace_format::syscalls::{Param, describe};
use trace_format::{Addr, Event, ProcessId};

use super::navigator::Navigator;
use super::place::Place;
use super::report::Input;
use super::survey::{Called, Mark};

const LONGEST_PATH: usize = 4096;

#[derive(Clone, Copy)]
enum Channel {
    Inherited(&'static str),
    Opened(Called),
    /// One end of a pipe or of a pair of sockets.
    End(Called, usize),
}

/// Each process's descriptors, as far as the trace shows how they came to be.
struct Tables(HashMap<ProcessId, HashMap<i32, Channel>>);

impl Tables {
    fn new() -> Self {
        let standard = ["the standard input", "the standard output", "the standard error"];
        Self([(ProcessId(1), (0..).zip(standard.map(Channel::Inherited)).collect())].into())
    }

    fn get(&self, call: &Called, argument: usize) -> Option<Channel> {
        self.0.get(&call.mark.process)?.get(&(call.args[argument] as i32)).copied()
    }

    fn follow(&mut self, event: &Event, mark: Mark, call: Option<&Called>) {
        use Sysno::*;
        if let Event::Spawn(spawn) = event
            && spawn.process != mark.process
        {
            self.0.insert(spawn.process, self.0.get(&mark.process).cloned().unwrap_or_default());
        }
        if let Event::Completion(done) = event {
            return self.follow(
                &Event::Return(done.result),
                mark,
                Some(&Called::of_request(done, mark)),
            );
        }
        let Some((call, sysno)) = call.and_then(|call| Some((*call, call.sysno()?))) else {
            return;
        };
        let (first, table) = (call.args[0] as i32, self.0.entry(mark.process).or_default());
        match (event, sysno) {
            (Event::Write { bytes, .. }, pipe | pipe2 | socketpair) => {
                for (end, number) in bytes.0.as_chunks().0.iter().take(2).enumerate() {
                    table.insert(i32::from_ne_bytes(*number), Channel::End(call, end));
                }
            }
            (Event::Return(_), close) => drop(table.remove(&first)),
            (Event::Return(0), close_range) if call.args[2] == 0 => {
                table.retain(|number, _| {
                    !(first as u32..=call.args[1] as u32).contains(&(*number as u32))
                });
            }
            (&Event::Return(result @ 0..), _) => {
                let is_copy = matches!(sysno, dup | dup2 | dup3)
                    || sysno == fcntl
                        && [F_DUPFD, F_DUPFD_CLOEXEC].contains(&(call.args[1] as u32));
                let is_new =
                    matches!(sysno, open | openat | openat2 | creat | socket | accept | accept4)
                        || matches!(
                            sysno,
                            memfd_create | eventfd | eventfd2 | timerfd_create | signalfd4
                        )
                        || matches!(
                            sysno,
                            epoll_create | epoll_create1 | inotify_init1 | pidfd_open
                        );
                match table.get(&first).copied() {
                    _ if is_new => drop(table.insert(result as i32, Channel::Opened(call))),
                    Some(channel) if is_copy => drop(table.insert(result as i32, channel)),
                    None if is_copy => drop(table.remove(&(result as i32))),
                    _ => {}
                }
            }
            _ => {}
        }
    }
}

/// The channel that a call's first argument named when the call was made.
fn channel_of(nav: &mut Navigator, call: &Called) -> Result<Option<Channel>> {
    let mut tables = Tables::new();
    nav.walk(&mut |event, mark, current| {
        tables.follow(event, mark, current);
        if mark.index < call.mark.index {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        }
    })?;
    Ok(tables.get(call, 0))
}

/// Names a call and what it reads. To learn a file's name, it goes to where that was opened.
pub fn describe_input(nav: &mut Navigator, call: &Called) -> Result<Input> {
    let takes_descriptor = describe(call.number, &call.args).params().first() == Some(&Param::Fd);
    let descriptor = Some(call.args[0] as i32).filter(|number| takes_descriptor && *number >= 0);
    let channel = if descriptor.is_some() { channel_of(nav, call)? } else { None };
    let source = match channel {
        None => path_in(nav, call)?,
        Some(Channel::Inherited(name)) => Some(name.into()),
        Some(Channel::Opened(opener) | Channel::End(opener, _)) => {
            let event = opener.mark.event;
            let made = || format!("what {} made at event {event}", opener.name());
            Some(path_in(nav, &opener)?.unwrap_or_else(made))
        }
    };
    Ok(Input { syscall: call.name().into(), descriptor, source })
}

fn path_in(nav: &mut Navigator, call: &Called) -> Result<Option<String>> {
    let params = describe(call.number, &call.args).params();
    let Some(argument) = params.iter().position(|param| *param == Param::Text) else {
        return Ok(None);
    };
    let mut kept = None;
    nav.walk(&mut |event, mark, _| {
        if let (Event::Completion(done), true) = (event, mark.index == call.mark.index) {
            kept = Some(String::from_utf8_lossy(done.name.0).into());
        }
        if mark.index < call.mark.index {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        }
    })?;
    if kept.is_some() {
        return Ok(kept);
    }
    let here = nav.spot()?;
    nav.visit(call.mark)?;
    let bytes = nav.read_bytes(Addr(call.args[argument]), LONGEST_PATH);
    nav.return_to(&here)?;
    Ok(bytes.split(|byte| *byte == 0).next().map(|path| String::from_utf8_lossy(path).into()))
}

/// If `input` took the bytes at `place` from a pipe to which one recorded process wrote, goes to the
/// call that sent them, and returns their place there. Otherwise it moves nothing.
pub fn go_to_sender(
    nav: &mut Navigator,
    input: &Called,
    place: Place,
    value: u64,
) -> Result<Option<Place>> {
    use Sysno::*;
    let (Some(span), Some(read | recvfrom)) = (place.span(), input.sysno()) else {
        return Ok(None);
    };
    let Some(Channel::End(pipe_call, end)) = channel_of(nav, input)? else { return Ok(None) };
    let (mut tables, mut sends, mut senders) = (Tables::new(), Vec::new(), BTreeSet::new());
    let (mut received, mut offset, mut is_countable) = (0, None, true);
    nav.walk(&mut |event, mark, call| {
        tables.follow(event, mark, call);
        let (&Event::Return(length @ 1..), Some(call)) = (event, call) else { return ControlFlow::Continue(()) };
        let is_at = |argument, wanted| {
            matches!(tables.get(call, argument),
                Some(Channel::End(maker, end)) if maker.mark.index == pipe_call.mark.index && end == wanted)
        };
        match call.sysno() {
            _ if call.mark.index == input.mark.index => offset = Some(received + (span.start - Addr(input.args[1]))),
            Some(recvfrom) if call.args[3] as u32 & MSG_PEEK != 0 => {}
            Some(read | readv | recvfrom | recvmsg) if is_at(0, end) => received += length as u64,
            Some(write | writev | sendto | sendmsg) if is_at(0, 1 - end) => {
                let start = sends.last().map_or(0, |(_, _, end)| *end);
                sends.push((*call, start, start + length as u64));
                senders.insert(mark.process);
            }
            Some(splice | tee | vmsplice | sendfile | sendmmsg | recvmmsg) => {
                is_countable &= !(0..3).any(|argument| is_at(argument, 0) || is_at(argument, 1));
            }
            _ => {}
        }
        // The trace may have a read's result before that of the write which it saw.
        let is_covered = offset.zip(sends.last()).is_some_and(|(offset, (_, _, end))| offset < *end);
        if is_covered { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    let offset = offset.filter(|_| is_countable && senders.len() == 1);
    let send = offset.and_then(|offset| {
        let (call, start, _) = sends
            .iter()
            .find(|(_, start, end)| *start <= offset && offset + span.length <= *end)?;
        matches!(call.sysno(), Some(write | sendto))
            .then(|| (call, Addr(call.args[1]) + (offset - start)))
    });
    let Some((call, address)) = send else { return Ok(None) };
    let (here, sent) = (nav.spot()?, Place::memory(address, place.size));
    nav.visit(call.mark)?;
    if nav.read(sent)? == Some(value) {
        return Ok(Some(sent));
    }
    nav.return_to(&here).map(|()| None)
}

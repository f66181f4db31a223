//! Which events `dump` shows.

use std::ops::RangeInclusive;

use syscalls::Sysno;

use crate::trace::Context;

/// An event must pass each of the lists that is not empty.
#[derive(Default, clap::Args)]
pub struct Filter {
    /// Show only these events, such as 52, 100-200 or 100-
    #[arg(value_name = "RANGE", value_parser = range)]
    pub ranges: Vec<RangeInclusive<u64>>,
    /// Show only these processes
    #[arg(short, long, value_name = "PID", value_delimiter = ',')]
    pid: Vec<i32>,
    /// Show only these threads
    #[arg(short, long, value_name = "TID", value_delimiter = ',')]
    tid: Vec<i32>,
    /// Show only these syscalls, by name or number
    #[arg(short, long, value_name = "NAME", value_delimiter = ',', value_parser = syscall)]
    syscall: Vec<u32>,
}

impl Filter {
    /// Whether the event that `context` has just passed is shown.
    pub fn admits(&self, context: &Context) -> bool {
        fn allows<T: PartialEq>(list: &[T], value: Option<T>) -> bool {
            list.is_empty() || value.is_some_and(|value| list.contains(&value))
        }
        let thread = &context.thread;
        (self.ranges.is_empty() || self.ranges.iter().any(|it| it.contains(&context.stops)))
            && allows(&self.pid, thread.ids.map(|ids| ids.pid))
            && allows(&self.tid, thread.ids.map(|ids| ids.tid))
            && allows(&self.syscall, thread.call.as_ref().map(|(call, _)| call.number))
    }

    /// The number of the last stop that can be shown.
    pub fn last(&self) -> u64 {
        self.ranges.iter().map(|range| *range.end()).max().unwrap_or(u64::MAX)
    }
}

pub fn range(text: &str) -> Result<RangeInclusive<u64>, &'static str> {
    let (first, last) = text.split_once("..").or(text.split_once('-')).unwrap_or((text, text));
    let number = |text: &str, open| if text.is_empty() { Some(open) } else { text.parse().ok() };
    let range = number(first, 0).zip(number(last, u64::MAX)).map(|(first, last)| first..=last);
    range
        .filter(|range| !range.is_empty() && text.contains(|it: char| it.is_ascii_digit()))
        .ok_or("give an event's number, or a range such as 100-200 or 100-")
}

fn syscall(name: &str) -> Result<u32, &'static str> {
    let number = name.parse().ok().or(name.parse::<Sysno>().ok().map(|it| it.id() as u32));
    number.ok_or("give the kernel's name for a syscall, such as openat, or its number")
}

//! Words a report, a finding at a time, as text that can neither break a line nor command a terminal.

use std::fmt::Write;

use super::report::{
    BadValue, Block, BlockEventKind, Failure, FailureKind, Finding, Frame, Hex, Input, Link,
    LinkKind, Problem, Role, Site, Wait, WaitKind,
};

pub const NO_FAILURE: &str =
    "There is no failure to explain: no fault, abort, hang or failing exit.";

const FAILURE_FRAMES: usize = 16;
const WAIT_FRAMES: usize = 8;
const CALLERS: usize = 3;

/// Remembers what has been said, so that only another process than the first is named.
pub struct Prose<'a> {
    /// Gives the command that opens the replay at a site.
    command_for: Option<&'a dyn Fn(&Site) -> String>,
    first_pid: Option<i32>,
}

/// Recorded text, with whatever is not printable escaped.
pub fn clean(text: &str) -> String {
    let is_invisible = |it: char| {
        it.is_control() || matches!(it, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    let mut cleaned = String::new();
    for letter in text.chars() {
        match letter {
            '\t' => cleaned.push_str("    "),
            _ if is_invisible(letter) => cleaned.extend(letter.escape_default()),
            _ => cleaned.push(letter),
        }
    }
    cleaned
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// A function and its line, or else a symbol and an offset.
pub fn place_of(frame: &Frame) -> String {
    let module = frame.module.as_deref().map(base_name);
    match (&frame.function, frame.file.as_deref().zip(frame.line), module.zip(frame.offset)) {
        (function, Some((file, line)), _) => {
            format!("{}  {}:{line}", function.as_deref().unwrap_or("?"), base_name(file))
        }
        (Some(function), None, Some((module, offset))) => {
            format!("{function}+{offset:#x}  {module}")
        }
        (None, None, Some((module, offset))) => format!("{module}+{offset:#x}"),
        _ => frame.address.to_string(),
    }
}

fn frame_line(frame: &Frame) -> String {
    let inlined = if frame.inlined { "  (inlined)" } else { "" };
    let source = frame.source.as_ref().map(|source| format!("    {source}"));
    format!("{}{inlined}{}", place_of(frame), source.unwrap_or_default())
}

fn memory(address: Hex, symbol: Option<&String>) -> String {
    symbol.map_or(address.to_string(), |symbol| format!("{symbol} ({address})"))
}

pub fn thread_of(site: &Site) -> String {
    format!("thread {} ({})", site.thread, site.thread_name)
}

pub fn headline(failure: &Failure) -> String {
    let what = match (failure.kind, &failure.signal, failure.exit_status) {
        (FailureKind::Panic, ..) => "A panic".into(),
        (FailureKind::Hang, ..) => "A hang".into(),
        (_, Some(signal), _) => signal.clone(),
        (_, None, status) => format!("An exit with status {}", status.unwrap_or(0)),
    };
    let description = failure.description.as_ref().map(|it| format!(": {it}")).unwrap_or_default();
    format!("{what} in {}, event {}{description}", thread_of(&failure.site), failure.site.event)
}

pub fn introduction(bad: &BadValue) -> String {
    let (place, value) = (&bad.place, bad.value.unwrap_or(Hex(0)));
    let used = bad.used.as_ref().map(place_of).unwrap_or_default().replace("  ", " at ");
    match bad.role {
        Role::Pointer if value.0 == 0 => format!("The null pointer in {place} came from:"),
        Role::Pointer => format!("The pointer {value} in {place} came from:"),
        Role::Index => format!("The index {value} in {place} came from:"),
        Role::JumpTarget => format!("The target {value} in {place} came from:"),
        Role::Divisor => format!("The divisor {value} in {place} came from:"),
        Role::Freed => format!("The pointer {value}, which was being freed in {used}, came from:"),
        Role::Tested => {
            format!("The last test before that was in {used}. What it tested came from:")
        }
        Role::Asked => format!("The value {value} in {place} came from:"),
    }
}

pub fn verb(link: &Link) -> &'static str {
    match link.kind {
        LinkKind::Copied => "copied",
        LinkKind::Adjusted => "adjusted",
        LinkKind::Chosen => "chosen",
        LinkKind::Constant if link.address.is_some() => "stored",
        LinkKind::Constant => "set",
        LinkKind::Input => "input",
        LinkKind::Computed => "computed",
        LinkKind::Allocated => "allocated",
        LinkKind::Initial => "unwritten",
        LinkKind::Lost => "lost",
    }
}

fn call_of(input: &Input) -> String {
    let descriptor = input.descriptor.map(|number| format!(" on descriptor {number}"));
    let source = input.source.as_ref().map(|source| format!(", {source}"));
    format!("{}{}{}", input.syscall, descriptor.unwrap_or_default(), source.unwrap_or_default())
}

/// What a link wrote, and how.
pub fn remark_on(link: &Link) -> String {
    let mut text = match (link.kind, link.address) {
        (LinkKind::Computed, None) if link.size == 1 && link.value.0 == 0 => "an outcome".into(),
        (LinkKind::Constant, _) if link.detail.is_none() => format!("the constant {}", link.value),
        _ => link.value.to_string(),
    };
    if let Some(address) = link.address {
        let word =
            if matches!(link.kind, LinkKind::Initial | LinkKind::Lost) { "at" } else { "to" };
        let _ = write!(text, " {word} {}", memory(address, link.symbol.as_ref()));
    }
    if let Some(input) = &link.input {
        let _ = write!(text, ", from {}", call_of(input));
    }
    let shows_how = matches!(link.kind, LinkKind::Adjusted | LinkKind::Computed | LinkKind::Lost);
    if let Some(instruction) = link.instruction.as_ref().filter(|_| shows_how) {
        let _ = write!(text, ", by `{instruction}`");
    }
    text + &link.detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default()
}

pub fn block_heading(block: &Block) -> String {
    let (address, offset) = (block.address, block.address.0.wrapping_sub(block.start.0) as i64);
    let place = format!(
        "{address} is at offset {offset} of a heap block of {} bytes at {}:",
        block.size, block.start
    );
    match block.problem {
        None => place,
        Some(Problem::UseAfterFree) => format!("A use after free. {place}"),
        Some(Problem::DoubleFree) => format!("A double free. {place}"),
        Some(Problem::Overflow) => format!("An overflow. {place}"),
        Some(Problem::Uninitialized) => {
            format!("A value from before its block was allocated. {place}")
        }
    }
}

/// Each step of a block's history: a verb, a remark and a site.
pub fn block_steps(block: &Block) -> Vec<(&'static str, Option<String>, &Site)> {
    let history = block.history.iter().map(|event| {
        let other = format!("a block of {} bytes at {}", event.size, event.start);
        match event.kind {
            BlockEventKind::Allocated => ("allocated", None, &event.site),
            BlockEventKind::Freed => ("freed", None, &event.site),
            BlockEventKind::AllocatedAgain => {
                ("reused", Some(format!("allocated again, as {other}")), &event.site)
            }
            BlockEventKind::NeighbourAllocated => (
                "neighbour",
                Some(format!("the address is in {other}, allocated here")),
                &event.site,
            ),
        }
    });
    let verb = if block.problem == Some(Problem::DoubleFree) { "refreed" } else { "used" };
    history.chain(block.access.iter().map(|site| (verb, None, site))).collect()
}

pub fn wait_heading(wait: &Wait) -> String {
    let at = wait.address.map(|address| memory(address, wait.symbol.as_ref())).unwrap_or_default();
    let other = wait.blocked_by.unwrap_or(0);
    let mut text = format!("Thread {} ({}) ", wait.site.thread, wait.site.thread_name);
    text += &match wait.waits_for {
        WaitKind::Mutex => format!("waits for the mutex at {at}"),
        WaitKind::Rwlock => format!("waits for the read-write lock at {at}"),
        WaitKind::Condition => format!("waits on the condition variable at {at}"),
        WaitKind::Futex => format!("waits on the futex at {at}"),
        WaitKind::Join => format!("waits for thread {other} to end"),
        WaitKind::Syscall => {
            format!("waits in {}", wait.input.as_ref().map(call_of).unwrap_or_default())
        }
        WaitKind::Spinning if wait.address.is_some() => format!("spins, on {at}"),
        WaitKind::Spinning => "spins".into(),
        WaitKind::Runnable => "was not waiting".into(),
    };
    text + &match &wait.holder {
        Some(_) if wait.holder_has_exited => format!(", which thread {other} held when it ended"),
        Some(_) if other == wait.site.thread => ", which it holds itself".into(),
        Some(_) => format!(", which thread {other} holds"),
        None if matches!(wait.waits_for, WaitKind::Mutex | WaitKind::Rwlock) => {
            ", whose holder is not known".into()
        }
        None => String::new(),
    }
}

pub fn ending(why: &str) -> String {
    format!("The report ends here: {why}.")
}

pub fn cycle_sentence(threads: &[i32]) -> String {
    let others: Vec<_> =
        threads.iter().skip(1).chain(threads.first()).map(|it| format!("thread {it}")).collect();
    format!("A deadlock: thread {} waits for {}.", threads[0], others.join(", which waits for "))
}

impl<'a> Prose<'a> {
    pub fn new(command_for: Option<&'a dyn Fn(&Site) -> String>) -> Self {
        Self { command_for, first_pid: None }
    }

    /// Whole lines.
    pub fn word(&mut self, finding: &Finding) -> String {
        let mut lines = Vec::new();
        match finding {
            Finding::Failure(failure) => self.failure(failure, &mut lines),
            Finding::BadValue(bad) => lines.push(introduction(bad)),
            Finding::Link(link) => {
                self.link(link, 2, &mut lines);
                if !matches!(link.kind, LinkKind::Copied | LinkKind::Adjusted | LinkKind::Chosen) {
                    lines.extend(
                        self.command_for.map(|it| format!("To go there: {}", it(&link.site))),
                    );
                }
            }
            Finding::Block(block) => {
                lines.push(block_heading(block));
                block_steps(block)
                    .into_iter()
                    .for_each(|(verb, remark, site)| self.step(verb, remark, site, 2, &mut lines));
            }
            Finding::Wait(wait) => self.wait(wait, &mut lines),
            Finding::Cycle(threads) => lines.push(cycle_sentence(threads)),
            Finding::Unfinished(why) => lines.push(ending(why)),
        }
        lines.iter().map(|line| clean(line) + "\n").collect()
    }

    fn failure(&mut self, failure: &Failure, lines: &mut Vec<String>) {
        self.first_pid = Some(failure.site.pid);
        lines.push(headline(failure));
        if failure.kind != FailureKind::Hang {
            lines.extend(failure.instruction.iter().map(|it| format!("  at `{it}`")));
            stack(&failure.site, FAILURE_FRAMES, lines);
        }
        if !failure.stderr.is_empty() {
            lines.push("Its last lines on stderr:".into());
            lines.extend(failure.stderr.iter().map(|line| format!("  | {line}")));
        }
    }

    fn link(&mut self, link: &Link, indent: usize, lines: &mut Vec<String>) {
        self.step(verb(link), Some(remark_on(link)), &link.site, indent, lines);
        for source in &link.sources {
            let ending = if source.origin.is_empty() { "" } else { ", which came from:" };
            lines.push(format!(
                "{:indent$}    with {} = {}{ending}",
                "", source.place, source.value
            ));
            source.origin.iter().for_each(|link| self.link(link, indent + 6, lines));
        }
    }

    fn step(
        &mut self,
        verb: &str,
        remark: Option<String>,
        site: &Site,
        indent: usize,
        lines: &mut Vec<String>,
    ) {
        let process = match *self.first_pid.get_or_insert(site.pid) == site.pid {
            true => String::new(),
            false => format!(" of process {}", site.pid),
        };
        let (depth, frame) =
            (site.own_depth(), site.own_frame().map(frame_line).unwrap_or_default());
        lines.push(format!(
            "{:indent$}{verb:9} event {}  thread {}{process}  {frame}",
            "", site.event, site.thread
        ));
        let name = |frame: &Frame| frame.function.clone().unwrap_or_else(|| place_of(frame));
        let inside =
            depth.checked_sub(1).map(|depth| format!("inside {}", name(&site.backtrace[depth])));
        let callers =
            site.backtrace.iter().skip(depth + 1).filter(|frame| !frame.runtime).take(CALLERS);
        let callers: Vec<_> = callers.map(|frame| place_of(frame).replace("  ", " ")).collect();
        let callers = (!callers.is_empty()).then(|| format!("called from {}", callers.join(" < ")));
        let context = [inside, callers].into_iter().flatten().collect::<Vec<_>>().join("; ");
        for line in remark.into_iter().chain((!context.is_empty()).then_some(context)) {
            lines.push(format!("{:indent$}          {line}", ""));
        }
    }

    fn wait(&mut self, wait: &Wait, lines: &mut Vec<String>) {
        lines.push(wait_heading(wait) + ":");
        stack(&wait.site, WAIT_FRAMES, lines);
        if let Some(holder) = &wait.holder {
            self.step("taken", None, holder, 2, lines);
        }
        if !wait.lap.is_empty() {
            lines.push("  Its loop:".into());
            lines.extend(wait.lap.iter().map(|frame| format!("    {}", frame_line(frame))));
        }
    }
}

/// Of each run of the runtime's own frames, only the one that the program called is shown, and the innermost.
fn stack(site: &Site, most: usize, lines: &mut Vec<String>) {
    let frames = &site.backtrace;
    let has_own = frames.iter().any(|frame| !frame.runtime);
    let is_shown = |depth: &usize| {
        !has_own
            || *depth == 0
            || !frames[*depth].runtime
            || frames.get(depth + 1).is_some_and(|caller| !caller.runtime)
    };
    let shown: Vec<_> = (0..frames.len()).filter(is_shown).collect();
    // A function that calls itself from one place is shown once.
    let is_repeat = |a: &usize, b: &usize| frame_line(&frames[*a]) == frame_line(&frames[*b]);
    let shown: Vec<_> = shown.chunk_by(is_repeat).collect();
    for run in shown.iter().take(most) {
        lines.push(format!("  #{:<2} {}", run[0], frame_line(&frames[run[0]])));
        lines.extend(run[1..].last().map(|last| format!("      the same, up to #{last}")));
    }
    if shown.len() > most {
        lines.push("  ...".into());
    }
}

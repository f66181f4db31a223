//! A report as one web page, with the source around each frame and a timeline.
//!
//! The page has no script, and its policy allows none. Recorded text enters it only through [`text`].

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::ops::ControlFlow;

use anyhow::Result;
use trace_format::{Event, ThreadId};

use super::code::Code;
use super::report::{Frame, Link, Report, Site};
use super::survey::walk;
use super::text::{self as prose, clean};
use crate::trace::Trace;

/// Lines of source on each side of a frame's own.
const CONTEXT: usize = 4;
/// The timeline has this many columns, and rows for this many threads that the report does not name.
const COLUMNS: u64 = 700;
const OTHER_THREADS: usize = 12;
const LABEL_WIDTH: u64 = 130;
const ROW_HEIGHT: usize = 26;

fn text(recorded: &str) -> String {
    quick_xml::escape::escape(clean(recorded)).into_owned()
}

/// A step of the report, as the timeline shows it.
struct Pin {
    thread: i32,
    event: u64,
    label: String,
}

struct Page<'a> {
    body: String,
    pins: Vec<Pin>,
    code: Code,
    command_for: &'a dyn Fn(&Site) -> String,
}

pub fn page(
    trace: &Trace,
    report: &Report,
    command_for: &dyn Fn(&Site) -> String,
) -> Result<String> {
    let mut page =
        Page { body: String::new(), pins: Vec::new(), code: Code::new(trace)?, command_for };
    page.report(report)?;
    let headline = report.failure.as_ref().map_or(prose::NO_FAILURE.into(), prose::headline);
    let (head, timeline) = (include_str!("page.html"), timeline(trace, &page.pins)?);
    Ok(format!("{head}<h1>{}</h1>\n{timeline}{}", text(&headline), page.body))
}

impl Page<'_> {
    fn report(&mut self, report: &Report) -> Result<()> {
        if let Some(failure) = &report.failure {
            self.heading("The failure")?;
            self.step("failed", failure.instruction.as_deref(), &failure.site)?;
            if !failure.stderr.is_empty() {
                let lines: Vec<_> = failure.stderr.iter().map(|line| text(line)).collect();
                writeln!(
                    self.body,
                    "<p>Its last lines on stderr:</p><pre id=\"stderr\">{}</pre>",
                    lines.join("\n")
                )?;
            }
        }
        if let Some(bad) = &report.bad_value {
            self.heading(&prose::introduction(bad))?;
        }
        report.origin.iter().try_for_each(|link| self.link(link))?;
        for block in &report.heap {
            self.heading(&prose::block_heading(block))?;
            for (verb, remark, site) in prose::block_steps(block) {
                self.step(verb, remark.as_deref(), site)?;
            }
        }
        for wait in &report.locks {
            self.heading(&prose::wait_heading(wait))?;
            self.step("at the end", None, &wait.site)?;
            wait.holder.iter().try_for_each(|holder| self.step("taken", None, holder))?;
            if !wait.lap.is_empty() {
                self.body += "<p>Its loop:</p>";
                wait.lap.iter().try_for_each(|frame| self.frame(frame, false))?;
            }
        }
        report.cycles.iter().try_for_each(|cycle| self.heading(&prose::cycle_sentence(cycle)))?;
        report.unfinished.iter().try_for_each(|why| self.heading(&prose::ending(why)))
    }

    fn heading(&mut self, heading: &str) -> Result<()> {
        Ok(writeln!(self.body, "<h2>{}</h2>", text(heading))?)
    }

    fn link(&mut self, link: &Link) -> Result<()> {
        self.step(prose::verb(link), Some(&prose::remark_on(link)), &link.site)?;
        for source in &link.sources {
            write!(
                self.body,
                "<div class=\"source\"><p>with {} = {}</p>",
                text(&source.place),
                source.value
            )?;
            source.origin.iter().try_for_each(|link| self.link(link))?;
            self.body += "</div>\n";
        }
        Ok(())
    }

    fn step(&mut self, verb: &str, remark: Option<&str>, site: &Site) -> Result<()> {
        let label = format!("{verb}: event {}, {}", site.event, prose::thread_of(site));
        let (number, command) = (self.pins.len() + 1, (self.command_for)(site));
        write!(
            self.body,
            "<section id=\"step-{number}\"><h3><span>{number}</span> {}</h3>",
            text(&label)
        )?;
        write!(self.body, "<p>{}</p>", text(remark.unwrap_or_default()))?;
        for (depth, frame) in site.backtrace.iter().enumerate() {
            self.frame(frame, depth == site.own_depth())?;
        }
        writeln!(self.body, "<p>To go there: <code>{}</code></p></section>", text(&command))?;
        self.pins.push(Pin { thread: site.thread, event: site.event, label });
        Ok(())
    }

    fn frame(&mut self, frame: &Frame, is_open: bool) -> Result<()> {
        let (class, name) =
            (if frame.runtime { "frame runtime" } else { "frame" }, text(&prose::place_of(frame)));
        let lines = frame
            .file
            .as_ref()
            .filter(|_| frame.source.is_some())
            .and_then(|file| self.code.source(file));
        let Some((lines, own)) = lines.zip(frame.line.map(|line| line as usize)) else {
            return Ok(write!(self.body, "<div class=\"{class}\">{name}</div>")?);
        };
        let open = if is_open { " open" } else { "" };
        write!(self.body, "<details class=\"{class}\"{open}><summary>{name}</summary><pre>")?;
        for (number, line) in
            (1..).zip(lines.iter()).take(own + CONTEXT).skip(own.saturating_sub(CONTEXT + 1))
        {
            let tag = if number == own { "mark" } else { "span" };
            writeln!(self.body, "<{tag}>{number:5}  {}</{tag}>", text(line))?;
        }
        Ok(writeln!(self.body, "</pre></details>")?)
    }
}

/// A row for each thread, in which event numbers run from left to right.
fn timeline(trace: &Trace, pins: &[Pin]) -> Result<String> {
    let Some(last) = pins.iter().map(|pin| pin.event.max(1)).max() else {
        return Ok(String::new());
    };
    let column = |event: u64| event * COLUMNS / last;
    let mut rows: BTreeMap<ThreadId, (i32, BTreeSet<u64>)> = BTreeMap::new();
    // Any damage lies beyond what the report names, and the report tells of it.
    let _ = walk(trace, &mut || false, &mut |event, mark, _| {
        match event {
            _ if mark.event > last => return ControlFlow::Break(()),
            Event::Exec(exec) => rows.entry(mark.thread).or_default().0 = exec.pid,
            Event::Spawn(spawn) => rows.entry(spawn.thread).or_default().0 = spawn.tid,
            _ if event.is_stop() => {
                rows.entry(mark.thread).or_default().1.insert(column(mark.event - 1));
            }
            _ => {}
        }
        ControlFlow::Continue(())
    });
    let is_named = |tid: i32| pins.iter().any(|pin| pin.thread == tid);
    let (named, others): (Vec<_>, Vec<_>) = rows.into_values().partition(|(tid, _)| is_named(*tid));
    let rows: Vec<_> = named.into_iter().chain(others.into_iter().take(OTHER_THREADS)).collect();

    let (width, height) = (LABEL_WIDTH + COLUMNS + 20, (rows.len() + 1) * ROW_HEIGHT);
    let mut svg =
        format!("<svg viewBox=\"0 0 {width} {height}\" role=\"img\" aria-label=\"Timeline\">");
    write!(svg, "<text x=\"{LABEL_WIDTH}\" y=\"16\">event 0</text>")?;
    write!(
        svg,
        "<text x=\"{}\" y=\"16\" text-anchor=\"end\">event {last}</text>",
        LABEL_WIDTH + COLUMNS
    )?;
    for (row, (tid, columns)) in rows.iter().enumerate() {
        let middle = (row + 1) * ROW_HEIGHT + ROW_HEIGHT / 2;
        let bar = |column| format!("M{} {middle}h{}", LABEL_WIDTH + column, COLUMNS.div_ceil(last));
        write!(svg, "<text y=\"{}\">thread {tid}</text>", middle + 4)?;
        write!(svg, "<path d=\"{}\"/>", columns.iter().map(bar).collect::<String>())?;
        for (number, pin) in
            (1..pins.len() + 1).zip(pins).rev().filter(|(_, pin)| pin.thread == *tid)
        {
            let (x, label) = (LABEL_WIDTH + column(pin.event), text(&pin.label));
            write!(
                svg,
                "<a href=\"#step-{number}\"><title>{label}</title><circle cx=\"{x}\" cy=\"{middle}\" r=\"9\"/>"
            )?;
            write!(svg, "<text x=\"{x}\" y=\"{}\">{number}</text></a>", middle + 4)?;
        }
    }
    Ok(svg + "</svg>\n")
}

//! The Chrome trace format, which Perfetto reads.

use std::io::{self, Write};

use serde::{Serialize, Serializer};

use super::tracks::{Activity, Slice, Track};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Document<'a> {
    display_time_unit: &'static str,
    #[serde(serialize_with = "events_of")]
    trace_events: &'a [Track],
}

#[derive(Serialize)]
struct TraceEvent<'a> {
    name: String,
    pid: i32,
    tid: i32,
    #[serde(flatten)]
    phase: Phase,
    args: Argument<'a>,
}

/// The fields have the format's names. Times are in microseconds.
#[derive(Serialize)]
#[serde(tag = "ph")]
enum Phase {
    #[serde(rename = "M")]
    Metadata,
    #[serde(rename = "i")]
    Instant { cat: &'static str, ts: f64, s: &'static str },
    #[serde(rename = "X")]
    Complete { cat: &'static str, ts: f64, dur: f64 },
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Argument<'a> {
    Name(&'a str),
    Event(u64),
}

pub fn write(tracks: &[Track], out: &mut impl Write) -> io::Result<()> {
    serde_json::to_writer(&mut *out, &Document { display_time_unit: "ms", trace_events: tracks })?;
    writeln!(out)
}

fn events_of<S: Serializer>(tracks: &[Track], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(tracks.iter().flat_map(|track| {
        let event =
            |name, phase, args| TraceEvent { name, pid: track.pid, tid: track.tid, phase, args };
        let labels = [("process_name", &track.process_name), ("thread_name", &track.name)]
            .map(|(kind, name)| event(kind.into(), Phase::Metadata, Argument::Name(name)));
        let slices = (track.slices.iter())
            .map(move |it| event(it.activity.name(), phase(it), Argument::Event(it.event)));
        labels.into_iter().chain(slices)
    }))
}

fn phase(&Slice { activity, start, end, .. }: &Slice) -> Phase {
    let microseconds = |nanoseconds: u64| nanoseconds as f64 / 1e3;
    let (cat, ts) = (activity.category(), microseconds(start));
    match activity {
        // The scope `t` marks only the thread's own track.
        Activity::Signal(_) | Activity::Preempted => Phase::Instant { cat, ts, s: "t" },
        _ => Phase::Complete { cat, ts, dur: microseconds(end - start) },
    }
}

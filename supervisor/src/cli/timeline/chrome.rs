//! The Chrome trace format, which Perfetto reads.

use std::io::{self, Write};

use serde_json::json;

use super::tracks::{Activity, Slice, Track};

pub fn write(tracks: &[Track], out: &mut impl Write) -> io::Result<()> {
    out.write_all(br#"{"displayTimeUnit":"ms","traceEvents":["#)?;
    for (index, Track { pid, tid, process_name, name, slices }) in tracks.iter().enumerate() {
        let label = |kind, name| json!({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}});
        let separator = if index == 0 { "" } else { "," };
        write!(
            out,
            "{separator}\n{},\n{}",
            label("process_name", process_name),
            label("thread_name", name)
        )?;
        // An activity's name comes from Backspin's own tables, so it needs no escaping.
        for Slice { activity, start, end, event } in slices {
            let microseconds = |nanoseconds: u64| nanoseconds as f64 / 1e3;
            let (name, category, time) =
                (activity.name(), activity.category(), microseconds(*start));
            write!(
                out,
                ",\n{{\"name\":\"{name}\",\"cat\":\"{category}\",\"pid\":{pid},\"tid\":{tid},\"ts\":{time},"
            )?;
            match activity {
                Activity::Signal(_) | Activity::Preempted => write!(out, r#""ph":"i","s":"t","#)?,
                _ => write!(out, r#""ph":"X","dur":{},"#, microseconds(end - start))?,
            }
            write!(out, r#""args":{{"event":{event}}}}}"#)?;
        }
    }
    out.write_all(b"\n]}\n")
}

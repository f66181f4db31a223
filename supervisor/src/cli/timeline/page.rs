//! The self-contained web page.

use std::collections::HashMap;
use std::io::{self, Write};

use serde::Serialize;

use super::tracks::Track;

/// What `page.js` reads.
#[derive(Default, Serialize)]
struct Data {
    /// Names and categories.
    activities: Vec<(String, &'static str)>,
    tracks: Vec<PackedTrack>,
}

#[derive(Serialize)]
struct PackedTrack {
    label: String,
    /// For each slice: its activity, its length, and how far its start and event are from the last.
    slices: Vec<i64>,
}

pub fn write(tracks: &[Track], out: &mut impl Write) -> io::Result<()> {
    let (mut data, mut known) = (Data::default(), HashMap::new());
    for track in tracks {
        let (mut slices, mut start, mut event) = (Vec::new(), 0, 0);
        for slice in &track.slices {
            let activity = *known.entry(slice.activity).or_insert_with(|| {
                data.activities.push((slice.activity.name(), slice.activity.category()));
                data.activities.len() as u64 - 1
            });
            let numbers = [
                activity,
                slice.end - slice.start,
                slice.start - start,
                slice.event.wrapping_sub(event),
            ];
            slices.extend(numbers.map(|number| number as i64));
            (start, event) = (slice.start, slice.event);
        }
        data.tracks.push(PackedTrack {
            label: format!("{}/{} {}", track.pid, track.tid, track.name),
            slices,
        });
    }
    // With no `<` in it, no name can end the element that it stands in.
    let data = serde_json::to_string(&data)?.replace('<', "\\u003c");
    out.write_all(include_bytes!("page.html"))?;
    writeln!(out, "<script id=\"data\" type=\"application/json\">{data}</script>")?;
    writeln!(out, "<script>\n{}</script>", include_str!("page.js"))
}

//! Reads a time as logs and people spell it.

use std::ops::RangeInclusive;
use std::sync::Arc;

use jiff::fmt::strtime::{self, BrokenDownTime};
use jiff::tz::{Offset, TimeZone};
use jiff::{Timestamp, ToSpan};

use super::timestamp;
use crate::units;

/// Those of RFC 3339, PostgreSQL, nginx, Redis, Apache and syslog, and no date at all.
const DATES: [&str; 7] =
    ["%Y-%m-%dT", "%Y-%m-%d ", "%Y/%m/%d ", "%d %b %Y ", "%d/%b/%Y:", "%b %d ", ""];
const TIMES: [&str; 2] = ["%H:%M:%S%.f", "%H:%M"];
const OFFSETS: [&str; 5] = ["", "%z", " %z", "%:::z", " %:::z"];

#[derive(Clone)]
pub enum Spelling {
    /// In nanoseconds, as are the next two.
    AfterStart(u64),
    BeforeEnd(u64),
    Since1970(u64),
    /// Its date may be missing in whole or in part. `zone` is an abbreviation, such as `CET`.
    Civil {
        fields: Arc<BrokenDownTime>,
        zone: Option<String>,
    },
}

pub fn parse(text: &str) -> Result<Spelling, &'static str> {
    let text = text.trim().trim_matches(['[', ']']);
    let length = |text| Some(units::duration_or_zero(text)?.as_nanos() as u64);
    let spelling = match text.split_at_checked(1) {
        Some(("+", rest)) => length(rest).map(Spelling::AfterStart),
        Some(("-", rest)) => length(rest).map(Spelling::BeforeEnd),
        _ => since_1970(text.trim_start_matches('@'))
            .map(Spelling::Since1970)
            .or_else(|| civil(text)),
    };
    spelling.ok_or(
        "give a time such as 14:03:07.250, 2026-05-01T14:03:07Z or 1777644187.25, or +90s from the \
         start, or -2s from the end",
    )
}

/// Logs also count milliseconds, microseconds and nanoseconds, which the number of digits shows.
fn since_1970(text: &str) -> Option<u64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let places = match whole.len() {
        1..=11 => 9,
        12..=14 => 6,
        15..=17 => 3,
        _ => 0,
    };
    format!("{whole}{fraction:0<places$.places$}").parse().ok()
}

fn civil(text: &str) -> Option<Spelling> {
    let text = text.to_ascii_uppercase().replace(',', ".");
    let rest = text.trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
    let zone = Some(text[rest.len()..].to_owned()).filter(|zone| !zone.is_empty());
    let mut formats = DATES.iter().flat_map(|date| {
        TIMES.iter().flat_map(move |time| OFFSETS.map(|offset| [*date, time, offset].concat()))
    });
    let fields = formats.find_map(|format| strtime::parse(format, rest.trim_end()).ok())?;
    Some(Spelling::Civil { fields: fields.into(), zone })
}

impl Spelling {
    /// Whether it is read in the recording host's zone.
    pub fn is_local(&self) -> bool {
        matches!(self, Self::Civil { fields, zone: None } if fields.offset().is_none())
    }

    /// The times in and around a trace's `span` that it can mean. There are several if it has no
    /// date, or if the clocks were put back.
    pub fn meanings(
        &self,
        span: &RangeInclusive<u64>,
        host: &TimeZone,
    ) -> Result<Vec<u64>, String> {
        let (fields, zone) = match self {
            Self::AfterStart(length) => {
                return Ok(span.start().checked_add(*length).into_iter().collect());
            }
            Self::BeforeEnd(length) => {
                return Ok(span.end().checked_sub(*length).into_iter().collect());
            }
            Self::Since1970(time) => return Ok(vec![*time]),
            Self::Civil { fields, zone } => (fields, zone),
        };
        let ends = [*span.start(), *span.end()].map(timestamp);
        let zone = match (fields.offset(), zone) {
            (Some(offset), _) => offset.to_time_zone(),
            (None, Some(name)) => offset_named(name, host, ends)?.to_time_zone(),
            (None, None) => host.clone(),
        };
        let [first, last] = ends.map(|end| zone.to_datetime(end).date());
        let days = first.series(1.day()).take_while(|day| *day <= last).filter(|day| {
            fields.year().is_none_or(|year| year == day.year())
                && fields.month().is_none_or(|month| month == day.month())
                && fields.day().is_none_or(|number| number == day.day())
        });
        let time = fields.to_time().map_err(|error| error.to_string())?;
        let readings = days.map(|day| zone.to_ambiguous_timestamp(day.to_datetime(time)));
        let mut meanings: Vec<_> = readings
            .flat_map(|reading| [reading.earlier(), reading.later()])
            .filter_map(|it| it.ok()?.as_nanosecond().try_into().ok())
            .collect();
        meanings.dedup();
        Ok(meanings)
    }
}

/// An abbreviation such as `IST` means different things in different places, so only UTC's and the
/// host's own are known.
fn offset_named(name: &str, host: &TimeZone, ends: [Timestamp; 2]) -> Result<Offset, String> {
    if ["Z", "UTC", "GMT"].contains(&name) {
        return Ok(Offset::UTC);
    }
    let own = ends.map(|end| host.to_offset_info(end));
    let named = own.iter().find(|it| it.abbreviation().eq_ignore_ascii_case(name));
    named.map(|it| it.offset()).ok_or_else(|| {
        format!(
            "{name} is not the recording host's time zone; give an offset such as +01:00 instead"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nanoseconds(text: &str) -> u64 {
        text.parse::<Timestamp>().unwrap().as_nanosecond() as u64
    }

    fn meanings(text: &str, [start, end]: [&str; 2]) -> Result<Vec<u64>, String> {
        let berlin = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        parse(text)?.meanings(&(nanoseconds(start)..=nanoseconds(end)), &berlin)
    }

    #[test]
    fn one_moment_in_many_spellings() {
        let span = ["2026-05-01T12:00:00Z", "2026-05-01T12:04:00Z"];
        let spellings = "14:03:07.250|14:03:07,25|12:03:07.250Z|2026-05-01T12:03:07.250Z\
            |2026-05-01t21:03:07.250+09:00|2026-05-01 14:03:07.250|2026-05-01 14:03:07.250 CEST\
            |2026-05-01 12:03:07.250 UTC|2026-05-01 09:03:07.250 -03|2026/05/01 14:03:07.25\
            |01 May 2026 14:03:07.250|[01/May/2026:17:33:07.25 +0530]|May  1 14:03:07.25\
            |1777636987.25|@1777636987.250|1777636987250|1777636987250000000|+3m7.25s|-52.75";
        for text in spellings.split('|') {
            assert_eq!(
                meanings(text, span),
                Ok(vec![nanoseconds("2026-05-01T12:03:07.25Z")]),
                "{text}"
            );
        }
        for text in ["", "noon", "25:00", "+soon", "14:03:07 PST", "1.2.3"] {
            assert!(meanings(text, span).is_err(), "{text}");
        }
    }

    #[test]
    fn a_time_of_day_may_come_twice() {
        let clocks_put_back = ["2026-10-24T23:00:00Z", "2026-10-25T03:00:00Z"];
        let both = ["2026-10-25T00:30:00Z", "2026-10-25T01:30:00Z"].map(nanoseconds);
        assert_eq!(meanings("02:30", clocks_put_back), Ok(both.into()));
        let two_days = ["2026-05-01T00:00:00Z", "2026-05-02T20:00:00Z"];
        assert_eq!(meanings("14:03", two_days).unwrap().len(), 2);
        assert_eq!(meanings("May 2 14:03", two_days).unwrap().len(), 1);
    }
}

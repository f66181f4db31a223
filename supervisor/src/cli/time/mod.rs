//! Wall-clock times, as the host that made a recording would spell them.

mod moment;
mod spelling;

use anyhow::Result;
use jiff::Timestamp;
use jiff::tz::TimeZone;

pub use self::moment::At;
use crate::trace::{Trace, zone};

/// The time zone of the host that recorded.
#[derive(Clone)]
pub struct Zone {
    rules: TimeZone,
    /// False for a trace that does not say, for which this machine's zone is used.
    is_recorded: bool,
}

impl Zone {
    pub fn of(trace: &Trace) -> Result<Self> {
        let recorded = trace.time_zone()?;
        let is_recorded = recorded.is_some();
        let bytes = recorded.unwrap_or_else(zone::of_this_host);
        let rules = match str::from_utf8(&bytes) {
            Ok(rule) if !rule.starts_with("TZif") => TimeZone::posix(rule),
            _ => TimeZone::tzif("host", &bytes),
        };
        // The C library too takes a zone that it cannot read for UTC.
        Ok(Self { rules: rules.unwrap_or(TimeZone::UTC), is_recorded })
    }

    /// As RFC 3339 spells it. Like all times here, `time` is in nanoseconds since 1970.
    pub fn in_full(&self, time: u64) -> String {
        self.format("%Y-%m-%dT%H:%M:%S%.3f%:z", time)
    }

    pub fn time_of_day(&self, time: u64) -> String {
        self.format("%H:%M:%S%.3f", time)
    }

    fn format(&self, format: &str, time: u64) -> String {
        timestamp(time).to_zoned_datetime(self.rules.clone()).strftime(format).to_string()
    }
}

fn timestamp(time: u64) -> Timestamp {
    Timestamp::from_nanosecond(time.into()).expect("2^64 nanoseconds end in the year 2554")
}

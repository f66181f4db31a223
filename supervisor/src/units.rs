//! Parses the sizes and times that options take, as people, Kubernetes and systemd write them.

use std::time::Duration;

use fundu::{CustomDurationParser, CustomTimeUnit, SYSTEMD_TIME_UNITS, TimeUnit};

/// Less would hardly hold the copy of any program.
const SMALLEST_LIMIT: u64 = 1_000_000;
/// It stands for any longer time, `infinity` included, so that a deadline never overflows.
const CENTURY: Duration = Duration::from_hours(100 * 365 * 24);

/// Spellings that people use and systemd lacks.
const INFORMAL_UNITS: [CustomTimeUnit; 3] = [
    CustomTimeUnit::with_default(TimeUnit::Second, &["secs"]),
    CustomTimeUnit::with_default(TimeUnit::Minute, &["mins"]),
    CustomTimeUnit::with_default(TimeUnit::Hour, &["hrs"]),
];

/// A size that is large enough to be a limit.
pub fn size(text: &str) -> Result<u64, &'static str> {
    let bytes = size_or_zero(text).ok().filter(|bytes| *bytes >= SMALLEST_LIMIT);
    bytes.ok_or("give a size such as 500M, 1.5G, 2Gi or 2GB, and at least 1MB")
}

/// Bytes, unless a unit follows. `2G`, `2Gi` and `2GiB` count in powers of 1024, and `2GB` in powers
/// of 1000, as `backspin ls` does.
pub fn size_or_zero(text: &str) -> Result<u64, &'static str> {
    let parser = parse_size::Config::new();
    let parser = if text.ends_with(['B', 'b']) { parser } else { parser.with_binary() };
    parser.parse_size(text).map_err(|_| "give a size such as 500M, 1.5G, 2Gi or 2GB, or 0")
}

/// A time that is longer than zero.
pub fn duration(text: &str) -> Result<Duration, String> {
    let duration = duration_or_zero(text).filter(|duration| !duration.is_zero());
    duration.ok_or("give a time such as 90, 500ms, 1m30s, 1.5h or 7d, and more than 0".into())
}

/// A time between two things, where zero stands for never.
pub fn interval(text: &str) -> Result<Duration, String> {
    duration_or_zero(text).ok_or("give a time such as 10, 500ms or 1m30s, or 0 for never".into())
}

/// Seconds, unless a unit follows. Several parts, as in `1m30s`, add up.
pub fn duration_or_zero(text: &str) -> Option<Duration> {
    let parser = CustomDurationParser::builder()
        .time_units(&SYSTEMD_TIME_UNITS)
        .time_units(&INFORMAL_UNITS)
        .allow_time_unit_delimiter()
        .parse_multiple(None)
        .build();
    Some(Duration::try_from(parser.parse(text).ok()?).ok()?.min(CENTURY))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for text in ["2G", "2g", "2Gi", "2GiB", "2 GiB", "2048M", "2097152k", "2147483648"] {
            assert_eq!(size(text), Ok(2 << 30), "{text}");
        }
        for text in ["2GB", "2gb", "2000.0 MB", "2e9", "2000000000B"] {
            assert_eq!(size(text), Ok(2_000_000_000), "{text}");
        }
        assert_eq!([size("1.5G"), size("1MB")], [Ok(3 << 29), Ok(1_000_000)]);
        for text in ["", "G", "-2G", "2X", "1,5G", "500", "99999999T"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times() {
        let spellings =
            "90,90s,90sec,90 secs,1m30s,1min 30s,1.5m,90000ms,.025h,9e1,+90,90.,0h1m30s";
        for text in spellings.split(',') {
            assert_eq!(duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        assert_eq!(
            [duration("1d"), duration("24 hours")],
            [Ok(Duration::from_hours(24)), duration("1day")]
        );
        assert_eq!([duration("infinity"), duration("1e30")], [Ok(CENTURY), Ok(CENTURY)]);
        for text in ["", "s", "0", "0s", "-5s", "soon", "1:30", "1,5s", "nan"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}

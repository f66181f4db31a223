//! Parses the sizes and times that options take.

use std::time::Duration;

/// Less would hardly hold the copy of any program.
const SMALLEST_LIMIT: u64 = 1 << 20;

/// Bytes, or with a suffix, powers of 1024 of them.
pub fn size(text: &str) -> Result<u64, &'static str> {
    let (digits, suffix) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let power = ["", "K", "M", "G", "T"].iter().position(|it| it.eq_ignore_ascii_case(suffix));
    let bytes = || digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power?));
    bytes()
        .filter(|bytes| *bytes >= SMALLEST_LIMIT)
        .ok_or("give a whole number with an optional K, M, G or T, and at least 1M")
}

/// Seconds, unless a unit follows.
pub fn duration(text: &str) -> Result<Duration, String> {
    let units = [("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0), ("", 1.0)];
    let seconds = units
        .iter()
        .find_map(|(unit, seconds)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * seconds));
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or("give a time such as 90, 500ms, 30s, 10m or 2h".into())
}

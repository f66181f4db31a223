//! Parses the values of `record`'s options.

use clap::builder::{EnumValueParser, TypedValueParser};

use crate::cpu::Level;

/// Less would hardly hold the copy of any program.
const SMALLEST_LIMIT: u64 = 1 << 20;

pub fn level() -> impl TypedValueParser<Value = Level> {
    EnumValueParser::new().try_map(|level: Level| match &level.lacking_here()[..] {
        [] => Ok(level),
        lacking => Err(format!("this CPU lacks {}; choose a lower level", lacking.join(", "))),
    })
}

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

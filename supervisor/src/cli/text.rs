//! Shows bytes from a trace as text that can neither break a line nor command the terminal.

use std::ffi::OsStr;

use shell_quote::{Bash, QuoteRefExt};

const PREVIEW: usize = 32;
const LONGEST_NAME: usize = 4096;

fn quoted(bytes: &[u8], limit: usize) -> String {
    let shown = &bytes[..bytes.len().min(limit)];
    let more = if bytes.len() > limit { "..." } else { "" };
    format!("\"{}\"{more}", shown.escape_ascii())
}

/// The size and the start of some data: as a string if it is text, else in hexadecimal.
pub fn preview(bytes: &[u8]) -> String {
    let shown = &bytes[..bytes.len().min(PREVIEW)];
    let text = shown.strip_suffix(&[0]).filter(|text| !text.is_empty()).unwrap_or(shown);
    if text.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace()) {
        return format!("{} bytes {}", bytes.len(), quoted(bytes, PREVIEW));
    }
    let words: Vec<_> = shown.chunks(4).map(hex::encode).collect();
    let more = if bytes.len() > PREVIEW { "..." } else { "" };
    format!("{} bytes [{}]{more}", bytes.len(), words.join(" "))
}

pub fn name(bytes: &[u8]) -> String {
    quoted(bytes, LONGEST_NAME)
}

/// A command line, in which a zero byte follows each argument.
pub fn words(bytes: &[u8]) -> String {
    let shown = &bytes[..bytes.len().min(LONGEST_NAME)];
    let words = shown.strip_suffix(&[0]).unwrap_or(shown).split(|byte| *byte == 0);
    let more = if bytes.len() > LONGEST_NAME { "..." } else { "" };
    format!("[{}]{more}", words.map(name).collect::<Vec<_>>().join(", "))
}

/// A name for a person to read or type: only what is not printable is escaped.
pub fn plain(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) if !text.contains(char::is_control) => text.into(),
        _ => name(bytes),
    }
}

/// Text of any length, in which only control characters and invalid bytes are escaped.
pub fn escaped(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for letter in chunk.valid().chars() {
            match letter.is_control() {
                true => text.extend(letter.to_string().as_bytes().escape_ascii().map(char::from)),
                false => text.push(letter),
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// A word for a person to paste into a shell.
pub fn shell_word(word: &OsStr) -> String {
    word.quoted(Bash)
}

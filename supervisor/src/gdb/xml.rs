//! Puts recorded text into the protocol's XML documents.

/// Text for an attribute. XML cannot hold every character, and a terminal would obey some.
pub fn attribute(text: &[u8]) -> String {
    let is_unfit = |it: char| it.is_control() || matches!(it, '\u{fffe}' | '\u{ffff}');
    quick_xml::escape::escape(String::from_utf8_lossy(text).replace(is_unfit, "?")).into_owned()
}

//! Keeps users' text from acting on the terminal or the log that it is written to.

use serde_json::Value;

/// Characters that a terminal would obey, or that reorder the text around them.
fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape(text: &str, escaped: impl Fn(char) -> String) -> String {
    // It looks at every byte, so that the compiler can take many at a time.
    if (text.bytes()).fold(true, |all, byte| all & matches!(byte, b' '..=b'~')) {
        return text.to_owned();
    }
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unsafe(c) {
            safe += &escaped(c);
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Keeps users' text on one line, and out of the terminal's controls.
pub fn plain(text: &str) -> String {
    escape(text, |c| c.escape_default().to_string())
}

/// One word of a command. Unset for text with controls, which a terminal obeys even within quotes.
pub fn shell_word(text: &str) -> Option<String> {
    let quoted = shlex::try_quote(text).ok();
    quoted
        .filter(|_| !text.contains(is_unsafe))
        .map(String::from)
}

pub fn json_line(value: &Value) -> String {
    escape_json(&value.to_string())
}

/// JSON allows some controls unescaped that a terminal would obey. `json` must be on one line.
pub fn escape_json(json: &str) -> String {
    escape(json, |c| format!("\\u{:04x}", u32::from(c)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\n\t\u{1b}[2J\u{9b}\u{202e}é";

    #[test]
    fn controls_are_escaped_and_other_text_is_not() {
        assert_eq!(plain(HOSTILE), r"a\n\t\u{1b}[2J\u{9b}\u{202e}é");
    }

    #[test]
    fn a_json_line_has_no_controls_and_reads_back_the_same() {
        let line = json_line(&HOSTILE.into());
        assert!(!line.chars().any(is_unsafe));
        assert_eq!(serde_json::from_str::<String>(&line).unwrap(), HOSTILE);
    }
}

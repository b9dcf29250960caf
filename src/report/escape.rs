//! Objects and servers can put any text into a report. These keep it text, wherever it is shown.

/// A terminal would act on it, it reorders the text around it, or XML cannot hold it.
fn is_unsafe(character: char) -> bool {
    (character.is_control() && character != '\n')
        || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

fn replaced(text: &str, escape: impl Fn(u32) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unsafe(character) { safe += &escape(character.into()) } else { safe.push(character) }
    }
    safe
}

/// For a terminal, HTML or XML. Lines stay lines.
pub fn text(text: &str) -> String {
    replaced(text, |code| format!("\\u{{{code:x}}}"))
}

/// For what has to stay on one line, such as a cell of a table.
pub fn line(text: &str) -> String {
    self::text(text).replace('\n', "\\n")
}

/// For finished JSON, which parses as before. Its writer escapes only what JSON demands.
pub fn json(json: &str) -> String {
    replaced(json, |code| format!("\\u{code:04x}"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn nothing_that_acts_is_left_and_json_means_the_same() {
        let hostile = "é\u{1b}[2J\r\u{9b}\u{202e}\u{ffff}\nx";
        assert_eq!(line(hostile), r"é\u{1b}[2J\u{d}\u{9b}\u{202e}\u{ffff}\nx");
        let escaped = super::json(&format!("{:#}", json!([hostile])));
        assert!(!escaped.contains(is_unsafe));
        assert_eq!(serde_json::from_str::<Value>(&escaped).unwrap(), json!([hostile]));
    }
}

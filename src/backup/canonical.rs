//! The one spelling of a value, which is both what a file holds and what its checksum covers.
//! It is spelt out here because a library may change how it writes numbers.

use anyhow::Result;
use serde_json::Value;

use super::limits;
use crate::files;

/// One line of JSON, with its newline.
pub fn encode(value: &Value) -> Result<String> {
    let mut text = String::new();
    push_value(&mut text, value, 0)?;
    text.push('\n');
    files::ensure_size(text.len() as u64, limits::OBJECT_BYTES)?;
    Ok(text)
}

fn push_value(out: &mut String, value: &Value, depth: usize) -> Result<()> {
    match value {
        Value::Array(_) | Value::Object(_) if depth >= limits::DEPTH => return Err(limits::too_deep()),
        Value::Array(items) => {
            out.push('[');
            for (index, item) in items.iter().enumerate() {
                out.push_str(if index == 0 { "" } else { "," });
                push_value(out, item, depth + 1)?;
            }
            out.push(']');
        }
        Value::Object(fields) => {
            let mut fields: Vec<_> = fields.iter().collect();
            fields.sort_by_key(|(name, _)| *name);
            out.push('{');
            for (index, (name, field)) in fields.into_iter().enumerate() {
                out.push_str(if index == 0 { "" } else { "," });
                push_string(out, name);
                out.push(':');
                push_value(out, field, depth + 1)?;
            }
            out.push('}');
        }
        Value::String(text) => push_string(out, text),
        // Formatters turn 1.0 into 1 and -0.0 into 0, so neither may change a checksum.
        Value::Number(number) if number.is_f64() => {
            out.push_str(&(number.as_f64().unwrap_or_default() + 0.0).to_string());
        }
        other => out.push_str(&other.to_string()),
    }
    Ok(())
}

fn push_string(out: &mut String, text: &str) {
    out.push('"');
    let is_plain = |byte: &u8| (b' '..=b'~').contains(byte) && !b"\"\\".contains(byte);
    let (plain, rest) = text.split_at(text.bytes().take_while(is_plain).count());
    out.push_str(plain);
    for character in rest.chars() {
        match character {
            '"' => out.push_str("\\\""),
            '\\' => out.push_str("\\\\"),
            '\n' => out.push_str("\\n"),
            '\r' => out.push_str("\\r"),
            '\t' => out.push_str("\\t"),
            // clusterctl reads JSON as YAML 1.1, which forbids these or takes them for line breaks.
            '\0'..='\x1f'
            | '\x7f'..='\u{9f}'
            | '\u{2028}'
            | '\u{2029}'
            | '\u{feff}'
            | '\u{fffe}'
            | '\u{ffff}' => {
                out.push_str(&format!("\\u{:04x}", u32::from(character)));
            }
            _ => out.push(character),
        }
    }
    out.push('"');
}

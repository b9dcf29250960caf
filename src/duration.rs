//! The one way in which a flag gives a length of time.

use std::time::Duration;

const LONGEST: Duration = Duration::from_hours(24 * 365);

pub fn duration(text: &str) -> Result<Duration, String> {
    let parsed = humantime::parse_duration(text).ok().filter(|&duration| duration <= LONGEST);
    parsed.ok_or_else(|| "expected a duration such as 500ms, 30s or 2m, of at most a year".into())
}

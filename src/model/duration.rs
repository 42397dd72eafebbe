//! Lengths of time as people write them.

use std::time::Duration;

use jiff::{SignedDuration, Span, SpanRelativeTo};

/// Takes `90s`, `1h 30m`, `7 days` and ISO 8601. Only zero needs no unit.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    if text.trim() == "0" {
        return Ok(Duration::ZERO);
    }
    let parse = || {
        let span = text.trim().parse::<Span>().ok()?;
        let duration = span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
        duration.try_into().ok()
    };
    parse().ok_or("expected a duration such as 30s, 10m or 7d")
}

/// To the second.
pub fn format_duration(span: Duration) -> String {
    let seconds = span.as_secs().try_into().unwrap_or(i64::MAX);
    format!("{:#}", SignedDuration::from_secs(seconds))
}

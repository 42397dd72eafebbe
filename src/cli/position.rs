//! A position in a log, as people write it.

use std::time::SystemTime;

use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp, civil::DateTime, tz::TimeZone};

use crate::api::v1::{self, position::At};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PositionArg {
    At(At),
    Offset(i64),
}

impl PositionArg {
    /// False where only the log could tell.
    pub fn is_after(self, other: Self) -> bool {
        match (self, other) {
            (Self::Offset(one), Self::Offset(other)) => one > other,
            (Self::At(At::Time(one)), Self::At(At::Time(other))) => one.seconds > other.seconds,
            _ => false,
        }
    }
}

pub fn offset_in(topic: &str, partition: i32, offset: i64) -> v1::PartitionOffset {
    v1::PartitionOffset {
        topic: topic.to_owned(),
        partition: Some(partition),
        offset: Some(offset),
        ..Default::default()
    }
}

pub fn parse_position(text: &str) -> Result<PositionArg, &'static str> {
    let time = |time: Timestamp| {
        Some(PositionArg::At(At::Time(
            SystemTime::try_from(time).ok()?.into(),
        )))
    };
    let local = || {
        TimeZone::system()
            .to_timestamp(text.parse::<DateTime>().ok()?)
            .ok()
    };
    let ago = || {
        let span = text.parse::<Span>().ok()?.abs();
        let age: SignedDuration = span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
        Timestamp::now().checked_sub(age).ok()
    };
    match text.to_lowercase().as_str() {
        "earliest" | "beginning" => Ok(PositionArg::At(At::Earliest(true))),
        "latest" | "end" => Ok(PositionArg::At(At::Latest(true))),
        _ => (text
            .parse()
            .ok()
            .filter(|&offset| offset >= 0)
            .map(PositionArg::Offset))
        .or_else(|| time(text.parse().ok().or_else(local).or_else(ago)?))
        .ok_or("expected earliest, latest, a time (2026-03-01T12:00Z), an age (15m) or an offset"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(text: &str) -> i64 {
        match parse_position(text) {
            Ok(PositionArg::At(At::Time(time))) => time.seconds,
            other => panic!("{text}: {other:?}"),
        }
    }

    #[test]
    fn from_takes_places_times_ages_and_offsets() {
        assert_eq!(
            parse_position("Earliest"),
            Ok(PositionArg::At(At::Earliest(true)))
        );
        assert_eq!(
            parse_position("20260301"),
            Ok(PositionArg::Offset(20_260_301))
        );
        assert_eq!(seconds("2001-09-09T03:46:40+02:00"), 1_000_000_000);
        assert!((seconds("2001-09-09") - 1_000_000_000).abs() < 86_400);
        for age in ["2d", "48h", "2 days ago"] {
            let expected = Timestamp::now().as_second() - 2 * 86_400;
            assert!((seconds(age) - expected).abs() < 3600, "{age}");
        }
        assert!(parse_position("-1").is_err() && parse_position("yesterday").is_err());
    }
}

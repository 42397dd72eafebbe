//! Avro's logical types as JSON, and back.

use base64::{Engine, engine::general_purpose::STANDARD};
use bigdecimal::{BigDecimal, num_bigint::BigInt};
use jiff::{SignedDuration, civil, fmt::temporal::Pieces};
use serde_json::json;
use uuid::Uuid;

use crate::{
    model::varint,
    schemas::{
        input::{Class, Json, Misfit},
        json::{Cause, JsonWriter},
    },
};

/// Printing a number takes time by the square of its length.
const MAX_DECIMAL_BYTES: usize = 1024;
const MAX_SCALE: u64 = 4096;
const UNIX_EPOCH: civil::DateTime = civil::datetime(1970, 1, 1, 0, 0, 0, 0);
const DURATION_PARTS: [&str; 3] = ["months", "days", "millis"];

/// What the content of `bytes` or `fixed` stands for.
#[derive(Clone, Copy)]
pub enum Meaning {
    Bytes,
    Uuid,
    Decimal { precision: u64, scale: i64 },
    BigDecimal,
    Duration,
}

#[derive(Clone, Copy)]
pub enum Time {
    Date,
    OfDay(Unit),
    Instant(Unit),
    Local(Unit),
}

/// Each is its length in nanoseconds.
#[derive(Clone, Copy)]
pub enum Unit {
    Millis = 1_000_000,
    Micros = 1_000,
    Nanos = 1,
}

impl Meaning {
    /// A decimal's default is its bytes, which authors often take for its digits.
    pub fn allows(self, content: &[u8]) -> bool {
        match self {
            Self::Decimal { precision, .. } => {
                (1..=MAX_DECIMAL_BYTES).contains(&content.len())
                    && BigDecimal::from(BigInt::from_signed_bytes_be(content)).digits() <= precision
            }
            Self::BigDecimal => split_big_decimal(content).is_some_and(|it| !it.0.is_empty()),
            _ => true,
        }
    }

    pub fn write_json(self, content: &[u8], json: &mut JsonWriter) -> Result<(), Cause> {
        match self {
            Self::Bytes => json.value(&STANDARD.encode(content)),
            Self::Uuid => {
                let uuid = Uuid::from_slice(content).map_err(|error| error.to_string())?;
                json.value(&uuid.to_string())
            }
            Self::Decimal { scale, .. } => json.value(&decimal_text(content, scale)?),
            Self::BigDecimal => {
                let (unscaled, scale) =
                    split_big_decimal(content).ok_or("a big-decimal is damaged")?;
                json.value(&decimal_text(unscaled, scale)?)
            }
            Self::Duration => {
                let (parts, _) = content.as_chunks();
                let parts = parts.iter().map(|&part| json!(u32::from_le_bytes(part)));
                let members = DURATION_PARTS.map(String::from).into_iter().zip(parts);
                json.value(&serde_json::Map::from_iter(members))
            }
        }
    }

    /// `size` is that of a `fixed`.
    pub fn content_of(self, json: Json, size: Option<usize>) -> Result<Vec<u8>, Misfit> {
        let content = match self {
            Self::Bytes => json.base64()?,
            Self::Uuid => uuid_of(json)?.as_bytes().to_vec(),
            Self::Decimal { precision, scale } => {
                unscaled(&json.decimal()?, (precision, scale), size)?
            }
            Self::BigDecimal => {
                let number = json.decimal()?;
                let scale = number.fractional_digit_count();
                let unscaled = unscaled(&number, (u64::MAX, scale), None)?;
                let mut content = Vec::new();
                varint::put(&mut content, unscaled.len() as i64);
                content.extend(unscaled);
                varint::put(&mut content, scale);
                content
            }
            Self::Duration => duration_of(json)?,
        };
        match size.filter(|&size| size != content.len()) {
            Some(size) => {
                Err(format!("it has {} bytes, and must have {size}", content.len()).into())
            }
            None => Ok(content),
        }
    }
}

pub fn uuid_of(json: Json) -> Result<Uuid, Misfit> {
    let text = json.text()?;
    let uuid = Uuid::try_parse(&text)
        .ok()
        .filter(|_| text.len() == uuid::fmt::Hyphenated::LENGTH);
    Ok(uuid.ok_or("it is not a UUID with its hyphens")?)
}

fn duration_of(json: Json) -> Result<Vec<u8>, Misfit> {
    let members = json.members()?;
    let mut content = Vec::new();
    for part in DURATION_PARTS {
        let found = members.iter().find(|(name, _)| name == part);
        let found = found.filter(|_| members.len() == DURATION_PARTS.len());
        let (_, number) =
            found.ok_or("a duration has exactly the members months, days and millis")?;
        content.extend(
            number
                .integer::<u32>()
                .map_err(|it| it.within(part))?
                .to_le_bytes(),
        );
    }
    Ok(content)
}

fn split_big_decimal(mut content: &[u8]) -> Option<(&[u8], i64)> {
    let length = usize::try_from(varint::take(&mut content)?).ok()?;
    Some((content.split_off(..length)?, varint::take(&mut content)?))
}

fn check_size(unscaled: &[u8], scale: i64) -> Result<(), Cause> {
    if unscaled.len() > MAX_DECIMAL_BYTES || scale.unsigned_abs() > MAX_SCALE {
        return Err(format!(
            "a decimal has over {MAX_DECIMAL_BYTES} bytes, or a scale above {MAX_SCALE}"
        ));
    }
    Ok(())
}

fn decimal_text(unscaled: &[u8], scale: i64) -> Result<String, Cause> {
    check_size(unscaled, scale)?;
    if unscaled.is_empty() {
        return Err("a decimal has no bytes".into());
    }
    Ok(BigDecimal::new(BigInt::from_signed_bytes_be(unscaled), scale).to_plain_string())
}

fn unscaled(
    number: &BigDecimal,
    (precision, scale): (u64, i64),
    size: Option<usize>,
) -> Result<Vec<u8>, Misfit> {
    check_size(&[], scale)?;
    let scaled = number.with_scale(scale);
    if scaled != *number {
        return Err(format!("it has more than {scale} digits after the point").into());
    } else if scaled.digits() > precision {
        return Err(format!(
            "it has more than {precision} digits, of which {scale} follow the point"
        )
        .into());
    }
    let bytes = scaled.into_bigint_and_scale().0.to_signed_bytes_be();
    let sign = if bytes[0] < 0x80 { 0 } else { 0xff };
    let padding = size
        .unwrap_or(0)
        .min(MAX_DECIMAL_BYTES + 1)
        .saturating_sub(bytes.len());
    let padded = [vec![sign; padding], bytes].concat();
    check_size(&padded, scale)?;
    Ok(padded)
}

impl Time {
    pub fn is_int(self) -> bool {
        matches!(self, Self::Date | Self::OfDay(Unit::Millis))
    }

    fn unit_nanos(self) -> i128 {
        match self {
            Self::Date => SignedDuration::from_hours(24).as_nanos(),
            Self::OfDay(unit) | Self::Instant(unit) | Self::Local(unit) => unit as i128,
        }
    }

    /// Unset for one outside the calendar, such as the largest long.
    pub fn text(self, count: i64) -> Option<String> {
        let elapsed = SignedDuration::try_from_nanos_i128(i128::from(count) * self.unit_nanos())?;
        let time = UNIX_EPOCH.checked_add(elapsed).ok()?;
        match self {
            Self::Date => Some(time.date().to_string()),
            Self::OfDay(_) => (time.date() == UNIX_EPOCH.date()).then(|| time.time().to_string()),
            Self::Instant(_) => Some(format!("{time}Z")),
            Self::Local(_) => Some(time.to_string()),
        }
    }

    pub fn count_of(self, json: Json) -> Result<i64, Misfit> {
        if json.class() == Class::Number {
            return if self.is_int() {
                json.integer::<i32>().map(i64::from)
            } else {
                json.integer()
            };
        }
        let example = match self {
            Self::Date => "a date such as 2026-03-01",
            Self::OfDay(_) => "a time such as 12:00:00",
            Self::Instant(_) => "a time with its offset, such as 2026-03-01T12:00:00Z",
            Self::Local(_) => "a time without an offset, such as 2026-03-01T12:00:00",
        };
        let elapsed = self
            .since_epoch(&json.time()?)
            .ok_or_else(|| format!("it is not {example}"))?;
        if elapsed.as_nanos() % self.unit_nanos() != 0 {
            return Err("it has a finer fraction of a second than its type can hold".into());
        }
        let count = i64::try_from(elapsed.as_nanos() / self.unit_nanos());
        Ok(count.map_err(|_| "it is out of range for its type")?)
    }

    fn since_epoch(self, text: &str) -> Option<SignedDuration> {
        let pieces = match self {
            Self::OfDay(_) => Pieces::parse(&format!("1970-01-01T{text}"))
                .ok()?
                .into_owned(),
            _ => Pieces::parse(text).ok()?,
        };
        let offset = pieces.to_numeric_offset();
        let is_complete = pieces.time().is_none() == matches!(self, Self::Date)
            && offset.is_some() == matches!(self, Self::Instant(_))
            && pieces.time_zone_annotation().is_none();
        let local = pieces.date().to_datetime(pieces.time().unwrap_or_default());
        let ahead = SignedDuration::from_secs(offset.map_or(0, |it| it.seconds().into()));
        is_complete.then(|| local.duration_since(UNIX_EPOCH) - ahead)
    }
}

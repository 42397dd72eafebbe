//! Avro as JSON. `docs/decoding.md` has the mapping.
//!
//! `apache-avro` parses the schemas. Its decoder has no bound on nesting, and builds a tree whose
//! size a few bytes can claim, so payloads are written straight to JSON here.

use std::{collections::HashMap, sync::Arc};

use apache_avro::schema::{InnerDecimalSchema, Name, Schema, UuidSchema};
use base64::{Engine, engine::general_purpose::STANDARD};
use bigdecimal::{BigDecimal, num_bigint::BigInt};
use jiff::{SignedDuration, civil};
use serde_json::{Value, json};
use uuid::Uuid;

use super::json::{Cause, JsonWriter, too_deep};
use crate::model::{limits, varint};

/// Printing a number takes time by the square of its length.
const MAX_DECIMAL_BYTES: usize = 1024;
const MAX_SCALE: u64 = 4096;
const TRUNCATED: &str = "it ends too early";
const UNIX_EPOCH: civil::DateTime = civil::datetime(1970, 1, 1, 0, 0, 0, 0);

pub struct Avro {
    root: Schema,
    named: HashMap<Name, Schema>,
    pub type_name: Option<Arc<str>>,
}

impl Avro {
    pub fn parse<'a>(text: &str, references: impl Iterator<Item = &'a str>) -> Result<Self, Cause> {
        let references = references.map(without_defaults);
        let references = references.collect::<Result<Vec<_>, _>>()?;
        let (root, others) = Schema::parse_str_with_list(&without_defaults(text)?, references)
            .map_err(|error| error.to_string())?;
        let mut named = HashMap::new();
        for schema in others.iter().chain([&root]) {
            collect_named(schema, &mut named);
        }
        Ok(Self {
            type_name: root.name().map(|name| name.fullname(None).into()),
            root,
            named,
        })
    }

    pub fn decode(&self, payload: &[u8], json: &mut JsonWriter) -> Result<(), Cause> {
        // Confluent's serializers write such a value without its length.
        if matches!(self.root, Schema::Bytes) {
            return json.value(&STANDARD.encode(payload));
        }
        let mut decoder = Decoder {
            named: &self.named,
            input: Input(payload),
            json,
        };
        decoder.value(&self.root, 0)?;
        match decoder.input.0.len() {
            0 => Ok(()),
            left => Err(format!("{left} bytes follow its end")),
        }
    }
}

/// Registries hold schemas whose defaults are invalid, and a writer's defaults are never used.
fn without_defaults(text: &str) -> Result<String, Cause> {
    fn strip(value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(strip),
            Value::Object(members) => {
                members.remove("default");
                members.values_mut().for_each(strip);
            }
            _ => {}
        }
    }
    let mut schema = serde_json::from_str(text).map_err(|error| error.to_string())?;
    strip(&mut schema);
    Ok(schema.to_string())
}

fn collect_named(schema: &Schema, named: &mut HashMap<Name, Schema>) {
    let name = match schema {
        Schema::Ref { .. } => return,
        Schema::Array(array) => return collect_named(&array.items, named),
        Schema::Map(map) => return collect_named(&map.types, named),
        Schema::Union(union) => {
            return (union.variants().iter()).for_each(|variant| collect_named(variant, named));
        }
        Schema::Record(record) => {
            (record.fields.iter()).for_each(|field| collect_named(&field.schema, named));
            Some(&record.name)
        }
        other => other.name(),
    };
    named.extend(name.map(|name| (name.clone(), schema.clone())));
}

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn long(&mut self) -> Result<i64, Cause> {
        Ok(varint::take(&mut self.0).ok_or(TRUNCATED)?)
    }

    fn fixed(&mut self, length: usize) -> Result<&'a [u8], Cause> {
        Ok(self.0.split_off(..length).ok_or(TRUNCATED)?)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Cause> {
        Ok(self.fixed(N)?.try_into().map_err(|_| TRUNCATED)?)
    }

    fn bytes(&mut self) -> Result<&'a [u8], Cause> {
        let length = usize::try_from(self.long()?).map_err(|_| "a length is negative")?;
        self.fixed(length)
    }

    fn string(&mut self) -> Result<&'a str, Cause> {
        Ok(str::from_utf8(self.bytes()?).map_err(|_| "a string is not UTF-8")?)
    }

    fn choice<'s, T>(&mut self, choices: &'s [T]) -> Result<&'s T, Cause> {
        let index = self.long()?;
        let chosen = usize::try_from(index).ok().and_then(|at| choices.get(at));
        chosen.ok_or_else(|| format!("a union or an enum has no index {index}"))
    }
}

struct Decoder<'a> {
    named: &'a HashMap<Name, Schema>,
    input: Input<'a>,
    json: &'a mut JsonWriter,
}

impl Decoder<'_> {
    fn value(&mut self, schema: &Schema, depth: usize) -> Result<(), Cause> {
        match schema {
            _ if depth > limits::NESTING => Err(too_deep()),
            Schema::Ref { name } => {
                let named = self.named.get(name);
                self.value(
                    named.ok_or_else(|| format!("{name} is not defined"))?,
                    depth,
                )
            }
            Schema::Union(union) => {
                let variant = self.input.choice(union.variants())?;
                self.value(variant, depth)
            }
            Schema::Record(record) => {
                self.json.raw("{")?;
                for (index, field) in record.fields.iter().enumerate() {
                    self.json.raw(if index == 0 { "" } else { "," })?;
                    self.member(&field.name, &field.schema, depth)?;
                }
                self.json.raw("}")
            }
            Schema::Array(array) => {
                self.blocks(["[", "]"], |decoder| decoder.value(&array.items, depth + 1))
            }
            Schema::Map(map) => self.blocks(["{", "}"], |decoder| {
                let name = decoder.input.string()?;
                decoder.member(name, &map.types, depth)
            }),
            scalar => write_scalar(scalar, &mut self.input, self.json),
        }
    }

    fn member(&mut self, name: &str, schema: &Schema, depth: usize) -> Result<(), Cause> {
        self.json.value(name)?;
        self.json.raw(":")?;
        self.value(schema, depth + 1)
    }

    /// Each item writes something, so the limit on the output bounds a count that is only claimed.
    fn blocks(
        &mut self,
        [open, close]: [&str; 2],
        item: impl Fn(&mut Self) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        self.json.raw(open)?;
        let mut separator = "";
        loop {
            let count = self.input.long()?;
            match count {
                0 => return self.json.raw(close),
                ..0 => _ = self.input.long()?,
                _ => {}
            }
            for _ in 0..count.unsigned_abs() {
                self.json.raw(std::mem::replace(&mut separator, ","))?;
                item(self)?;
            }
        }
    }
}

/// Apart from [`Decoder::value`], so that its locals do not take stack at every level.
#[inline(never)]
fn write_scalar(schema: &Schema, input: &mut Input, json: &mut JsonWriter) -> Result<(), Cause> {
    match schema {
        Schema::Null => json.raw("null"),
        Schema::Boolean => match input.array()? {
            [byte @ ..2] => json.value(&(byte == 1)),
            [byte] => Err(format!("a boolean is {byte}")),
        },
        Schema::Int | Schema::Long => json.value(&input.long()?),
        Schema::Float => json.float(f32::from_le_bytes(input.array()?)),
        Schema::Double => json.float(f64::from_le_bytes(input.array()?)),
        Schema::String | Schema::Uuid(UuidSchema::String) => json.value(input.string()?),
        Schema::Bytes => json.value(&STANDARD.encode(input.bytes()?)),
        Schema::Fixed(fixed) => json.value(&STANDARD.encode(input.fixed(fixed.size)?)),
        Schema::Enum(symbols) => json.value(input.choice(&symbols.symbols)?),
        Schema::Uuid(kind) => {
            let bytes = match kind {
                UuidSchema::Fixed(fixed) => input.fixed(fixed.size)?,
                _ => input.bytes()?,
            };
            let uuid = Uuid::from_slice(bytes).map_err(|error| error.to_string())?;
            json.value(&uuid.to_string())
        }
        Schema::Decimal(decimal) => {
            let unscaled = match &decimal.inner {
                InnerDecimalSchema::Bytes => input.bytes()?,
                InnerDecimalSchema::Fixed(fixed) => input.fixed(fixed.size)?,
            };
            json.value(&decimal_text(unscaled, decimal.scale as i64)?)
        }
        Schema::BigDecimal => {
            let mut parts = Input(input.bytes()?);
            json.value(&decimal_text(parts.bytes()?, parts.long()?)?)
        }
        Schema::Duration(_) => {
            let mut part = || input.array().map(u32::from_le_bytes);
            json.value(&json!({"months": part()?, "days": part()?, "millis": part()?}))
        }
        time => {
            let count = input.long()?;
            match time_text(time, count) {
                Some(text) => json.value(&text),
                None => json.value(&count),
            }
        }
    }
}

fn decimal_text(unscaled: &[u8], scale: i64) -> Result<String, Cause> {
    if unscaled.len() > MAX_DECIMAL_BYTES || scale.unsigned_abs() > MAX_SCALE {
        return Err(format!(
            "a decimal has over {MAX_DECIMAL_BYTES} bytes, or a scale above {MAX_SCALE}"
        ));
    }
    Ok(BigDecimal::new(BigInt::from_signed_bytes_be(unscaled), scale).to_plain_string())
}

/// Unset for one outside the calendar, such as the largest long.
fn time_text(schema: &Schema, count: i64) -> Option<String> {
    use Schema::*;
    let elapsed = match schema {
        Date => SignedDuration::from_secs(count.checked_mul(86_400)?),
        TimeMillis | TimestampMillis | LocalTimestampMillis => SignedDuration::from_millis(count),
        TimeMicros | TimestampMicros | LocalTimestampMicros => SignedDuration::from_micros(count),
        _ => SignedDuration::from_nanos(count),
    };
    let time = UNIX_EPOCH.checked_add(elapsed).ok()?;
    match schema {
        Date => Some(time.date().to_string()),
        TimeMillis | TimeMicros => {
            (time.date() == UNIX_EPOCH.date()).then(|| time.time().to_string())
        }
        TimestampMillis | TimestampMicros | TimestampNanos => Some(format!("{time}Z")),
        _ => Some(time.to_string()),
    }
}

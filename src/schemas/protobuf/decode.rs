//! Protobuf as its standard JSON, but with the schema's own field names and with default values.
//!
//! A payload is written straight to JSON, since building a `DynamicMessage` takes most of the time.
//!
//! Invariant: where `prost-reflect` gives a value, this gives the same one, but for a wrapped float
//! that is not finite, of which it makes null.

use std::collections::{BTreeMap, HashMap};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Buf;
use prost::{
    Message,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, key_len, skip_field},
};
use prost_reflect::{DynamicMessage, Kind, MessageDescriptor, ReflectMessage, SerializeOptions};

use super::{
    BYTES_MEMBER, TYPE_MEMBER, TYPE_URL_PREFIX,
    layout::{Field, Form, Layout, Layouts, Shape},
};
use crate::{
    model::{limits, varint::from_zigzag},
    schemas::json::{Cause, JsonWriter, too_deep},
};

pub const OPTIONS: SerializeOptions = SerializeOptions::new()
    .use_proto_field_name(true)
    .skip_default_fields(false);
const NOT_TEXT: &str = "a string is not UTF-8";
const TRUNCATED: &str = "it ends too early";

/// One value on the wire. The default is every type's default value.
#[derive(Clone, Copy, Default)]
struct Item<'a> {
    /// The index of its field.
    field: usize,
    number: u64,
    bytes: &'a [u8],
}

struct Decoder<'a> {
    layouts: &'a Layouts,
    json: &'a mut JsonWriter,
}

pub fn decode(
    layouts: &Layouts,
    layout: &Layout,
    bytes: &[u8],
    json: &mut JsonWriter,
) -> Result<(), Cause> {
    let is_too_many = |count| count > limits::VALUE_ITEMS;
    if is_too_many(bytes.len()) && count_items(&layout.descriptor, bytes, 0).is_none_or(is_too_many)
    {
        return Err(format!(
            "it is damaged, or has over {} fields and list items",
            limits::VALUE_ITEMS
        ));
    }
    let whole = Item {
        bytes,
        ..Item::default()
    };
    Decoder { layouts, json }.message(layout, &[whole], 0)
}

impl Decoder<'_> {
    /// The parts of a message that comes more than once are merged.
    fn message(&mut self, layout: &Layout, parts: &[Item], depth: usize) -> Result<(), Cause> {
        if depth >= limits::NESTING {
            return Err(too_deep());
        }
        match (layout.form, &layout.fields[..]) {
            (Form::Object, fields) => {
                self.json.raw("{")?;
                self.members(fields, parts, self.json.len(), depth)
            }
            (Form::Wrapper, [field]) => {
                self.single(field, &read_items(&layout.fields, parts)?, depth)
            }
            (Form::Any, fields) => self.any(&read_items(fields, parts)?, depth),
            _ => self.by_reflection(layout, parts, depth),
        }
    }

    /// Writes the rest of the object whose content begins at `start`.
    fn members(
        &mut self,
        fields: &[Field],
        parts: &[Item],
        start: usize,
        depth: usize,
    ) -> Result<(), Cause> {
        let items = read_items(fields, parts)?;
        let mut rest = &items[..];
        for (index, field) in fields.iter().enumerate() {
            let own;
            (own, rest) = rest.split_at(rest.iter().take_while(|it| it.field == index).count());
            if own.is_empty() && field.is_optional {
                continue;
            }
            self.json.separate(start)?;
            self.json.raw(&field.key)?;
            match field.shape {
                Shape::Single => self.single(field, own, depth + 1)?,
                Shape::List => self.list(field, own, depth + 1)?,
                Shape::Map => self.map(field, own, depth + 1)?,
            }
        }
        self.json.raw("}")
    }

    fn any(&mut self, items: &[Item], depth: usize) -> Result<(), Cause> {
        let last = |field| items.iter().copied().rfind(|item| item.field == field);
        let [url, content] = [0, 1].map(|field| last(field).unwrap_or_default());
        let url = str::from_utf8(url.bytes).map_err(|_| NOT_TEXT)?;
        let start = self.json.len();
        let expanded = (self.layouts.named_by(url))
            .and_then(|inner| self.expand_any(url, inner, content, depth).ok());
        expanded.map_or_else(|| self.unexpanded(start, url, content.bytes), Ok)
    }

    fn expand_any(
        &mut self,
        url: &str,
        inner: &Layout,
        content: Item,
        depth: usize,
    ) -> Result<(), Cause> {
        let start = self.begin_typed(url)?;
        if inner.form == Form::Object {
            return self.members(&inner.fields, &[content], start, depth);
        }
        self.json.key("value", start)?;
        self.message(inner, &[content], depth + 1)?;
        self.json.raw("}")
    }

    /// Replaces what was written from `start` on, so that one odd field does not cost the others.
    fn unexpanded(&mut self, start: usize, url: &str, content: &[u8]) -> Result<(), Cause> {
        self.json.check_room()?;
        self.json.truncate(start);
        let start = self.begin_typed(url)?;
        self.json.key(BYTES_MEMBER, start)?;
        self.json.value(&STANDARD.encode(content))?;
        self.json.raw("}")
    }

    /// Returns where the object's content begins.
    fn begin_typed(&mut self, url: &str) -> Result<usize, Cause> {
        self.json.raw("{")?;
        let start = self.json.len();
        self.json.key(TYPE_MEMBER, start)?;
        self.json.value(url).map(|()| start)
    }

    /// Of a scalar that comes more than once, the last counts.
    fn single(&mut self, field: &Field, items: &[Item], depth: usize) -> Result<(), Cause> {
        match field.message {
            Some(index) => self.message(self.layouts.at(index), items, depth),
            None => write_scalar(&field.kind, items.last().copied(), self.json),
        }
    }

    fn list(&mut self, field: &Field, items: &[Item], depth: usize) -> Result<(), Cause> {
        self.json.raw("[")?;
        let start = self.json.len();
        for &item in items {
            self.json.separate(start)?;
            self.single(field, &[item], depth)?;
        }
        self.json.raw("]")
    }

    /// Of a key that comes more than once, the last counts.
    fn map(&mut self, field: &Field, entries: &[Item], depth: usize) -> Result<(), Cause> {
        let entry = field.message.map(|index| self.layouts.at(index));
        let Some(fields @ [key, value]) = entry.map(|it| &it.fields[..]) else {
            return Err(format!("the map in field {} has no key", field.number));
        };
        let mut values = BTreeMap::new();
        for &entry in entries {
            let mut items = read_items(fields, &[entry])?;
            let count = items.partition_point(|item| item.field == 0);
            let last = items.drain(..count).next_back();
            let mut text = JsonWriter::new(usize::MAX, 0);
            write_scalar(&key.kind, last, &mut text)?;
            values.insert(text.finish()?, items);
        }
        self.json.raw("{")?;
        let start = self.json.len();
        for (key, items) in values {
            self.json.separate(start)?;
            match key.starts_with('"') {
                true => self.json.raw(&key)?,
                false => self.json.value(&key)?,
            }
            self.json.raw(":")?;
            self.single(value, &items, depth + 1)?;
        }
        self.json.raw("}")
    }

    #[inline(never)]
    fn by_reflection(
        &mut self,
        layout: &Layout,
        parts: &[Item],
        depth: usize,
    ) -> Result<(), Cause> {
        let mut message = DynamicMessage::new(layout.descriptor.clone());
        for part in parts {
            (message.merge(part.bytes)).map_err(|error| error.to_string())?;
        }
        let start = self.json.len();
        if has_valid_nanos(&message)
            && (message.serialize_with_options(&mut self.json.serializer(depth), &OPTIONS)).is_ok()
        {
            return Ok(());
        }
        self.unexpanded(
            start,
            &format!("{TYPE_URL_PREFIX}{}", layout.name),
            &message.encode_to_vec(),
        )
    }
}

/// The library would carry other nanoseconds over into the seconds.
fn has_valid_nanos(message: &DynamicMessage) -> bool {
    let seconds = message
        .get_field_by_name("seconds")
        .and_then(|it| it.as_i64());
    let nanos = message
        .get_field_by_name("nanos")
        .and_then(|it| it.as_i32());
    seconds.zip(nanos).is_none_or(|(seconds, nanos)| {
        let has_right_sign = match message.descriptor().name() {
            "Duration" => seconds.signum() * i64::from(nanos.signum()) >= 0,
            _ => nanos >= 0,
        };
        has_right_sign && nanos.unsigned_abs() < 1_000_000_000
    })
}

/// The values of the known fields, by field, and then in the order of the wire.
fn read_items<'a>(fields: &[Field], parts: &[Item<'a>]) -> Result<Vec<Item<'a>>, Cause> {
    let mut items = Vec::with_capacity(fields.len());
    let mut oneof_members = 0;
    for mut rest in parts.iter().map(|part| part.bytes) {
        while !rest.is_empty() {
            let (number, wire_type) = decode_key(&mut rest).map_err(|error| error.to_string())?;
            let index = fields
                .binary_search_by_key(&number, |field| field.number)
                .ok();
            // As in Java, a field that has another wire type than its own counts as unknown.
            let Some(index) = index.filter(|&index| fields[index].accepts(wire_type)) else {
                skip_field(wire_type, number, &mut rest, DecodeContext::default())
                    .map_err(|error| error.to_string())?;
                continue;
            };
            let field = &fields[index];
            oneof_members += usize::from(field.oneof.is_some());
            if wire_type == field.wire_type && wire_type == WireType::StartGroup {
                items.push(read_group(index, number, &mut rest)?);
            } else if wire_type == field.wire_type {
                items.push(read_item(index, wire_type, &mut rest)?);
            } else {
                let mut packed = read_item(index, wire_type, &mut rest)?.bytes;
                while !packed.is_empty() {
                    items.push(read_item(index, field.wire_type, &mut packed)?);
                }
            }
        }
    }
    if oneof_members > 1 {
        drop_replaced(fields, &mut items);
    }
    items.sort_by_key(|item| item.field);
    Ok(items)
}

#[inline]
fn read_item<'a>(field: usize, wire: WireType, rest: &mut &'a [u8]) -> Result<Item<'a>, Cause> {
    let number = match wire {
        WireType::SixtyFourBit => rest.try_get_u64_le().map_err(|_| TRUNCATED)?,
        WireType::ThirtyTwoBit => rest.try_get_u32_le().map_err(|_| TRUNCATED)?.into(),
        _ => decode_varint(rest).map_err(|error| error.to_string())?,
    };
    let bytes = match wire {
        WireType::LengthDelimited => rest.split_off(..number as usize).ok_or(TRUNCATED)?,
        _ => &[],
    };
    Ok(Item {
        field,
        number,
        bytes,
    })
}

#[cold]
fn read_group<'a>(field: usize, number: u32, rest: &mut &'a [u8]) -> Result<Item<'a>, Cause> {
    let whole = *rest;
    skip_field(WireType::StartGroup, number, rest, DecodeContext::default())
        .map_err(|error| error.to_string())?;
    Ok(Item {
        field,
        number: 0,
        bytes: &whole[..whole.len() - rest.len() - key_len(number)],
    })
}

/// A member of a oneof clears what came before it of the others.
fn drop_replaced(fields: &[Field], items: &mut Vec<Item>) {
    let mut last_fields = HashMap::new();
    items.reverse();
    items.retain(|item| {
        let Some(oneof) = fields[item.field].oneof else {
            return true;
        };
        let last = last_fields.entry(oneof).or_insert(Some(item.field));
        last.take_if(|field| *field != item.field);
        last.is_some()
    });
    items.reverse();
}

/// Apart from [`Decoder::message`], so that its locals do not take stack at every level.
#[inline(never)]
fn write_scalar(kind: &Kind, item: Option<Item>, json: &mut JsonWriter) -> Result<(), Cause> {
    let Item { number, bytes, .. } = item.unwrap_or_default();
    match kind {
        Kind::Bool => json.value(&(number != 0)),
        Kind::Int32 | Kind::Sfixed32 => json.value(&(number as i32)),
        Kind::Uint32 | Kind::Fixed32 => json.value(&(number as u32)),
        Kind::Sint32 => json.value(&from_zigzag((number as u32).into())),
        Kind::Int64 | Kind::Sfixed64 => json.quoted(number as i64),
        Kind::Uint64 | Kind::Fixed64 => json.quoted(number),
        Kind::Sint64 => json.quoted(from_zigzag(number)),
        Kind::Float => json.float(f32::from_bits(number as u32)),
        Kind::Double => json.float(f64::from_bits(number)),
        Kind::String => json.value(str::from_utf8(bytes).map_err(|_| NOT_TEXT)?),
        Kind::Bytes => json.value(&STANDARD.encode(bytes)),
        Kind::Enum(values) if values.full_name() == "google.protobuf.NullValue" => json.raw("null"),
        Kind::Enum(values) if item.is_none() => json.value(values.default_value().name()),
        Kind::Enum(values) => match values.get_value(number as i32) {
            Some(value) => json.value(value.name()),
            None => json.value(&(number as i32)),
        },
        Kind::Message(message) => Err(format!("{} is unknown", message.full_name())),
    }
}

/// No fewer than decoding would make. Where the type is unknown, each byte counts as one.
fn count_items(message: &MessageDescriptor, mut bytes: &[u8], depth: usize) -> Option<usize> {
    if depth > limits::NESTING || message.full_name() == "google.protobuf.Any" {
        return Some(bytes.len());
    }
    let mut count = 0;
    while !bytes.is_empty() {
        let (number, wire_type) = decode_key(&mut bytes).ok()?;
        let before = bytes.len();
        count += 1 + if wire_type == WireType::LengthDelimited {
            let length = decode_varint(&mut bytes).ok()?;
            let content = bytes.split_off(..usize::try_from(length).ok()?)?;
            match message.get_field(number).map(|field| field.kind()) {
                Some(Kind::Message(inner)) => count_items(&inner, content, depth + 1)?,
                Some(Kind::String | Kind::Bytes) => 0,
                Some(Kind::Float | Kind::Double) => content.len() / 4,
                _ => content.len(),
            }
        } else {
            skip_field(wire_type, number, &mut bytes, DecodeContext::default()).ok()?;
            (before - bytes.len()) * usize::from(wire_type == WireType::StartGroup)
        };
    }
    Some(count)
}

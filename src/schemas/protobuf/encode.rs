//! Writes Protobuf's JSON as a payload, with fields in the order of their numbers.

use std::borrow::Cow;

use prost::{
    Message,
    encoding::{WireType, encode_key, encode_varint},
};
use prost_reflect::{DynamicMessage, Kind, Syntax};

use super::{
    BYTES_MEMBER, TYPE_MEMBER, TYPE_URL_PREFIX,
    layout::{Field, Form, Layout, Layouts, Shape},
};
use crate::{
    model::{limits, varint},
    schemas::{
        input::{Class, Json, Members, Misfit, check_unique, float_of, integer_of},
        json::too_deep,
    },
};

struct Encoder<'a> {
    layouts: &'a Layouts,
    output: &'a mut Vec<u8>,
}

pub fn encode(
    layouts: &Layouts,
    layout: &Layout,
    json: Json,
    output: &mut Vec<u8>,
) -> Result<(), Misfit> {
    Encoder { layouts, output }.message(layout, json, 0)
}

impl Encoder<'_> {
    fn message(&mut self, layout: &Layout, json: Json, depth: usize) -> Result<(), Misfit> {
        if depth >= limits::NESTING {
            return Err(too_deep().into());
        }
        match (layout.form, &layout.fields[..]) {
            (Form::Object, _) => self.fields(layout, json.members()?, depth),
            (Form::Wrapper, [field]) => self.single(field, json, depth),
            (Form::Any, _) => self.any(json.members()?, depth),
            _ => self.by_reflection(layout, json),
        }
    }

    fn fields(&mut self, layout: &Layout, members: Members, depth: usize) -> Result<(), Misfit> {
        let mut given = Vec::with_capacity(members.len());
        for (place, (name, value)) in members.iter().enumerate() {
            let unknown =
                || Misfit::from(format!("{} has no such field", layout.name)).within(name);
            given.push((
                layout.index_of(name, place).ok_or_else(unknown)?,
                name,
                *value,
            ));
        }
        given.sort_by_key(|(index, ..)| *index);
        if let Some([_, (_, name, _)]) = given.array_windows().find(|[a, b]| a.0 == b.0) {
            return Err(Misfit::repeated().within(name));
        }
        given.retain(|&(index, _, value)| {
            value.class() != Class::Null || layout.fields[index].takes_null()
        });
        let mut oneofs = Vec::new();
        for &(index, name, value) in &given {
            let field = &layout.fields[index];
            if let Some(oneof) = field.oneof {
                if let Some((_, other)) = oneofs.iter().find(|(it, _)| *it == oneof) {
                    return Err(
                        Misfit::from(format!("it is in one oneof with {other}")).within(name)
                    );
                }
                oneofs.push((oneof, name));
            }
            let written = match field.shape {
                Shape::Single => self.single(field, value, depth + 1),
                Shape::List => self.list(field, value, depth + 1),
                Shape::Map => self.map(field, value, depth + 1),
            };
            written.map_err(|misfit| misfit.within(name))?;
        }
        let is_missing = |index: &&usize| given.binary_search_by_key(*index, |it| it.0).is_err();
        layout
            .required
            .iter()
            .find(is_missing)
            .map_or(Ok(()), |&index| {
                Err(Misfit::from("it is missing, and is required")
                    .within(&layout.fields[index].name))
            })
    }

    /// A field without presence is left out while it has its default value, as every serializer does.
    fn single(&mut self, field: &Field, json: Json, depth: usize) -> Result<(), Misfit> {
        let start = self.output.len();
        encode_key(field.number, field.wire_type, self.output);
        let value_start = self.output.len();
        self.value(field, json, depth)?;
        if !field.is_optional && self.output[value_start..].iter().all(|&byte| byte == 0) {
            self.output.truncate(start);
        }
        Ok(())
    }

    fn value(&mut self, field: &Field, json: Json, depth: usize) -> Result<(), Misfit> {
        let Some(layout) = field.message.map(|index| self.layouts.at(index)) else {
            return write_scalar(&field.kind, json, self.output);
        };
        if field.wire_type == WireType::StartGroup {
            self.message(layout, json, depth)?;
            encode_key(field.number, WireType::EndGroup, self.output);
            return Ok(());
        }
        self.delimited(|encoder| encoder.message(layout, json, depth))
    }

    fn delimited(
        &mut self,
        write: impl FnOnce(&mut Self) -> Result<(), Misfit>,
    ) -> Result<(), Misfit> {
        // Most lengths take one byte, so nothing has to move.
        self.output.push(0);
        let start = self.output.len();
        write(self)?;
        let mut length = [0; 10];
        let size = varint::write_unsigned(&mut length, (self.output.len() - start) as u64);
        self.output
            .splice(start - 1..start, length[..size].iter().copied());
        Ok(())
    }

    fn list(&mut self, field: &Field, json: Json, depth: usize) -> Result<(), Misfit> {
        let items = json.items()?;
        let write_all = |encoder: &mut Self| {
            items.iter().enumerate().try_for_each(|(index, &item)| {
                if !field.is_packed {
                    encode_key(field.number, field.wire_type, encoder.output);
                }
                (encoder.value(field, item, depth)).map_err(|misfit| misfit.within(index))
            })
        };
        if !field.is_packed || items.is_empty() {
            return write_all(self);
        }
        encode_key(field.number, WireType::LengthDelimited, self.output);
        self.delimited(write_all)
    }

    fn map(&mut self, field: &Field, json: Json, depth: usize) -> Result<(), Misfit> {
        let entry = field
            .message
            .map(|index| &self.layouts.at(index).fields[..]);
        let Some([key, value]) = entry else {
            return Err("the map has no key in the schema".into());
        };
        let members = json.members()?;
        // "1" and "01" are one key of a map of numbers.
        let is_text = key.kind == Kind::String;
        check_unique(members.iter().map(|(name, _)| {
            match (!is_text).then(|| integer_of::<i128>(name)) {
                Some(Ok(number)) => number.to_string().into(),
                _ => Cow::Borrowed(&**name),
            }
        }))?;
        for (name, json) in members {
            encode_key(field.number, WireType::LengthDelimited, self.output);
            let written = self.delimited(|encoder| {
                encode_key(key.number, key.wire_type, encoder.output);
                write_text(&key.kind, &name, encoder.output)?;
                encode_key(value.number, value.wire_type, encoder.output);
                encoder.value(value, json, depth + 1)
            });
            written.map_err(|misfit| misfit.within(name))?;
        }
        Ok(())
    }

    fn any(&mut self, mut members: Members, depth: usize) -> Result<(), Misfit> {
        if members.is_empty() {
            return Ok(());
        }
        let place = members.iter().position(|(name, _)| name == TYPE_MEMBER);
        let place = place.ok_or_else(|| format!("an Any needs the member `{TYPE_MEMBER}`"))?;
        let url = (members.remove(place).1.text()).map_err(|misfit| misfit.within(TYPE_MEMBER))?;
        encode_key(1, WireType::LengthDelimited, self.output);
        put_bytes(self.output, url.as_bytes());
        encode_key(2, WireType::LengthDelimited, self.output);
        self.delimited(
            |encoder| match (encoder.layouts.named_by(&url), &members[..]) {
                (_, [(name, content)]) if name == BYTES_MEMBER => encoder.unexpanded(*content),
                (None, _) => Err(Misfit::from("the schema lacks that type").within(TYPE_MEMBER)),
                (Some(inner), _) if inner.form == Form::Object => {
                    encoder.fields(inner, members, depth)
                }
                (Some(inner), [(name, value)]) if name == "value" => {
                    (encoder.message(inner, *value, depth + 1))
                        .map_err(|misfit| misfit.within(name))
                }
                _ => {
                    Err("an Any of a well-known type has exactly one other member, `value`".into())
                }
            },
        )
    }

    fn unexpanded(&mut self, content: Json) -> Result<(), Misfit> {
        self.output.extend(
            content
                .base64()
                .map_err(|misfit| misfit.within(BYTES_MEMBER))?,
        );
        Ok(())
    }

    #[inline(never)]
    fn by_reflection(&mut self, layout: &Layout, json: Json) -> Result<(), Misfit> {
        if json.class() == Class::Object
            && let members = json.members()?
            && let Some((_, content)) = members.iter().find(|(name, _)| name == BYTES_MEMBER)
            && let Some((_, url)) = members.iter().find(|(name, _)| name == TYPE_MEMBER)
            && members.len() == 2
            && url
                .text()
                .is_ok_and(|url| url.strip_prefix(TYPE_URL_PREFIX) == Some(&layout.name))
        {
            return self.unexpanded(*content);
        }
        json.check_tree()?;
        if matches!(
            &*layout.name,
            "google.protobuf.Timestamp" | "google.protobuf.Duration"
        ) {
            json.time()?;
        }
        let mut reader = serde_json::Deserializer::from_str(json.raw());
        let message = DynamicMessage::deserialize(layout.descriptor.clone(), &mut reader);
        // The library's own message would quote the value.
        let message = message.map_err(|_| format!("it is not the JSON of a {}", layout.name))?;
        self.output.extend(message.encode_to_vec());
        Ok(())
    }
}

fn put_bytes(output: &mut Vec<u8>, content: &[u8]) {
    encode_varint(content.len() as u64, output);
    output.extend_from_slice(content);
}

#[inline(never)]
fn write_scalar(kind: &Kind, json: Json, output: &mut Vec<u8>) -> Result<(), Misfit> {
    match kind {
        Kind::Bool => output.push(json.boolean()?.into()),
        Kind::String => put_bytes(output, json.text()?.as_bytes()),
        Kind::Bytes => put_bytes(output, &json.base64()?),
        Kind::Enum(values) => {
            let is_open = values.parent_file().syntax() == Syntax::Proto3;
            let number = match json.class() {
                Class::Null if values.full_name() == "google.protobuf.NullValue" => Some(0),
                Class::Number => {
                    Some(json.integer()?).filter(|&it| is_open || values.get_value(it).is_some())
                }
                _ => values
                    .get_value_by_name(&json.text()?)
                    .map(|it| it.number()),
            };
            let number =
                number.ok_or_else(|| format!("it is no value of {}", values.full_name()))?;
            encode_varint(i64::from(number) as u64, output);
        }
        _ => return write_text(kind, &json.digits()?, output),
    }
    Ok(())
}

/// For a number, which may have been in quotes, and for a map's key.
fn write_text(kind: &Kind, text: &str, output: &mut Vec<u8>) -> Result<(), Misfit> {
    match kind {
        Kind::Int32 => encode_varint(i64::from(integer_of::<i32>(text)?) as u64, output),
        Kind::Int64 => encode_varint(integer_of::<i64>(text)? as u64, output),
        Kind::Uint32 => encode_varint(integer_of::<u32>(text)?.into(), output),
        Kind::Uint64 => encode_varint(integer_of(text)?, output),
        Kind::Sint32 => varint::put(output, integer_of::<i32>(text)?.into()),
        Kind::Sint64 => varint::put(output, integer_of(text)?),
        Kind::Fixed32 => output.extend(integer_of::<u32>(text)?.to_le_bytes()),
        Kind::Fixed64 => output.extend(integer_of::<u64>(text)?.to_le_bytes()),
        Kind::Sfixed32 => output.extend(integer_of::<i32>(text)?.to_le_bytes()),
        Kind::Sfixed64 => output.extend(integer_of::<i64>(text)?.to_le_bytes()),
        Kind::Float => output.extend(float_of::<f32>(text)?.to_le_bytes()),
        Kind::Double => output.extend(float_of::<f64>(text)?.to_le_bytes()),
        Kind::Bool => output.push(
            text.parse::<bool>()
                .map_err(|_| "it is not true or false")?
                .into(),
        ),
        _ => put_bytes(output, text.as_bytes()),
    }
    Ok(())
}

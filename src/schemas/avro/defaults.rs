//! Writes a field's default, which a schema gives in Avro's own JSON and without logical types.

use serde_json::Value;

use super::{Avro, Field, Kind, encode::put_bytes};
use crate::{
    model::{limits, varint},
    schemas::input::Misfit,
};

/// A default can leave out fields whose own defaults do so too, and thus be far larger than its text.
const MAX_VALUES: usize = 100_000;

impl Avro {
    pub(super) fn write_default_of(
        &self,
        field: &Field,
        depth: usize,
        output: &mut Vec<u8>,
    ) -> Result<(), Misfit> {
        let default = (field.default.as_ref()).ok_or("it is missing, and has no default")?;
        let mut writer = DefaultWriter {
            avro: self,
            output,
            values_left: MAX_VALUES,
        };
        let written = writer.write(field.type_index, default, depth);
        Ok(written.ok_or("it is missing, and its default in the schema is not valid")?)
    }
}

struct DefaultWriter<'a> {
    avro: &'a Avro,
    output: &'a mut Vec<u8>,
    values_left: usize,
}

impl DefaultWriter<'_> {
    fn write(&mut self, type_index: usize, value: &Value, depth: usize) -> Option<()> {
        self.values_left = self.values_left.checked_sub(1)?;
        (depth <= limits::NESTING && self.output.len() <= limits::DECODED_BYTES).then_some(())?;
        let output = &mut *self.output;
        // Java writes a float that is not finite as a string.
        let float = || value.as_f64().or_else(|| value.as_str()?.parse().ok());
        match (&self.avro.types[type_index].kind, value) {
            (Kind::Null, Value::Null) => {}
            (Kind::Boolean, &Value::Bool(is_set)) => output.push(is_set.into()),
            (Kind::Int, _) => varint::put(output, i32::try_from(value.as_i64()?).ok()?.into()),
            (Kind::Long | Kind::Time(_), _) => varint::put(output, value.as_i64()?),
            (Kind::Float, _) => output.extend((float()? as f32).to_le_bytes()),
            (Kind::Double, _) => output.extend(float()?.to_le_bytes()),
            (Kind::String { .. }, Value::String(text)) => put_bytes(output, text.as_bytes()),
            (Kind::Enum(symbols), Value::String(symbol)) => {
                varint::put(output, symbols.iter().position(|it| it == symbol)? as i64);
            }
            (Kind::Binary(size, meaning), Value::String(text)) => {
                let content: Vec<u8> = text
                    .chars()
                    .map(|it| it.try_into().ok())
                    .collect::<Option<_>>()?;
                meaning.allows(&content).then_some(())?;
                match size {
                    None => put_bytes(output, &content),
                    Some(size) => output.extend((content.len() == *size).then_some(content)?),
                }
            }
            (Kind::Record(record), Value::Object(members)) => {
                for field in &record.fields {
                    let value = members.get(&field.name).or(field.default.as_ref())?;
                    self.write(field.type_index, value, depth + 1)?;
                }
            }
            (&Kind::Array(item_type), Value::Array(items)) => {
                for item in items {
                    varint::put(self.output, 1);
                    self.write(item_type, item, depth + 1)?;
                }
                self.output.push(0);
            }
            (&Kind::Map(value_type), Value::Object(members)) => {
                for (name, value) in members {
                    varint::put(self.output, 1);
                    put_bytes(self.output, name.as_bytes());
                    self.write(value_type, value, depth + 1)?;
                }
                self.output.push(0);
            }
            // Since Avro 1.12 it is the first branch that fits, and before that it had to be the first.
            (Kind::Union(branches), _) => {
                let start = output.len();
                (0..).zip(branches).find_map(|(index, branch)| {
                    self.output.truncate(start);
                    varint::put(self.output, index);
                    self.write(branch.type_index, value, depth)
                })?;
            }
            _ => return None,
        }
        Some(())
    }
}

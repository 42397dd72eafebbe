//! Writes an Avro payload as JSON.

use std::{fmt::Display, sync::Arc};

use super::{Avro, BRANCHES_MEMBER, Branch, Kind, Record, TYPE_MEMBER, Type};
use crate::{
    model::{limits, varint},
    schemas::{
        input::{Class, push_step},
        json::{Cause, JsonWriter, too_deep},
    },
};

const TRUNCATED: &str = "it ends too early";

impl Avro {
    /// It sets `type_name` even if it then fails.
    pub fn decode(
        &self,
        payload: &[u8],
        type_name: &mut Option<Arc<str>>,
        json: &mut JsonWriter,
    ) -> Result<(), Cause> {
        let root = &self.types[self.root];
        *type_name = root.is_named.then(|| root.name.clone());
        match &root.kind {
            // Confluent's serializers write such a value without its length.
            Kind::Binary(None, meaning) => return meaning.write_json(payload, json),
            Kind::Union(branches) => {
                let branch = Input(payload).choice(branches)?;
                *type_name = Some(self.types[branch.type_index].name.clone());
            }
            _ => {}
        }
        let mut decoder = Decoder {
            avro: self,
            input: Input(payload),
            path: String::new(),
            record_start: None,
            branches: json.of_same_limit(),
            json,
        };
        decoder.value(root, 0)?;
        match decoder.input.0.len() {
            0 => Ok(()),
            left => Err(format!("{left} bytes follow its end")),
        }
    }
}

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn long(&mut self) -> Result<i64, Cause> {
        Ok(varint::take(&mut self.0).ok_or(TRUNCATED)?)
    }

    fn int(&mut self) -> Result<i64, Cause> {
        let number = i32::try_from(self.long()?);
        Ok(number.map_err(|_| "an int has more than 32 bits")?.into())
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
    avro: &'a Avro,
    input: Input<'a>,
    json: &'a mut JsonWriter,
    /// The JSON Pointer to the present value. It stays empty if no union has branches that are alike.
    path: String,
    /// Where the part of `path` begins that is within the innermost record.
    record_start: Option<usize>,
    /// The members of [`BRANCHES_MEMBER`] for all open records, each after a comma.
    branches: JsonWriter,
}

impl Decoder<'_> {
    fn value(&mut self, of: &Type, depth: usize) -> Result<(), Cause> {
        match &of.kind {
            _ if depth > limits::NESTING => Err(too_deep()),
            Kind::Union(branches) => {
                let branch = self.input.choice(branches)?;
                self.branch(branch, depth)
            }
            Kind::Record(record) => self.record(record, None, depth),
            &Kind::Array(items) => self.blocks(["[", "]"], |decoder, index| {
                decoder.child(index, items, depth)
            }),
            &Kind::Map(values) => self.blocks(["{", "}"], |decoder, _| {
                let name = decoder.input.string()?;
                decoder.json.value(name)?;
                decoder.json.raw(":")?;
                decoder.child(name, values, depth)
            }),
            scalar => write_scalar(scalar, &mut self.input, self.json),
        }
    }

    #[inline]
    fn child(&mut self, step: impl Display, type_index: usize, depth: usize) -> Result<(), Cause> {
        let length = self.path.len();
        if self.avro.has_alike_branches {
            push_step(&mut self.path, step);
        }
        self.value(&self.avro.types[type_index], depth + 1)?;
        self.path.truncate(length);
        Ok(())
    }

    fn branch(&mut self, branch: &Branch, depth: usize) -> Result<(), Cause> {
        let of = &self.avro.types[branch.type_index];
        match &of.kind {
            _ if branch.alike.is_empty() => return self.value(of, depth),
            Kind::Record(record) if !record.indexes.contains_key(TYPE_MEMBER) => {
                return self.record(record, Some(&of.name), depth);
            }
            _ => {}
        }
        let start = self.json.len();
        self.value(of, depth)?;
        let is_alike = branch.alike.contains(&Class::of(self.json.since(start)));
        if let Some(record_start) = self.record_start.filter(|_| is_alike) {
            self.branches.raw(",")?;
            self.branches.value(&self.path[record_start..])?;
            self.branches.raw(":")?;
            self.branches.value(&*of.name)?;
        }
        Ok(())
    }

    fn record(&mut self, record: &Record, name: Option<&str>, depth: usize) -> Result<(), Cause> {
        let (outer, first_branch) = (
            self.record_start.replace(self.path.len()),
            self.branches.len(),
        );
        self.json.raw("{")?;
        let start = self.json.len();
        if let Some(name) = name {
            self.json.key(TYPE_MEMBER, start)?;
            self.json.value(name)?;
        }
        for field in &record.fields {
            self.json.separate(start)?;
            self.json.raw(&field.key)?;
            self.child(&field.name, field.type_index, depth)?;
        }
        if let [_comma, members @ ..] = self.branches.since(first_branch) {
            self.json.key(BRANCHES_MEMBER, start)?;
            self.json.raw("{")?;
            self.json.raw(&String::from_utf8_lossy(members))?;
            self.json.raw("}")?;
            self.branches.truncate(first_branch);
        }
        self.record_start = outer;
        self.json.raw("}")
    }

    /// Each item writes something, so the limit on the output bounds a count that is only claimed.
    fn blocks(
        &mut self,
        [open, close]: [&str; 2],
        item: impl Fn(&mut Self, usize) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        self.json.raw(open)?;
        let (start, mut index) = (self.json.len(), 0);
        loop {
            let count = self.input.long()?;
            match count {
                0 => return self.json.raw(close),
                ..0 => _ = self.input.long()?,
                _ => {}
            }
            for _ in 0..count.unsigned_abs() {
                self.json.separate(start)?;
                item(self, index)?;
                index += 1;
            }
        }
    }
}

/// Apart from [`Decoder::value`], so that its locals do not take stack at every level.
#[inline(never)]
fn write_scalar(kind: &Kind, input: &mut Input, json: &mut JsonWriter) -> Result<(), Cause> {
    match kind {
        Kind::Boolean => match input.array()? {
            [byte @ ..2] => json.value(&(byte == 1)),
            [byte] => Err(format!("a boolean is {byte}")),
        },
        Kind::Int => json.value(&input.int()?),
        Kind::Long => json.value(&input.long()?),
        Kind::Float => json.float(f32::from_le_bytes(input.array()?)),
        Kind::Double => json.float(f64::from_le_bytes(input.array()?)),
        Kind::String { .. } => json.value(input.string()?),
        Kind::Enum(symbols) => json.value(input.choice(symbols)?),
        Kind::Binary(None, meaning) => meaning.write_json(input.bytes()?, json),
        &Kind::Binary(Some(size), meaning) => meaning.write_json(input.fixed(size)?, json),
        Kind::Time(time) => {
            let count = if time.is_int() {
                input.int()?
            } else {
                input.long()?
            };
            match time.text(count) {
                Some(text) => json.value(&text),
                None => json.value(&count),
            }
        }
        _ => json.raw("null"),
    }
}

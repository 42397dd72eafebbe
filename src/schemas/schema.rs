//! A schema of any type, ready to decode and to encode.

use std::sync::Arc;

use serde_json::value::RawValue;

use super::{
    avro::Avro,
    input::{Json, Misfit},
    json::{Cause, JsonWriter, shortened},
    json_schema::JsonSchema,
    protobuf::Protobuf,
};
use crate::model::{Decoding, Framed, Reason};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Decoding,
    Encoding,
}

/// A schema as its registry gives it.
pub struct Source {
    pub schema_type: String,
    pub text: String,
    /// Names and texts. Each comes after those that it refers to.
    pub references: Vec<(String, String)>,
}

pub enum Schema {
    Avro(Avro),
    Protobuf(Protobuf),
    Json(Box<JsonSchema>),
}

impl Source {
    pub fn bytes(&self) -> usize {
        let references = self.references.iter().map(|(_, text)| text.len());
        self.text.len() + references.sum::<usize>()
    }
}

impl Schema {
    pub fn parse(source: Source, purpose: Purpose) -> Result<Self, Cause> {
        let Source {
            text, references, ..
        } = source;
        match (source.schema_type.as_str(), purpose) {
            ("AVRO", _) => {
                Avro::parse(&text, references.iter().map(|(_, text)| &**text)).map(Self::Avro)
            }
            ("PROTOBUF", _) => Protobuf::parse(text, references).map(Self::Protobuf),
            ("JSON", Purpose::Decoding) => Ok(Self::Json(JsonSchema::for_decoding(&text).into())),
            ("JSON", Purpose::Encoding) => Ok(Self::Json(
                JsonSchema::for_encoding(&text, references)?.into(),
            )),
            (other, _) => Err(format!("its type {other} is not AVRO, PROTOBUF or JSON")),
        }
    }

    /// Whether a record's type can have this full name.
    pub fn defines(&self, name: &str) -> bool {
        match self {
            Self::Avro(avro) => avro.defines(name),
            Self::Protobuf(file) => file.defines(name),
            Self::Json(schema) => schema.title.as_deref() == Some(name),
        }
    }

    /// Appends the payload to `output`. Protobuf's message indexes go to `indexes`.
    pub fn encode(
        &self,
        json: &[u8],
        type_name: Option<&str>,
        indexes: &mut Vec<u8>,
        output: &mut Vec<u8>,
    ) -> Result<(), Misfit> {
        let json = Json::parse(json)?;
        match self {
            Self::Avro(avro) => avro.encode(json, type_name, output),
            Self::Protobuf(file) => file.encode(json, type_name, indexes, output),
            Self::Json(schema) => schema.encode(json, output),
        }
    }

    /// Also returns how many bytes it wrote, which a failure costs too.
    pub fn decode(&self, framed: &Framed, max_bytes: usize) -> (Decoding, usize) {
        let mut json = JsonWriter::new(max_bytes, framed.payload.len());
        let mut type_name = None;
        let written = self.write(framed, &mut type_name, &mut json);
        let work = json.len();
        let problem = |cause: Cause| {
            let (id, cause) = (framed.id, shortened(&cause));
            Reason::Undecodable.because(format!("it cannot be decoded with schema {id}: {cause}"))
        };
        let decoding = Decoding {
            schema_id: Some(framed.id),
            type_name,
            json: written.and_then(|()| json.finish()).map_err(problem),
        };
        (decoding, work)
    }

    fn write(
        &self,
        framed: &Framed,
        type_name: &mut Option<Arc<str>>,
        json: &mut JsonWriter,
    ) -> Result<(), Cause> {
        let mut payload = framed.payload;
        match self {
            Self::Avro(avro) => avro.decode(payload, type_name, json),
            Self::Protobuf(file) => {
                let message = match framed.header_rest {
                    Some([]) => file.message(&mut &[0][..])?,
                    Some(mut indexes) => file.message(&mut indexes)?,
                    None => file.message(&mut payload)?,
                };
                *type_name = Some(message.name.clone());
                file.decode(message, payload, json)
            }
            Self::Json(schema) => {
                type_name.clone_from(&schema.title);
                let value = serde_json::from_slice::<&RawValue>(payload);
                json.raw(value.map_err(|error| error.to_string())?.get())
            }
        }
    }
}

#[cfg(test)]
mod tests;

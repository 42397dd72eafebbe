//! A schema of any type, ready to decode.

use std::sync::Arc;

use serde_json::{Value, value::RawValue};

use super::{
    avro::Avro,
    json::{Cause, JsonWriter},
    protobuf::Protobuf,
};
use crate::model::{Decoding, Framed, Reason};

/// A library's message may quote much of a schema.
const CAUSE_BYTES: usize = 300;

/// A schema as its registry gives it.
pub struct Source {
    pub schema_type: String,
    pub text: String,
    /// Names and texts. Each comes after those that it refers to.
    pub references: Vec<(String, String)>,
}

pub enum Schema {
    Avro(Box<Avro>),
    Protobuf(Protobuf),
    /// With its title. A payload is JSON already, and is not validated.
    Json(Option<Arc<str>>),
}

impl Source {
    pub fn bytes(&self) -> usize {
        let references = self.references.iter().map(|(_, text)| text.len());
        self.text.len() + references.sum::<usize>()
    }
}

pub fn shortened(cause: &str) -> &str {
    &cause[..cause.floor_char_boundary(CAUSE_BYTES)]
}

impl Schema {
    pub fn parse(source: Source) -> Result<Self, Cause> {
        match source.schema_type.as_str() {
            "AVRO" => {
                let references = source.references.iter().map(|(_, text)| text.as_str());
                Ok(Self::Avro(Avro::parse(&source.text, references)?.into()))
            }
            "PROTOBUF" => Protobuf::parse(source.text, source.references).map(Self::Protobuf),
            "JSON" => {
                let schema: Value = serde_json::from_str(&source.text).unwrap_or_default();
                Ok(Self::Json(
                    schema["title"].as_str().map(shortened).map(Into::into),
                ))
            }
            other => Err(format!("its type {other} is not AVRO, PROTOBUF or JSON")),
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
            Self::Avro(avro) => {
                type_name.clone_from(&avro.type_name);
                avro.decode(payload, json)
            }
            Self::Protobuf(file) => {
                let message = match framed.header_rest {
                    Some([]) => file.message(&mut &[0][..])?,
                    Some(mut indexes) => file.message(&mut indexes)?,
                    None => file.message(&mut payload)?,
                };
                *type_name = Some(message.name.clone());
                file.decode(message, payload, json)
            }
            Self::Json(title) => {
                type_name.clone_from(title);
                let value = serde_json::from_slice::<&RawValue>(payload);
                json.raw(value.map_err(|error| error.to_string())?.get())
            }
        }
    }
}

#[cfg(test)]
mod tests;

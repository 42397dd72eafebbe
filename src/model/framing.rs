//! How a key or a value names its schema, in Schema Registry's wire formats.

use uuid::Uuid;

use super::{Record, SchemaId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Part {
    Key,
    Value,
}

impl Part {
    pub fn subject_of(self, topic: &str) -> String {
        format!("{topic}-{self}")
    }

    pub fn schema_header(self) -> &'static str {
        match self {
            Self::Key => "__key_schema_id",
            Self::Value => "__value_schema_id",
        }
    }
}

/// A key or a value that names its schema.
pub struct Framed<'a> {
    pub id: SchemaId,
    /// What follows the id, if that is in a header: Protobuf's message indexes.
    pub header_rest: Option<&'a [u8]>,
    pub payload: &'a [u8],
}

impl SchemaId {
    /// As a prefix or a header begins.
    pub fn to_bytes(self) -> Vec<u8> {
        match self {
            Self::Number(id) => [&[0][..], &id.to_be_bytes()].concat(),
            Self::Guid(guid) => [&[1][..], guid.as_bytes()].concat(),
        }
    }

    /// Ids begin at 1, so a small big-endian number is not taken for one.
    fn split_off(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (id, rest) = bytes.strip_prefix(&[0])?.split_first_chunk()?;
        let id = i32::from_be_bytes(*id);
        (id > 0).then_some((Self::Number(id), rest))
    }

    fn split_off_header(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let Some(guid) = bytes.strip_prefix(&[1]) else {
            return Self::split_off(bytes);
        };
        let (guid, rest) = guid.split_first_chunk()?;
        Some((Self::Guid(Uuid::from_bytes(*guid)), rest))
    }
}

impl<'a> Framed<'a> {
    /// Whether plain keys often begin like this one by chance: a 64-bit number does from 2^24 on, and
    /// one UUID in 256 does, with an id far above those of real registries.
    pub fn may_be_plain(&self) -> bool {
        let is_huge = matches!(self.id, SchemaId::Number(id) if id >= 1 << 24);
        self.header_rest.is_none() && (self.payload.len() == 3 || is_huge)
    }

    /// A header wins over a prefix, as in Confluent's deserializers.
    pub fn of(record: &'a Record, part: Part) -> Option<Self> {
        let bytes = match part {
            Part::Key => record.key()?,
            Part::Value => record.value()?,
        };
        let in_header = record
            .header(part.schema_header())
            .and_then(SchemaId::split_off_header);
        let (id, header_rest, payload) = match in_header {
            Some((id, rest)) => (id, Some(rest), bytes),
            None => SchemaId::split_off(bytes).map(|(id, payload)| (id, None, payload))?,
        };
        Some(Self {
            id,
            header_rest,
            payload,
        })
    }
}

//! How a key or a value names its schema, in Schema Registry's wire formats.

use uuid::Uuid;

use super::{Record, SchemaId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Key,
    Value,
}

/// A key or a value that names its schema.
pub struct Framed<'a> {
    pub id: SchemaId,
    /// What follows the id, if that is in a header: Protobuf's message indexes.
    pub header_rest: Option<&'a [u8]>,
    pub payload: &'a [u8],
}

impl SchemaId {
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
    /// A header wins over a prefix, as in Confluent's deserializers.
    pub fn of(record: &'a Record, part: Part) -> Option<Self> {
        let (bytes, header) = match part {
            Part::Key => (record.key()?, "__key_schema_id"),
            Part::Value => (record.value()?, "__value_schema_id"),
        };
        let in_header = record.header(header).and_then(SchemaId::split_off_header);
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

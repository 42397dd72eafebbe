//! What decoding makes of a record's key and value.

use std::{fmt, sync::Arc};

use uuid::Uuid;

use super::Problem;

/// The encoding of a `Decoding` message, apart from its texts.
const DECODING_FRAMING: usize = 96;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SchemaId {
    Number(i32),
    Guid(Uuid),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decoding {
    pub schema_id: Option<SchemaId>,
    pub type_name: Option<Arc<str>>,
    pub json: Result<String, Problem>,
}

/// A part without a decoding is sent as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decoded {
    pub key: Option<Decoding>,
    pub value: Option<Decoding>,
}

impl fmt::Display for SchemaId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Number(id) => id.fmt(formatter),
            Self::Guid(guid) => guid.fmt(formatter),
        }
    }
}

impl Decoding {
    /// What it adds to a delivery that had `original` in its place.
    pub(super) fn growth(&self, original: Option<&[u8]>) -> usize {
        let text = match &self.json {
            Ok(json) => json.len().saturating_sub(original.map_or(0, <[u8]>::len)),
            Err(problem) => problem.message.len(),
        };
        DECODING_FRAMING + self.type_name.as_deref().map_or(0, str::len) + text
    }
}

//! How a caller wants a record's key and value to be encoded.

use super::SchemaId;

/// A part without a choice is written as it is.
#[derive(Debug, PartialEq, Eq)]
pub struct Encode {
    pub key: Option<SchemaChoice>,
    pub value: Option<SchemaChoice>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct SchemaChoice {
    /// Unset: the one that is named after the topic.
    pub subject: Option<String>,
    pub version: SchemaVersion,
    pub type_name: Option<String>,
    pub is_in_header: bool,
    /// The part is written as it is if the subject does not exist.
    pub is_optional: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum SchemaVersion {
    #[default]
    Latest,
    Number(u32),
    Id(SchemaId),
}

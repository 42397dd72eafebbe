//! What the registry is asked for.

use std::fmt;

use super::{
    json::shortened,
    schema::{Purpose, Schema},
};
use crate::model::{Part, SchemaId, SchemaVersion, TopicName};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Query {
    /// The schema that a record of this topic names, to decode with.
    Named(SchemaId, TopicName, Part),
    /// A schema of this subject, to encode with.
    Chosen(String, SchemaVersion),
}

/// How the registry ties a schema to a topic's keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tie {
    /// It is in the subject `TOPIC-key`.
    Topic,
    /// Its subject is named after its record, which says nothing of keys or values.
    RecordName,
    None,
}

impl Query {
    pub(super) fn subject(&self) -> String {
        match self {
            Self::Named(_, topic, part) => part.subject_of(topic),
            Self::Chosen(subject, _) => subject.clone(),
        }
    }

    pub(super) fn version(&self) -> SchemaVersion {
        match *self {
            Self::Named(id, ..) => SchemaVersion::Id(id),
            Self::Chosen(_, version) => version,
        }
    }

    pub(super) fn purpose(&self) -> Purpose {
        match self {
            Self::Named(..) => Purpose::Decoding,
            Self::Chosen(..) => Purpose::Encoding,
        }
    }

    pub(super) fn is_for_key(&self) -> bool {
        matches!(self, Self::Named(_, _, Part::Key))
    }

    pub(super) fn tie(&self, subjects: &[String], schema: Option<&Schema>) -> Tie {
        let Self::Named(_, topic, Part::Key) = self else {
            return Tie::None;
        };
        let is_named_after_record = |subject: &String| {
            let name = subject
                .strip_prefix(&format!("{topic}-"))
                .unwrap_or(subject);
            schema.is_some_and(|schema| schema.defines(name))
        };
        if subjects.contains(&self.subject()) {
            Tie::Topic
        } else if subjects.iter().any(is_named_after_record) {
            Tie::RecordName
        } else {
            Tie::None
        }
    }
}

impl fmt::Display for Query {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let subject = self.subject();
        let subject = shortened(&subject).escape_debug();
        match self.version() {
            SchemaVersion::Id(id) => write!(formatter, "schema {id}"),
            SchemaVersion::Number(number) => {
                write!(formatter, "version {number} of the subject {subject}")
            }
            SchemaVersion::Latest => write!(formatter, "the subject {subject}"),
        }
    }
}

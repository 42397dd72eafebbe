//! Avro as JSON, and back. `docs/decoding.md` has the mapping.
//!
//! `apache-avro` parses the schemas. Its values are trees with no bound on nesting, whose size a few
//! bytes can claim, so payloads are turned straight into JSON here, and JSON straight into payloads.

mod decode;
mod defaults;
mod encode;
mod logical;
mod parse;
#[cfg(test)]
mod round_trip;

use std::{collections::HashMap, sync::Arc};

use logical::{Meaning, Time};
use serde_json::Value;

use super::input::Class;

/// In a record that is one of several in a union, this member has its name.
const TYPE_MEMBER: &str = "@type";
/// This member of a record names the branch of each union in it whose value could be another's.
const BRANCHES_MEMBER: &str = "@branches";

pub struct Avro {
    /// They refer to each other by index.
    types: Vec<Type>,
    root: usize,
    /// Whether any value may need [`BRANCHES_MEMBER`].
    has_alike_branches: bool,
}

struct Type {
    /// Its full name if it has one, and otherwise a word such as `long`. A union's branches differ in it.
    name: Arc<str>,
    is_named: bool,
    kind: Kind,
}

enum Kind {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    String {
        is_uuid: bool,
    },
    /// `bytes`, or with a size `fixed`.
    Binary(Option<usize>, Meaning),
    Time(Time),
    Enum(Vec<String>),
    Record(Record),
    Array(usize),
    Map(usize),
    Union(Vec<Branch>),
}

struct Record {
    fields: Vec<Field>,
    indexes: HashMap<String, usize>,
}

struct Field {
    name: String,
    /// Its name in quotes, and a colon.
    key: String,
    type_index: usize,
    default: Option<Value>,
}

struct Branch {
    type_index: usize,
    /// JSON of these classes could be another branch's too.
    alike: Vec<Class>,
}

impl Avro {
    pub fn defines(&self, name: &str) -> bool {
        (self.types.iter()).any(|it| it.is_named && &*it.name == name)
    }
}

impl Kind {
    /// The class of its usual JSON.
    fn class(&self) -> Class {
        match self {
            Self::Null | Self::Union(_) => Class::Null,
            Self::Boolean => Class::Boolean,
            Self::Int | Self::Long | Self::Float | Self::Double => Class::Number,
            Self::Record(_) | Self::Map(_) | Self::Binary(_, Meaning::Duration) => Class::Object,
            Self::String { .. } | Self::Binary(..) | Self::Time(_) | Self::Enum(_) => Class::String,
            Self::Array(_) => Class::Array,
        }
    }

    /// Its JSON can have this class too, as "NaN" has. A union prefers a branch that usually does.
    fn other_class(&self) -> Option<Class> {
        match self {
            Self::Float | Self::Double => Some(Class::String),
            Self::Time(_) | Self::Binary(_, Meaning::Decimal { .. } | Meaning::BigDecimal) => {
                Some(Class::Number)
            }
            _ => None,
        }
    }
}

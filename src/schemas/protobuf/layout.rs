//! What decoding needs to know of each message, looked up once for a schema.

use std::{collections::HashMap, sync::Arc};

use itertools::Itertools;
use prost::encoding::WireType;
use prost_reflect::{
    DescriptorPool, ExtensionDescriptor, FieldDescriptor, Kind, MessageDescriptor,
};

/// Every message of a pool. They refer to each other by index.
pub struct Layouts {
    all: Vec<Layout>,
    indexes: Indexes,
}

/// By full name.
type Indexes = HashMap<String, usize>;

pub struct Layout {
    pub name: Arc<str>,
    pub descriptor: MessageDescriptor,
    pub form: Form,
    /// With its extensions, in the order of their numbers.
    pub fields: Vec<Field>,
}

/// How a message is written. The well-known types have JSON forms of their own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Object,
    /// As the value of its one field.
    Wrapper,
    Any,
    /// By `prost-reflect`.
    Reflected,
}

pub struct Field {
    pub number: u32,
    /// Its name in quotes, and a colon.
    pub key: String,
    pub kind: Kind,
    /// Of one value.
    pub wire_type: WireType,
    pub shape: Shape,
    /// It is left out while it is unset, and otherwise has its default value then.
    pub is_optional: bool,
    /// The index of its type, if that is a message.
    pub message: Option<usize>,
    /// The number of the first field of its oneof, if that has others.
    pub oneof: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Single,
    List,
    Map,
}

impl Layouts {
    pub fn of(pool: &DescriptorPool) -> Self {
        let names = pool.all_messages().map(|it| it.full_name().to_owned());
        let indexes = HashMap::from_iter(names.zip(0..));
        let layout = |descriptor: MessageDescriptor| {
            let own = descriptor.fields().map(|it| Field::of(&it, &indexes));
            let added = (descriptor.extensions()).map(|it| Field::of_extension(&it, &indexes));
            Layout {
                name: descriptor.full_name().into(),
                form: Form::of(descriptor.full_name()),
                fields: own.chain(added).sorted_by_key(|it| it.number).collect(),
                descriptor,
            }
        };
        let all = pool.all_messages().map(layout).collect();
        Self { all, indexes }
    }

    pub fn at(&self, index: usize) -> &Layout {
        &self.all[index]
    }

    pub fn find(&self, full_name: &str) -> Option<&Layout> {
        Some(self.at(*self.indexes.get(full_name)?))
    }
}

impl Form {
    fn of(full_name: &str) -> Self {
        match full_name.strip_prefix("google.protobuf.") {
            Some("Any") => Self::Any,
            Some(
                "BoolValue" | "BytesValue" | "DoubleValue" | "FloatValue" | "Int32Value"
                | "Int64Value" | "StringValue" | "UInt32Value" | "UInt64Value",
            ) => Self::Wrapper,
            Some(
                "Duration" | "Empty" | "FieldMask" | "ListValue" | "Struct" | "Timestamp" | "Value",
            ) => Self::Reflected,
            _ => Self::Object,
        }
    }
}

impl Field {
    fn of(field: &FieldDescriptor, indexes: &Indexes) -> Self {
        let oneof = field.containing_oneof().filter(|it| it.fields().len() > 1);
        Self {
            shape: match field {
                _ if field.is_map() => Shape::Map,
                _ if field.is_list() => Shape::List,
                _ => Shape::Single,
            },
            is_optional: field.supports_presence(),
            oneof: oneof.and_then(|it| it.fields().next().map(|first| first.number())),
            ..Self::optional(
                field.number(),
                field.name(),
                field.kind(),
                field.is_group(),
                indexes,
            )
        }
    }

    fn of_extension(field: &ExtensionDescriptor, indexes: &Indexes) -> Self {
        Self {
            shape: if field.is_list() {
                Shape::List
            } else {
                Shape::Single
            },
            ..Self::optional(
                field.number(),
                field.json_name(),
                field.kind(),
                field.is_group(),
                indexes,
            )
        }
    }

    fn optional(number: u32, name: &str, kind: Kind, is_group: bool, indexes: &Indexes) -> Self {
        Self {
            number,
            key: format!("{}:", serde_json::Value::from(name)),
            wire_type: if is_group {
                WireType::StartGroup
            } else {
                kind.wire_type()
            },
            shape: Shape::Single,
            is_optional: true,
            message: (kind.as_message()).and_then(|it| indexes.get(it.full_name()).copied()),
            oneof: None,
            kind,
        }
    }
}

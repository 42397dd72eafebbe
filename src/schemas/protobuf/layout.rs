//! What decoding and encoding need to know of each message, looked up once for a schema.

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
    /// The indexes of proto2's required fields.
    pub required: Vec<usize>,
    /// The index of each field, by its name and by its JSON name.
    by_name: Indexes,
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
    pub name: String,
    /// Its name in quotes, and a colon.
    pub key: String,
    pub kind: Kind,
    /// Of one value.
    pub wire_type: WireType,
    pub shape: Shape,
    pub is_packed: bool,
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
            let fields = own.chain(added).sorted_by_key(|it| it.number).collect_vec();
            let index_of =
                |field: &FieldDescriptor| fields.partition_point(|it| it.number < field.number());
            let json_names =
                (descriptor.fields()).map(|it| (it.json_name().to_owned(), index_of(&it)));
            let names = fields.iter().map(|it| it.name.clone()).zip(0..);
            Layout {
                by_name: json_names.chain(names).collect(),
                required: (descriptor.fields().filter(FieldDescriptor::is_required))
                    .map(|it| index_of(&it))
                    .collect(),
                name: descriptor.full_name().into(),
                form: Form::of(descriptor.full_name()),
                fields,
                descriptor,
            }
        };
        let all = pool.all_messages().map(layout).collect();
        Self { all, indexes }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Layout> {
        self.all.iter()
    }

    pub fn at(&self, index: usize) -> &Layout {
        &self.all[index]
    }

    pub fn find(&self, full_name: &str) -> Option<&Layout> {
        Some(self.at(*self.indexes.get(full_name)?))
    }

    /// For the type URL of an Any.
    pub fn named_by(&self, url: &str) -> Option<&Layout> {
        self.find(url.rsplit_once('/')?.1)
    }
}

impl Layout {
    /// Members usually come in the order of the fields, so the one at `place` is tried first.
    pub fn index_of(&self, name: &str, place: usize) -> Option<usize> {
        let is_in_place = self.fields.get(place).is_some_and(|it| it.name == name);
        is_in_place
            .then_some(place)
            .or_else(|| self.by_name.get(name).copied())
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
    /// A list of numbers may be packed, whatever the schema says.
    #[inline]
    pub fn accepts(&self, wire_type: WireType) -> bool {
        wire_type == self.wire_type
            || wire_type == WireType::LengthDelimited
                && self.shape == Shape::List
                && self.message.is_none()
    }

    /// For any other field, null means that it is unset.
    pub fn takes_null(&self) -> bool {
        self.shape == Shape::Single
            && match &self.kind {
                Kind::Message(message) => message.full_name() == "google.protobuf.Value",
                Kind::Enum(values) => values.full_name() == "google.protobuf.NullValue",
                _ => false,
            }
    }

    fn of(field: &FieldDescriptor, indexes: &Indexes) -> Self {
        let oneof = field.containing_oneof().filter(|it| it.fields().len() > 1);
        Self {
            shape: match field {
                _ if field.is_map() => Shape::Map,
                _ if field.is_list() => Shape::List,
                _ => Shape::Single,
            },
            is_optional: field.supports_presence(),
            is_packed: field.is_packed(),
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
            is_packed: field.is_packed(),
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
            name: name.to_owned(),
            is_packed: false,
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

//! What decoding needs to know of each message, looked up once for a schema.

use std::{collections::HashMap, sync::Arc};

use prost::encoding::WireType;
use prost_reflect::{DescriptorPool, FieldDescriptor, Kind, MessageDescriptor};

/// Every message of a pool. They refer to each other by index.
pub struct Layouts {
    all: Vec<Layout>,
    indexes: HashMap<String, usize>,
}

pub struct Layout {
    pub name: Arc<str>,
    pub descriptor: MessageDescriptor,
    /// In the order of their numbers. Unset for a message that `prost-reflect` must write: a
    /// well-known type, which has a JSON form of its own, or one with groups or extensions.
    pub fields: Option<Vec<Field>>,
}

pub struct Field {
    pub number: u32,
    /// Its name in quotes, and a colon.
    pub key: String,
    pub kind: Kind,
    /// Of one value.
    pub wire_type: WireType,
    pub shape: Shape,
    /// The index of its type, if that is a message.
    pub message: Option<usize>,
    /// The number of the first field of its oneof, if that has others.
    pub oneof: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// It is left out while it is unset.
    Optional,
    /// It has its default value while it is unset.
    Implicit,
    List,
    Map,
}

impl Layouts {
    pub fn of(pool: &DescriptorPool) -> Self {
        let names = pool.all_messages().map(|it| it.full_name().to_owned());
        let indexes = HashMap::from_iter(names.zip(0..));
        let layout = |descriptor: MessageDescriptor| {
            let is_plain = descriptor.package_name() != "google.protobuf"
                && descriptor.extensions().len() == 0
                && !descriptor.fields().any(|field| field.is_group());
            let fields = || descriptor.fields().map(|it| Field::of(&it, &indexes));
            Layout {
                name: descriptor.full_name().into(),
                fields: is_plain.then(|| fields().collect()),
                descriptor,
            }
        };
        let all = pool.all_messages().map(layout).collect();
        Self { all, indexes }
    }

    pub fn at(&self, index: usize) -> &Layout {
        &self.all[index]
    }

    pub fn find(&self, message: &MessageDescriptor) -> Option<&Layout> {
        Some(self.at(*self.indexes.get(message.full_name())?))
    }
}

impl Field {
    fn of(field: &FieldDescriptor, indexes: &HashMap<String, usize>) -> Self {
        let kind = field.kind();
        let oneof = field.containing_oneof().filter(|it| it.fields().len() > 1);
        Self {
            number: field.number(),
            key: format!("{}:", serde_json::Value::from(field.name())),
            wire_type: kind.wire_type(),
            shape: match field {
                _ if field.is_map() => Shape::Map,
                _ if field.is_list() => Shape::List,
                _ if field.supports_presence() => Shape::Optional,
                _ => Shape::Implicit,
            },
            message: (kind.as_message()).and_then(|it| indexes.get(it.full_name()).copied()),
            oneof: oneof.and_then(|it| it.fields().next().map(|first| first.number())),
            kind,
        }
    }
}

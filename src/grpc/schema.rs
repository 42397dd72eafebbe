//! Counts the list items of an encoded request, to bound its memory before it is decoded.
//!
//! An empty item takes two bytes on the wire, and over a hundred once it is decoded.

use std::{collections::HashMap, sync::LazyLock};

use prost::{
    Message,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field},
};
use prost_types::{
    DescriptorProto, FileDescriptorSet,
    field_descriptor_proto::{Label, Type},
};

use super::DESCRIPTORS;
use crate::model::{Problem, limits};

/// An item of a list of messages or strings, with what the handler and librdkafka make of it.
const ITEM_BYTES: usize = 256;
/// A number, in a vector that grows by doubling.
const NUMBER_BYTES: usize = 16;

/// The fields of a message that are lists, or may hold one.
#[derive(Default)]
pub struct Schema(Vec<Field>);

struct Field {
    number: u32,
    name: String,
    is_repeated: bool,
    content: Content,
}

enum Content {
    Numbers,
    Text,
    Message(Schema),
}

#[derive(Default)]
struct Totals {
    items: usize,
    numbers: usize,
}

/// By the path of each method.
static REQUESTS: LazyLock<HashMap<String, Schema>> = LazyLock::new(|| {
    let files = FileDescriptorSet::decode(DESCRIPTORS)
        .unwrap_or_default()
        .file;
    let mut messages = HashMap::new();
    for file in &files {
        index(
            &format!(".{}", file.package()),
            &file.message_type,
            &mut messages,
        );
    }
    let mut requests = HashMap::new();
    for file in &files {
        for service in &file.service {
            for method in &service.method {
                let path = format!("/{}.{}/{}", file.package(), service.name(), method.name());
                requests.insert(path, Schema::of(method.input_type(), &messages));
            }
        }
    }
    requests
});

type Messages<'a> = HashMap<String, &'a DescriptorProto>;

fn index<'a>(scope: &str, declared: &'a [DescriptorProto], messages: &mut Messages<'a>) {
    for message in declared {
        let name = format!("{scope}.{}", message.name());
        index(&name, &message.nested_type, messages);
        messages.insert(name, message);
    }
}

impl Schema {
    /// Unset for a method that is not topicwire's own.
    pub fn of_request(path: &str) -> Option<&'static Self> {
        REQUESTS.get(path)
    }

    /// Of a Subscribe command, counting nothing but its Acks and their ids.
    pub fn of_ack_ids() -> Self {
        let field = |number, name: &str, is_repeated, content| Field {
            number,
            name: name.into(),
            is_repeated,
            content,
        };
        let only = |field| Content::Message(Self(vec![field]));
        let ack = || only(field(1, "ids", true, Content::Numbers));
        Self(vec![
            field(2, "ack", false, ack()),
            field(13, "acks", false, only(field(1, "acks", true, ack()))),
        ])
    }

    /// No request contains itself, so the recursion ends.
    fn of(name: &str, messages: &Messages) -> Self {
        let declared = messages.get(name).map_or(&[][..], |message| &message.field);
        let fields = declared.iter().map(|field| Field {
            number: field.number() as u32,
            name: field.name().to_owned(),
            is_repeated: field.label() == Label::Repeated,
            content: match field.r#type() {
                Type::Message => Content::Message(Self::of(field.type_name(), messages)),
                Type::String | Type::Bytes => Content::Text,
                _ => Content::Numbers,
            },
        });
        let holds_a_list = |field: &Field| {
            field.is_repeated
                || matches!(&field.content, Content::Message(inner) if !inner.0.is_empty())
        };
        Self(fields.filter(holds_a_list).collect())
    }

    /// The memory that the message's lists will take. A malformed message is counted up to its
    /// fault, where the decoder stops too.
    pub fn decoded_bytes(&self, message: &[u8]) -> Result<usize, Problem> {
        let mut totals = Totals::default();
        match self.count(message, &mut totals) {
            Err(Some((path, fault))) => Err(Problem::invalid(&path, fault)),
            _ => Ok(totals.items * ITEM_BYTES + totals.numbers * NUMBER_BYTES),
        }
    }

    /// An error is the path of a list that is too long, or `None` for a malformed message.
    fn count(&self, mut rest: &[u8], totals: &mut Totals) -> Result<(), Option<(String, String)>> {
        let mut items = 0;
        while !rest.is_empty() {
            let (number, wire_type) = decode_key(&mut rest).map_err(|_| None)?;
            let field = self.0.iter().find(|field| field.number == number);
            let Some(field) = field.filter(|_| wire_type == WireType::LengthDelimited) else {
                totals.numbers += usize::from(field.is_some());
                skip_field(wire_type, number, &mut rest, DecodeContext::default())
                    .map_err(|_| None)?;
                continue;
            };
            let length = decode_varint(&mut rest).map_err(|_| None)?;
            let content = rest.split_off(..length as usize).ok_or(None)?;
            match &field.content {
                Content::Numbers => {
                    totals.numbers += content.iter().filter(|&&byte| byte < 0x80).count();
                    continue;
                }
                Content::Text => {}
                Content::Message(inner) => {
                    let within = |(path, fault)| (format!("{}.{path}", field.name), fault);
                    inner
                        .count(content, totals)
                        .map_err(|error| error.map(within))?;
                }
            }
            items += usize::from(field.is_repeated);
            totals.items += usize::from(field.is_repeated);
            if items > limits::MESSAGE_ITEMS || totals.items > limits::REQUEST_ITEMS {
                return Err(Some((field.name.clone(), too_many(items))));
            }
        }
        Ok(())
    }
}

fn too_many(items: usize) -> String {
    match items > limits::MESSAGE_ITEMS {
        true => format!("over {} items are above its limit", limits::MESSAGE_ITEMS),
        false => format!(
            "the lists of one request are above their limit of {} items in all",
            limits::REQUEST_ITEMS
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::v1;

    const PRODUCE: &str = "/topicwire.v1.ProducerService/Produce";
    const SUBSCRIBE: &str = "/topicwire.v1.ConsumerService/Subscribe";

    fn delimited(number: u32, content: &[u8]) -> Vec<u8> {
        let mut encoded = Vec::new();
        prost::encoding::bytes::encode(number, &content.to_vec(), &mut encoded);
        encoded
    }

    /// For each list of messages or strings, its path and a message with too many empty items.
    fn floods(schema: &Schema) -> Vec<(String, Vec<u8>)> {
        let mut found = Vec::new();
        for field in &schema.0 {
            if field.is_repeated && !matches!(field.content, Content::Numbers) {
                let flood = delimited(field.number, &[]).repeat(limits::MESSAGE_ITEMS + 1);
                found.push((field.name.clone(), flood));
            }
            if let Content::Message(inner) = &field.content {
                let wrap = |(path, flood): (String, Vec<u8>)| {
                    (
                        format!("{}.{path}", field.name),
                        delimited(field.number, &flood),
                    )
                };
                found.extend(floods(inner).into_iter().map(wrap));
            }
        }
        found
    }

    #[test]
    fn every_list_of_every_request_is_refused_by_name_when_too_long() {
        let mut paths = Vec::new();
        for schema in REQUESTS.values() {
            for (path, flood) in floods(schema) {
                assert_eq!(
                    schema.decoded_bytes(&flood).unwrap_err().field,
                    Some(path.clone())
                );
                paths.push(path);
            }
        }
        for expected in [
            "records",
            "records.headers",
            "open.topics.names",
            "groups.ids",
        ] {
            assert!(paths.iter().any(|path| path == expected), "{expected}");
        }
    }

    #[test]
    fn short_lists_are_bounded_together() {
        let record = delimited(2, &delimited(5, &[]).repeat(1000));
        let schema = Schema::of_request(PRODUCE).unwrap();
        assert_eq!(
            schema.decoded_bytes(&record.repeat(10)),
            Ok(10_010 * ITEM_BYTES)
        );
        assert!(schema.decoded_bytes(&record.repeat(2000)).is_err());
    }

    #[test]
    fn ids_are_counted_packed_or_not() {
        let ack = v1::Ack {
            ids: vec![1, 300, u64::MAX],
            through: 7,
            produce: Vec::new(),
        };
        let unpacked = [0x08, 0x01].repeat(4);
        let request = delimited(2, &[ack.encode_to_vec(), unpacked].concat());
        let schema = Schema::of_request(SUBSCRIBE).unwrap();
        assert_eq!(schema.decoded_bytes(&request), Ok(7 * NUMBER_BYTES));
    }

    #[test]
    fn no_bytes_make_it_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let bytes = Vec::from_iter((0..random.usize(..40)).map(|_| random.u8(..48)));
            for path in [PRODUCE, SUBSCRIBE] {
                let counted = Schema::of_request(path).unwrap().decoded_bytes(&bytes);
                assert!(counted.unwrap() <= bytes.len() * ITEM_BYTES);
            }
        }
    }
}

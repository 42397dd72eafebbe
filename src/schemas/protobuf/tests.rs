use fastrand::Rng;
use prost::encoding::{WireType, bytes, encode_key, encode_varint, string};
use prost_reflect::{DynamicMessage, Kind, MessageDescriptor, Syntax};
use serde_json::Value;

use super::{decode::OPTIONS, *};
use crate::model::limits;

const SCALARS: &str = "double float int32 int64 uint32 uint64 sint32 sint64 fixed32 fixed64 \
    sfixed32 sfixed64 bool string bytes";

/// It has each type alone, in a list, as a map's value and key, and in a oneof.
fn schema(syntax: &str) -> Protobuf {
    let others =
        "Colour M google.protobuf.Int64Value google.protobuf.NullValue google.protobuf.Any";
    let (label, first_colour) = match syntax {
        "proto2" => ("optional", 3),
        _ => ("", 0),
    };
    let (mut fields, mut oneof) = (String::new(), String::new());
    for (kind, at) in format!("{SCALARS} {others}").split(' ').zip(1..) {
        fields += &format!(
            "{label} {kind} one_{at} = {at}; repeated {kind} list_{at} = 10{at};
             map<string, {kind}> values_{at} = 20{at}; optional {kind} maybe_{at} = 30{at};"
        );
        oneof += &format!("{kind} choice_{at} = 40{at};");
        if (3..=14).contains(&at) {
            fields += &format!("map<{kind}, int32> keys_{at} = 50{at};");
        }
    }
    let mut extensions = "";
    if syntax == "proto2" {
        fields += "repeated group Line = 601 { optional M inner = 1; } extensions 700 to 800;";
        extensions = "extend M { optional sint32 added = 700; repeated string more = 701; }";
    }
    let text = format!(
        "syntax = '{syntax}';
         import 'google/protobuf/wrappers.proto'; import 'google/protobuf/struct.proto';
         import 'google/protobuf/any.proto'; {extensions}
         message M {{ {fields} oneof choice {{ {oneof} }} }}
         enum Colour {{ RED = {first_colour}; BLUE = 1; }}"
    );
    Protobuf::parse(text, Vec::new()).unwrap()
}

fn put_value(rng: &mut Rng, kind: &Kind, depth: usize, wire: &mut Vec<u8>) {
    let edges = [0, 1, 3, u64::MAX, 0x7f80_0000, f64::NAN.to_bits()];
    let number = *rng
        .clone()
        .choice(&[&edges[..], &[rng.u64(..)]].concat())
        .unwrap();
    match (kind, kind.wire_type()) {
        (Kind::Message(any), _) if any.name() == "Any" => {
            let name = rng.choice(["M", "google.protobuf.Int64Value"]).unwrap();
            let inner = any.parent_pool().get_message_by_name(name).unwrap();
            let mut fields = Vec::new();
            string::encode(1, &format!("example.test/{name}"), &mut fields);
            bytes::encode(2, &payload(rng, &inner, depth + 1), &mut fields);
            put_delimited(&fields, wire);
        }
        (Kind::Message(inner), _) => put_delimited(&payload(rng, inner, depth + 1), wire),
        // Its serializers write no other number, and ours refuses one.
        (Kind::Enum(closed), _) if closed.parent_file().syntax() == Syntax::Proto2 => {
            wire.push(rng.choice([1, 3]).unwrap());
        }
        (_, WireType::LengthDelimited) => {
            put_delimited(rng.choice(["", "a", "é\"\n"]).unwrap().as_bytes(), wire);
        }
        (_, WireType::SixtyFourBit) => wire.extend(number.to_le_bytes()),
        (_, WireType::ThirtyTwoBit) => wire.extend((number as u32).to_le_bytes()),
        _ => encode_varint(number, wire),
    }
}

fn put_delimited(content: &[u8], wire: &mut Vec<u8>) {
    encode_varint(content.len() as u64, wire);
    wire.extend(content);
}

/// Fields come in any order, and often more than once.
fn payload(rng: &mut Rng, message: &MessageDescriptor, depth: usize) -> Vec<u8> {
    let mut fields = Vec::from_iter(message.fields());
    fields.retain(|field| depth < 3 || field.kind().as_message().is_none());
    // A map entry that lacks its Any has no JSON.
    fields.retain(|field| field.name() != "values_20");
    let few = Vec::from_iter((0..6).filter_map(|_| rng.choice(&fields)));
    let mut wire = Vec::new();
    for _ in 0..rng.usize(..10) {
        let Some(field) = rng.choice(&few) else { break };
        let kind = field.kind();
        if rng.u8(..10) == 0 {
            // The others are unknown, unless they are extensions.
            encode_key(
                rng.choice([700, 9999]).unwrap(),
                WireType::Varint,
                &mut wire,
            );
            wire.push(rng.u8(..3));
            string::encode(701, &"more".to_owned(), &mut wire);
        } else if let Some(group) = kind.as_message().filter(|_| field.is_group()) {
            encode_key(field.number(), WireType::StartGroup, &mut wire);
            wire.extend(payload(rng, group, depth + 1));
            encode_key(field.number(), WireType::EndGroup, &mut wire);
        } else if field.is_list() && kind.wire_type() != WireType::LengthDelimited && rng.bool() {
            let mut packed = Vec::new();
            (0..rng.u8(..4)).for_each(|_| put_value(rng, &kind, depth, &mut packed));
            encode_key(field.number(), WireType::LengthDelimited, &mut wire);
            put_delimited(&packed, &mut wire);
        } else {
            encode_key(field.number(), kind.wire_type(), &mut wire);
            put_value(rng, &kind, depth, &mut wire);
        }
    }
    wire
}

fn by_reflection(message: &MessageDescriptor, wire: &[u8]) -> Option<Value> {
    let decoded = DynamicMessage::decode(message.clone(), wire).ok()?;
    let mut json = serde_json::Serializer::new(Vec::new());
    decoded.serialize_with_options(&mut json, &OPTIONS).ok()?;
    Some(serde_json::from_slice(&json.into_inner()).unwrap())
}

#[test]
fn encoding_what_was_decoded_gives_the_same_value() {
    for schema in ["proto3", "proto2"].map(schema) {
        let layout = schema.message(&mut &[0][..]).unwrap();
        for seed in 0..1000 {
            let wire = payload(&mut Rng::with_seed(seed), &layout.descriptor, 0);
            let (mut json, mut written) = (JsonWriter::new(limits::MIB, 0), Vec::new());
            schema.decode(layout, &wire, &mut json).unwrap();
            let json = json.finish().unwrap();
            let outcome = Json::parse(json.as_bytes())
                .and_then(|it| schema.encode(it, None, &mut Vec::new(), &mut written));
            outcome.unwrap_or_else(|misfit| panic!("seed {seed}: {misfit} in {json}"));
            let [before, after] =
                [wire, written].map(|it| by_reflection(&layout.descriptor, &it).unwrap());
            assert_eq!(after, before, "seed {seed}");
        }
    }
}

#[test]
fn a_payload_gives_the_value_that_prost_reflect_gives_even_if_it_is_damaged() {
    for schema in ["proto3", "proto2"].map(schema) {
        let layout = schema.message(&mut &[0][..]).unwrap();
        let ours = |wire: &[u8]| {
            let mut json = JsonWriter::new(limits::MIB, 0);
            schema.decode(layout, wire, &mut json).ok()?;
            Some(serde_json::from_str::<Value>(&json.finish().unwrap()).unwrap())
        };
        let mut refused = 0;
        for seed in 0..1000 {
            let rng = &mut Rng::with_seed(seed);
            let mut wire = payload(rng, &layout.descriptor, 0);
            let expected = by_reflection(&layout.descriptor, &wire).unwrap();
            assert_eq!(ours(&wire), Some(expected), "seed {seed}");
            wire.insert(rng.usize(..=wire.len()), rng.u8(..));
            // A damaged value that a later one replaces is not read, and so is no fault here.
            match (by_reflection(&layout.descriptor, &wire), ours(&wire)) {
                (None, found) => refused += usize::from(found.is_none()),
                (expected, found) => assert_eq!(found, expected, "seed {seed}"),
            }
        }
        assert!(refused > 500, "{refused}");
    }
}

//! Generates schemas and payloads. Encoding what was decoded must give the same bytes.

use fastrand::Rng;
use serde_json::{Value, json};

use super::{Avro, encode::put_bytes};
use crate::{
    model::{limits, varint},
    schemas::{input::Json, json::JsonWriter},
};

const SCALARS: [(&str, &str); 18] = [
    ("null", ""),
    ("boolean", ""),
    ("int", ""),
    ("long", ""),
    ("float", ""),
    ("double", ""),
    ("string", ""),
    ("bytes", ""),
    ("bytes", "decimal"),
    ("string", "uuid"),
    ("int", "date"),
    ("int", "time-millis"),
    ("long", "time-micros"),
    ("long", "timestamp-millis"),
    ("long", "timestamp-micros"),
    ("long", "timestamp-nanos"),
    ("long", "local-timestamp-millis"),
    ("long", "local-timestamp-micros"),
];

/// Records share their field names, so that a union's branches often look alike.
fn schema(rng: &mut Rng, depth: usize, may_be_union: bool) -> Value {
    let name = format!("n.T{}", rng.u64(..));
    match rng.u8(..if depth < 4 { 12 } else { 6 }) {
        0 => json!({"type": "enum", "name": name, "symbols": ["a", "NaN"]}),
        1 => {
            let logical = rng.choice(["plain", "decimal", "duration"]);
            json!({"type": "fixed", "name": name, "size": 12, "logicalType": logical, "precision": 28, "scale": 3})
        }
        6 => json!({"type": "array", "items": schema(rng, depth + 1, true)}),
        7 => json!({"type": "map", "values": schema(rng, depth + 1, true)}),
        8 | 9 if may_be_union => {
            let mut branches = Vec::from_iter((0..4).map(|_| schema(rng, depth + 1, false)));
            let kind = |it: &Value| it.get("name").unwrap_or(&it["type"]).to_string();
            branches.sort_by_key(kind);
            branches.dedup_by_key(|it| kind(it));
            rng.shuffle(&mut branches);
            branches.into()
        }
        8.. => {
            let field = |name| json!({"name": name, "type": schema(rng, depth + 1, true)});
            let fields = ["a", "b"].map(field);
            json!({"type": "record", "name": name, "fields": fields[..rng.usize(..=2)]})
        }
        _ => match rng.choice(SCALARS).unwrap() {
            (kind, "") => json!({"type": kind}),
            (kind, logical) => {
                json!({"type": kind, "logicalType": logical, "precision": 28, "scale": 2})
            }
        },
    }
}

/// It has a random count of digits, or is at an edge.
fn number(rng: &mut Rng) -> i64 {
    let random = rng.i64(..) >> rng.u8(..64);
    rng.choice([0, -1, i64::MIN, i64::MAX, random, random, random])
        .unwrap()
}

fn put_value(rng: &mut Rng, of: &Value, wire: &mut Vec<u8>) {
    if let Some(branches) = of.as_array() {
        let index = rng.usize(..branches.len());
        varint::put(wire, index as i64);
        return put_value(rng, &branches[index], wire);
    }
    let (number, texts) = (
        number(rng),
        ["a", "b", "", "NaN", "1970-01-01", "é\"\n~/", "@type"],
    );
    let float = Some(f64::from_bits(number as u64))
        .filter(|it| !it.is_nan())
        .unwrap_or(f64::NAN);
    match (of["type"].as_str().unwrap(), of["logicalType"].as_str()) {
        ("null", _) => {}
        ("boolean", _) => wire.push(rng.u8(..2)),
        ("enum", _) => varint::put(wire, rng.i64(0..2)),
        ("int", _) => varint::put(wire, (number as i32).into()),
        ("long", _) => varint::put(wire, number),
        ("float", _) => wire.extend((float as f32).to_le_bytes()),
        ("double", _) => wire.extend(float.to_le_bytes()),
        ("fixed", _) => wire.extend(&i128::from(number).to_be_bytes()[4..]),
        ("bytes", Some(_)) => put_bytes(
            wire,
            &bigdecimal::num_bigint::BigInt::from(number).to_signed_bytes_be(),
        ),
        ("string", Some(_)) => put_bytes(
            wire,
            uuid::Uuid::from_u128(rng.u128(..)).to_string().as_bytes(),
        ),
        ("string" | "bytes", None) => put_bytes(wire, rng.choice(texts).unwrap().as_bytes()),
        ("record", _) => (of["fields"].as_array().unwrap().iter())
            .for_each(|field| put_value(rng, &field["type"], wire)),
        (kind, _) => {
            let count = rng.usize(..3);
            if count > 0 {
                varint::put(wire, count as i64);
            }
            for key in rng.choose_multiple(texts, count) {
                if kind == "map" {
                    put_bytes(wire, key.as_bytes());
                }
                put_value(rng, of.get("items").unwrap_or(&of["values"]), wire);
            }
            wire.push(0);
        }
    }
}

#[test]
fn encoding_what_was_decoded_gives_the_same_payload() {
    for seed in 0..2000 {
        let rng = &mut Rng::with_seed(seed);
        let field = json!({"name": "root", "type": schema(rng, 0, true)});
        let schema = json!({"type": "record", "name": "Root", "fields": [field]});
        let avro = Avro::parse(&schema.to_string(), [].into_iter()).unwrap();
        for _ in 0..5 {
            let (mut wire, mut json, mut written) =
                (Vec::new(), JsonWriter::new(limits::MIB, 0), Vec::new());
            put_value(rng, &schema, &mut wire);
            avro.decode(&wire, &mut None, &mut json).unwrap();
            let json = json.finish().unwrap();
            let outcome =
                Json::parse(json.as_bytes()).and_then(|it| avro.encode(it, None, &mut written));
            let outcome = outcome
                .map(|()| written)
                .map_err(|misfit| misfit.to_string());
            assert_eq!(outcome, Ok(wire), "seed {seed}: {json} in {schema}");
        }
    }
}

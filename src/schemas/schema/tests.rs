use serde_json::Value;

use super::*;
use crate::model::{SchemaId, limits, varint};

fn parse(schema_type: &str, text: &str) -> Result<Schema, Cause> {
    Schema::parse(
        Source {
            schema_type: schema_type.into(),
            text: text.into(),
            references: Vec::new(),
        },
        Purpose::Encoding,
    )
}

fn decode(schema: &Schema, payload: &[u8]) -> Result<String, String> {
    let framed = Framed {
        id: SchemaId::Number(1),
        header_rest: None,
        payload,
    };
    let (decoding, _) = schema.decode(&framed, limits::MIB);
    decoding.json.map_err(|problem| problem.message)
}

fn avro(text: &str, payload: &[u8]) -> Result<String, String> {
    decode(&parse("AVRO", text).unwrap(), payload)
}

fn protobuf(text: &str, payload: &[u8]) -> Result<String, String> {
    decode(
        &parse("PROTOBUF", &format!("syntax = 'proto3'; {text}"))?,
        payload,
    )
}

fn long(number: i64) -> Vec<u8> {
    let mut bytes = Vec::new();
    varint::put(&mut bytes, number);
    bytes
}

fn nested(tag: u8, content: &[u8]) -> Vec<u8> {
    let mut bytes = vec![tag];
    varint::put_unsigned(&mut bytes, content.len() as u64);
    [&bytes, content].concat()
}

const LIST: &str = r#"{"type": "record", "name": "Node", "namespace": "n", "fields": [
    {"name": "next", "type": ["null", "Node"], "default": "not valid"}]}"#;

#[test]
fn avro_values_at_the_edges_of_their_types() {
    let logical = |kind: &str, name: &str| {
        format!(r#"{{"type": "{kind}", "logicalType": "{name}", "precision": 9, "scale": 2}}"#)
    };
    let time = logical("long", "timestamp-millis");
    for (schema, payload, expected) in [
        (
            &*time,
            long(253_402_300_799_999),
            r#""9999-12-31T23:59:59.999Z""#,
        ),
        (&time, long(-1), r#""1969-12-31T23:59:59.999Z""#),
        (&time, long(i64::MAX), "9223372036854775807"),
        (&logical("int", "date"), long(i32::MAX.into()), "2147483647"),
        (&logical("long", "unheard-of"), long(5), "5"),
        (&logical("bytes", "decimal"), vec![0xfb], r#""-0.05""#),
        (&logical("bytes", "decimal"), vec![2, 7], r#""5.19""#),
        (
            r#""double""#,
            f64::NEG_INFINITY.to_le_bytes().into(),
            r#""-Infinity""#,
        ),
        (r#""float""#, 0.1_f32.to_le_bytes().into(), "0.1"),
        (
            r#"{"type": "array", "items": "int"}"#,
            vec![3, 4, 2, 4, 2, 6, 0],
            "[1,2,3]",
        ),
        (LIST, vec![2, 0], r#"{"next":{"next":null}}"#),
    ] {
        assert_eq!(avro(schema, &payload).as_deref(), Ok(expected), "{schema}");
    }
}

#[test]
fn a_wrapped_float_that_is_not_finite_is_not_null() {
    let text = "import 'google/protobuf/wrappers.proto'; import 'google/protobuf/any.proto';
        message M { google.protobuf.FloatValue float = 1; google.protobuf.Any any = 2; }";
    let float = [&[0x0d][..], &f32::INFINITY.to_le_bytes()].concat();
    let double = [&[0x09][..], &f64::NAN.to_le_bytes()].concat();
    let any = [
        nested(0x0a, b"x/google.protobuf.DoubleValue"),
        nested(0x12, &double),
    ]
    .concat();
    let payload = [vec![0], nested(0x0a, &float), nested(0x12, &any)].concat();
    let expected =
        r#"{"float":"Infinity","any":{"@type":"x/google.protobuf.DoubleValue","value":"NaN"}}"#;
    assert_eq!(protobuf(text, &payload).as_deref(), Ok(expected));
}

#[test]
fn a_payload_past_a_limit_is_refused_by_name() {
    let nulls = r#"{"type": "array", "items": "null"}"#;
    let endless = r#"{"type": "record", "name": "R", "fields": [{"name": "r", "type": "R"}]}"#;
    let deep = (0..3000).fold(Vec::new(), |inner, _| nested(0x0a, &inner));
    let empties = [&[0][..], &[0x0a, 0].repeat(limits::VALUE_ITEMS + 1)].concat();
    for (outcome, words) in [
        (avro(nulls, &long(i64::MAX)), "larger than"),
        (avro(LIST, &[2; 100_000]), "nested"),
        (avro(endless, &[]), "nested"),
        (avro(r#""string""#, &long(i64::MAX)), "ends too early"),
        (avro(r#""int""#, &long(i64::MAX)), "32 bits"),
        (avro(r#""int""#, &[2, 2]), "1 bytes follow"),
        (
            protobuf("message M { M m = 1; }", &[vec![0], deep].concat()),
            "nested",
        ),
        (
            protobuf("message M { repeated M m = 1; }", &empties),
            "list items",
        ),
        (protobuf("message M {}", &[2, 8]), "no message"),
        (
            protobuf(&format!("option (o) = {}", "{a:".repeat(100_000)), &[0]),
            "nested",
        ),
        (decode(&parse("JSON", "{}").unwrap(), b"{"), "EOF"),
    ] {
        assert!(
            outcome.as_ref().is_err_and(|cause| cause.contains(words)),
            "{outcome:?}"
        );
    }
}

fn encode(schema: &Schema, json: &str, type_name: Option<&str>) -> Result<Vec<u8>, String> {
    let (mut indexes, mut payload) = (Vec::new(), Vec::new());
    let outcome = schema.encode(json.as_bytes(), type_name, &mut indexes, &mut payload);
    outcome
        .map(|()| [indexes, payload].concat())
        .map_err(|misfit| misfit.to_string())
}

const CHANGES: &str = r#"[{"type": "record", "name": "Paid", "fields": [{"name": "ref", "type": "int"}]},
    {"type": "record", "name": "Refunded", "fields": [{"name": "ref", "type": "int"}]}]"#;

#[test]
fn avro_schemas_that_java_reads_are_read_and_branches_are_told_apart() {
    let odd = |members: &str| {
        format!(r#"{{{members}, "name": "R", "fields": [{{"name": "quantité", "type": "int"}}]}}"#)
    };
    for members in [
        r#""type": "record", "namespace": "depot-north.stock""#,
        r#""type": "record", "namespace": "depot.2031.stock""#,
        r#""type": "record", "doc": null"#,
        r#""type": "error""#,
    ] {
        assert_eq!(
            avro(&odd(members), &[2]).as_deref(),
            Ok(r#"{"quantité":1}"#),
            "{members}"
        );
    }
    assert_eq!(
        avro(CHANGES, &[2, 2]).as_deref(),
        Ok(r#"{"@type":"Refunded","ref":1}"#)
    );
}

#[test]
fn indexes_count_the_messages_that_a_text_or_a_descriptor_declares() {
    use base64::Engine;
    use prost::Message;
    let text = "syntax = 'proto3'; message M { map<string, int32> m = 1; message A { int32 a = 1; } message B { int32 b = 1; } }";
    let file = protox::file::File::from_source("m.proto", text).unwrap();
    let descriptor = base64::engine::general_purpose::STANDARD
        .encode(file.file_descriptor_proto().encode_to_vec());
    for (source, name, json) in [
        (text, "M.B", r#"{"b":7}"#),
        (&descriptor, "M.A", r#"{"a":7}"#),
    ] {
        let (schema, payload) = (parse("PROTOBUF", source).unwrap(), vec![4, 0, 2, 8, 7]);
        assert_eq!(decode(&schema, &payload).as_deref(), Ok(json));
        assert_eq!(encode(&schema, json, Some(name)), Ok(payload));
    }
}

#[test]
fn an_odd_protobuf_schema_is_read_or_refused_by_name() {
    let proto2 = "syntax = 'proto2'; import 'google/protobuf/descriptor.proto';
        extend google.protobuf.FieldOptions { optional double least = 5000; }
        message M { optional int32 bin_no = 1 [(least) = -inf]; optional int32 binNo = 2; optional double d = 3 [default = -inf]; }";
    let schema = parse("PROTOBUF", proto2).unwrap();
    let (json, payload) = (r#"{"bin_no":1,"binNo":2}"#, vec![0, 8, 1, 16, 2]);
    assert_eq!(decode(&schema, &payload).as_deref(), Ok(json));
    assert_eq!(encode(&schema, json, None), Ok(payload));
    // The second is a descriptor whose syntax is `editions`.
    for source in ["edition = \"2023\";\nmessage M {}", "YghlZGl0aW9ucw=="] {
        assert!(
            parse("PROTOBUF", source).is_err_and(|cause| cause.contains("editions")),
            "{source}"
        );
    }
}

#[test]
fn one_odd_field_does_not_cost_a_message_its_others() {
    let text = "syntax = 'proto3'; import 'google/protobuf/any.proto'; import 'google/protobuf/timestamp.proto';
        message M { google.protobuf.Any any = 1; google.protobuf.Timestamp at = 2; int32 n = 3; }";
    let schema = parse("PROTOBUF", text).unwrap();
    let unknown = nested(
        0x0a,
        &[nested(0x0a, b"x/Other"), nested(0x12, &[8, 1])].concat(),
    );
    let too_late = nested(0x12, &[8, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f]);
    let url = nested(0x0a, b"x/google.protobuf.Any");
    let anys = (0..3000).fold(Vec::new(), |inner, _| {
        [url.clone(), nested(0x12, &inner)].concat()
    });
    for odd in [unknown, too_late, nested(0x0a, &anys)] {
        let payload = [vec![0], odd, vec![0x18, 7]].concat();
        let json = decode(&schema, &payload).unwrap();
        assert!(
            json.contains("@bytes") && json.ends_with(r#""n":7}"#),
            "{json}"
        );
        assert_eq!(encode(&schema, &json, None), Ok(payload));
    }
    // Java keeps a field of the wrong wire type among the unknown ones.
    assert_eq!(
        decode(&schema, &[0, 8, 1, 0x18, 7]).as_deref(),
        Ok(r#"{"n":7}"#)
    );
}

#[test]
fn json_that_does_not_fit_is_refused_with_the_path_of_its_field() {
    let record = format!(
        r#"{{"type": "record", "name": "R", "fields": [{{"name": "n", "type": "int"}},
        {{"name": "changes", "type": {{"type": "array", "items": {CHANGES}}}, "default": []}},
        {{"name": "price", "default": null, "type": ["null", {{"type": "bytes", "logicalType": "decimal", "precision": 4, "scale": 2}}]}},
        {{"name": "at", "default": 0, "type": {{"type": "long", "logicalType": "timestamp-millis"}}}}]}}"#
    );
    let message = "syntax = 'proto3'; message M { uint32 n = 1; repeated M more = 2; oneof o { bool a = 3; bool b = 4; } }";
    let object =
        r##"{"properties": {"n": {"type": "integer"}, "more": {"$ref": "#"}}, "required": ["n"]}"##;
    let [avro, protobuf, object] = [("AVRO", &*record), ("PROTOBUF", message), ("JSON", object)]
        .map(|(kind, text)| parse(kind, text).unwrap());
    assert_eq!(encode(&avro, r#"{"n": 1}"#, None), Ok(vec![2, 0, 0, 0]));
    let deep = r#"{"n": 1, "more": ["#.repeat(10_000) + &"]}".repeat(10_000);
    let nested = "syntax = 'proto3'; import 'google/protobuf/duration.proto'; import 'google/protobuf/struct.proto';
        message Item { string id = 1; }
        message Order { string id = 1; Item item = 2; map<int32, bool> m = 3; google.protobuf.Duration d = 4; google.protobuf.Struct s = 5; }";
    let nested = parse("PROTOBUF", &format!("\u{feff}{nested}")).unwrap();
    assert_eq!(
        encode(&nested, r#"{"item": {}}"#, None),
        Ok(vec![2, 2, 0x12, 0])
    );
    assert_eq!(
        encode(&avro, r#"{"n": 1}"#, Some("staging.R")),
        Ok(vec![2, 0, 0, 0])
    );
    let digits = record.replace(r#""default": null"#, r#""default": "0.00""#);
    let digits = parse("AVRO", &digits).unwrap();
    for (schema, json, words) in [
        (&nested, r#"{"id": "a"}"#, ["ambiguous", "Item"]),
        (
            &nested,
            r#"{"m": {"1": true, "01": true}}"#,
            ["/m/1", "twice"],
        ),
        (&nested, r#"{"s": {"a": 1, "a": 2}}"#, ["/s/a", "twice"]),
        (&nested, r#"{"d": "1.9999999999s"}"#, ["/d", "finer"]),
        (&digits, r#"{"n": 1}"#, ["/price", "default"]),
        (
            &avro,
            r#"{"n": 1, "at": "2026-01-01T00:00:60Z"}"#,
            ["/at", "60th"],
        ),
        (&object, r#"{"n": "x", "n": 1}"#, ["/n", "twice"]),
        (&avro, "{}", ["/n", "missing"]),
        (&avro, r#"{"n": 1, "m": 1}"#, ["/m", "no such field"]),
        (&avro, r#"{"n": 1, "n": 2}"#, ["/n", "twice"]),
        (&avro, r#"{"n": 2147483648}"#, ["/n", "range"]),
        (&avro, r#"{"n": 1.5}"#, ["/n", "whole"]),
        (
            &avro,
            r#"{"n": 1, "changes": [{"ref": 1}]}"#,
            ["/changes/0", "ambiguous"],
        ),
        (&avro, r#"{"n": 1, "price": "1.005"}"#, ["/price", "digits"]),
        (&avro, r#"{"n": 1, "price": "100"}"#, ["/price", "digits"]),
        (
            &avro,
            r#"{"n": 1, "at": "2026-01-01T00:00:00.0001Z"}"#,
            ["/at", "finer"],
        ),
        (&avro, r#"{"n": 1} x"#, ["JSON", "trailing"]),
        (
            &protobuf,
            r#"{"more": [{}, {"n": -1}]}"#,
            ["/more/1/n", "range"],
        ),
        (&protobuf, r#"{"a": true, "b": true}"#, ["/b", "oneof"]),
        (&protobuf, &deep, ["/more/0", "nested"]),
        (
            &object,
            r#"{"n": 1, "more": {"n": "1"}}"#,
            ["/more/n", "integer"],
        ),
    ] {
        let outcome = encode(schema, json, None);
        assert!(
            outcome
                .as_ref()
                .is_err_and(|it| words.iter().all(|word| it.contains(word))),
            "{words:?}: {outcome:?}"
        );
    }
}

#[test]
fn a_json_schema_reaches_nothing_outside_and_may_refer_to_itself() {
    for target in [
        "file:///schemas/other.json",
        "https://example.invalid/schema",
    ] {
        let outcome = parse("JSON", &format!(r#"{{"$ref": "{target}"}}"#));
        assert!(outcome.is_err_and(|cause| cause.contains("not among")));
    }
    let circle = parse("JSON", r##"{"allOf": [{"$ref": "#"}], "type": "integer"}"##).unwrap();
    assert!(encode(&circle, "1", None).is_ok() && encode(&circle, "{}", None).is_err());
}

#[test]
fn an_import_is_built_in_or_missing_and_never_a_file() {
    let text = "import 'google/type/money.proto'; import 'google/type/date.proto';
        import 'confluent/meta.proto'; import 'confluent/type/decimal.proto';
        message M { google.type.Money price = 1 [(confluent.field_meta) = {tags: ['PII']}];
            confluent.type.Decimal exact = 2; }";
    let expected = r#"{"price":{"currency_code":"","units":"3","nanos":0}}"#;
    assert_eq!(
        protobuf(text, &[0, 0x0a, 2, 0x10, 3]).as_deref(),
        Ok(expected)
    );
    let on_disk = "import 'proto/topicwire/v1/common.proto'; message M {}";
    assert!(protobuf(on_disk, &[0]).unwrap_err().contains("not found"));
}

#[test]
fn random_bytes_give_json_or_a_reason() {
    let field = |(index, kind)| format!(r#"{{"name": "f{index}", "type": ["null", {kind}]}}"#);
    let kinds = [
        r#"{"type": "bytes", "logicalType": "big-decimal"}"#,
        r#"{"type": "long", "logicalType": "time-micros"}"#,
        r#"{"type": "map", "values": "string"}"#,
        r#"{"type": "array", "items": "R"}"#,
    ];
    let fields = Vec::from_iter(kinds.iter().enumerate().map(field)).join(",");
    let record = format!(r#"{{"type": "record", "name": "R", "fields": [{fields}]}}"#);
    let message = "syntax = 'proto3'; message M { M m = 1; map<int32, string> s = 2; repeated sint64 n = 3; }";
    let rng = &mut fastrand::Rng::with_seed(1);
    for schema in [parse("AVRO", &record), parse("PROTOBUF", message)].map(Result::unwrap) {
        let decoded = (0..20_000).filter_map(|_| {
            let byte = |_| {
                rng.choice([0, 0, 0, 1, 2, 2, 4, 0x0a, 0x12, 0x18, 0xff])
                    .unwrap()
            };
            let payload = Vec::from_iter((0..12).map(byte));
            decode(&schema, &payload[..rng.usize(..12)]).ok()
        });
        let values = decoded.map(|json| serde_json::from_str::<Value>(&json).unwrap());
        assert!(values.count() > 10);
    }
}

use super::*;
use crate::model::{SchemaId, limits, varint};

fn parse(schema_type: &str, text: &str) -> Result<Schema, Cause> {
    Schema::parse(Source {
        schema_type: schema_type.into(),
        text: text.into(),
        references: Vec::new(),
    })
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
        (
            &logical("int", "date"),
            long(i64::MAX),
            "9223372036854775807",
        ),
        (&logical("long", "unheard-of"), long(5), "5"),
        (&logical("bytes", "decimal"), vec![2, 0xfb], r#""-0.05""#),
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
    let any = "import 'google/protobuf/any.proto'; message M { google.protobuf.Any any = 1; }";
    let url = nested(0x0a, b"x/google.protobuf.Any");
    let anys = (0..3000).fold(Vec::new(), |inner, _| {
        [url.clone(), nested(0x12, &inner)].concat()
    });
    let empties = [&[0][..], &[0x0a, 0].repeat(limits::PROTOBUF_ITEMS + 1)].concat();
    for (outcome, words) in [
        (avro(nulls, &long(i64::MAX)), "larger than"),
        (avro(LIST, &[2; 100_000]), "nested"),
        (avro(endless, &[]), "nested"),
        (avro(r#""string""#, &long(i64::MAX)), "ends too early"),
        (avro(r#""int""#, &[2, 2]), "1 bytes follow"),
        (
            protobuf(any, &[vec![0], nested(0x0a, &anys)].concat()),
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

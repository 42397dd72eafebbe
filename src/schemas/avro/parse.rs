//! Parses an Avro schema as leniently as Confluent's deserializer, which checks no name and no default.

use std::{
    collections::{HashMap, HashSet},
    sync::Once,
};

use apache_avro::{
    AvroResult,
    schema::{InnerDecimalSchema, RecordSchema, Schema, UuidSchema},
    validator::{
        EnumSymbolNameValidator, RecordFieldNameValidator, SchemaNameValidator,
        SchemaNamespaceValidator, set_enum_symbol_name_validator, set_record_field_name_validator,
        set_schema_name_validator, set_schema_namespace_validator,
    },
};
use itertools::Itertools;
use serde_json::{Value, json};

use super::{
    Avro, Branch, Field, Kind, Record, Type,
    logical::{Meaning, Time, Unit},
};
use crate::schemas::json::Cause;

/// The parser would refuse a default that is invalid, so it gets each under another name.
const DEFAULT: &str = "topicwire.default";
/// The others, such as `doc`, say nothing of the data, and the parser is stricter about them than Java.
const ATTRIBUTES: [&str; 11] = [
    "type",
    "name",
    "namespace",
    "fields",
    "items",
    "values",
    "symbols",
    "size",
    "logicalType",
    "precision",
    "scale",
];

impl Avro {
    /// Each reference comes after those that it refers to.
    pub fn parse<'a>(
        text: &'a str,
        references: impl Iterator<Item = &'a str>,
    ) -> Result<Self, Cause> {
        allow_any_name();
        // As the fields of one record they are parsed in order, so each sees all that the earlier define.
        let mut defined = HashSet::new();
        let mut fields = Vec::new();
        for (index, text) in references.chain([text]).enumerate() {
            let mut schema = serde_json::from_str(text).map_err(|error| error.to_string())?;
            simplify(&mut schema, "", &mut defined);
            fields.push(json!({"name": format!("f{index}"), "type": schema}));
        }
        let whole = json!({"type": "record", "name": "schemas of topicwire", "fields": fields});
        let mut table = Table::default();
        let mut root = 0;
        if let Schema::Record(whole) =
            Schema::parse_str(&whole.to_string()).map_err(|error| error.to_string())?
        {
            for field in &whole.fields {
                root = table.add(&field.schema)?;
            }
        }
        Ok(table.finish(root))
    }
}

struct AnyName;

impl SchemaNameValidator for AnyName {
    fn validate(&self, name: &str) -> AvroResult<usize> {
        Ok(name.rfind('.').map_or(0, |dot| dot + 1))
    }
}

impl SchemaNamespaceValidator for AnyName {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

impl EnumSymbolNameValidator for AnyName {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

impl RecordFieldNameValidator for AnyName {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

/// Debezium makes namespaces such as `depot-north.stock`.
fn allow_any_name() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        set_schema_name_validator(Box::new(AnyName)).ok();
        set_schema_namespace_validator(Box::new(AnyName)).ok();
        set_enum_symbol_name_validator(Box::new(AnyName)).ok();
        set_record_field_name_validator(Box::new(AnyName)).ok();
    });
}

/// `defined` has the full names so far.
fn simplify(schema: &mut Value, namespace: &str, defined: &mut HashSet<String>) {
    let members = match schema {
        Value::Array(branches) => {
            return (branches.iter_mut()).for_each(|branch| simplify(branch, namespace, defined));
        }
        // Java also finds a name that was defined outside any namespace.
        Value::String(name)
            if defined.contains(&format!(".{name}"))
                && !defined.contains(&format!("{namespace}.{name}")) =>
        {
            return name.insert(0, '.');
        }
        Value::Object(members) => members,
        _ => return,
    };
    members.retain(|name, value| {
        ATTRIBUTES.contains(&&**name) && (name != "logicalType" || value.is_string())
    });
    if members.get("type").is_some_and(|kind| kind == "error") {
        members["type"] = "record".into();
    }
    let text = |name| members.get(name).and_then(Value::as_str);
    let mut namespace = namespace.to_owned();
    if let (Some("record" | "enum" | "fixed"), Some(name)) = (text("type"), text("name")) {
        let (own, name) =
            (name.rsplit_once('.')).unwrap_or((text("namespace").unwrap_or(&namespace), name));
        defined.insert(format!("{own}.{name}"));
        namespace = own.to_owned();
    }
    for (name, value) in members {
        match (&**name, value) {
            ("type" | "items" | "values", inner) => simplify(inner, &namespace, defined),
            ("fields", Value::Array(fields)) => {
                for field in fields.iter_mut().filter_map(Value::as_object_mut) {
                    let default = field.remove("default");
                    field.retain(|name, _| name == "name" || name == "type");
                    field.extend(default.map(|default| (DEFAULT.to_owned(), default)));
                    if let Some(inner) = field.get_mut("type") {
                        simplify(inner, &namespace, defined);
                    }
                }
            }
            _ => {}
        }
    }
}

#[derive(Default)]
struct Table {
    types: Vec<Type>,
    by_name: HashMap<String, usize>,
}

impl Table {
    fn add(&mut self, schema: &Schema) -> Result<usize, Cause> {
        let full_name = schema.name().map(|name| name.fullname(None));
        if let (Schema::Ref { .. }, Some(name)) = (schema, &full_name) {
            let index = self.by_name.get(name).copied();
            return index.ok_or_else(|| format!("{name} is not defined"));
        }
        // A record's fields may refer to it, so it has its index first.
        let index = self.types.len();
        self.types.push(Type {
            name: "".into(),
            is_named: full_name.is_some(),
            kind: Kind::Null,
        });
        self.by_name
            .extend(full_name.clone().map(|name| (name, index)));
        let kind = self.kind_of(schema)?;
        self.types[index].name = full_name.as_deref().unwrap_or(word_for(&kind)).into();
        self.types[index].kind = kind;
        Ok(index)
    }

    fn kind_of(&mut self, schema: &Schema) -> Result<Kind, Cause> {
        use {Time::*, Unit::*};
        Ok(match schema {
            Schema::Null | Schema::Ref { .. } => Kind::Null,
            Schema::Boolean => Kind::Boolean,
            Schema::Int => Kind::Int,
            Schema::Long => Kind::Long,
            Schema::Float => Kind::Float,
            Schema::Double => Kind::Double,
            Schema::String => Kind::String { is_uuid: false },
            Schema::Uuid(UuidSchema::String) => Kind::String { is_uuid: true },
            Schema::Uuid(UuidSchema::Bytes) => Kind::Binary(None, Meaning::Uuid),
            Schema::Uuid(UuidSchema::Fixed(fixed)) => Kind::Binary(Some(fixed.size), Meaning::Uuid),
            Schema::Bytes => Kind::Binary(None, Meaning::Bytes),
            Schema::Fixed(fixed) => Kind::Binary(Some(fixed.size), Meaning::Bytes),
            Schema::BigDecimal => Kind::Binary(None, Meaning::BigDecimal),
            Schema::Duration(fixed) => Kind::Binary(Some(fixed.size), Meaning::Duration),
            Schema::Decimal(decimal) => {
                let size = match &decimal.inner {
                    InnerDecimalSchema::Bytes => None,
                    InnerDecimalSchema::Fixed(fixed) => Some(fixed.size),
                };
                let (precision, scale) = (decimal.precision.get() as u64, decimal.scale as i64);
                Kind::Binary(size, Meaning::Decimal { precision, scale })
            }
            Schema::Date => Kind::Time(Date),
            Schema::TimeMillis => Kind::Time(OfDay(Millis)),
            Schema::TimeMicros => Kind::Time(OfDay(Micros)),
            Schema::TimestampMillis => Kind::Time(Instant(Millis)),
            Schema::TimestampMicros => Kind::Time(Instant(Micros)),
            Schema::TimestampNanos => Kind::Time(Instant(Nanos)),
            Schema::LocalTimestampMillis => Kind::Time(Local(Millis)),
            Schema::LocalTimestampMicros => Kind::Time(Local(Micros)),
            Schema::LocalTimestampNanos => Kind::Time(Local(Nanos)),
            Schema::Enum(symbols) => Kind::Enum(symbols.symbols.clone()),
            Schema::Record(record) => Kind::Record(self.record(record)?),
            Schema::Array(array) => Kind::Array(self.add(&array.items)?),
            Schema::Map(map) => Kind::Map(self.add(&map.types)?),
            Schema::Union(union) => {
                let branch = |schema| {
                    Ok::<_, Cause>(Branch {
                        type_index: self.add(schema)?,
                        alike: Vec::new(),
                    })
                };
                Kind::Union(union.variants().iter().map(branch).try_collect()?)
            }
        })
    }

    fn record(&mut self, record: &RecordSchema) -> Result<Record, Cause> {
        let mut fields = Vec::new();
        for field in &record.fields {
            fields.push(Field {
                name: field.name.clone(),
                key: format!("{}:", Value::from(&*field.name)),
                type_index: self.add(&field.schema)?,
                default: field.custom_attributes.get(DEFAULT).cloned(),
            });
        }
        let indexes = fields.iter().map(|it| it.name.clone()).zip(0..).collect();
        Ok(Record { fields, indexes })
    }

    /// Only now is every branch's kind known, since a union may have the record that it is in.
    fn finish(mut self, root: usize) -> Avro {
        let classes =
            Vec::from_iter((self.types.iter()).map(|it| (it.kind.class(), it.kind.other_class())));
        let mut has_alike_branches = false;
        for each in &mut self.types {
            let Kind::Union(branches) = &mut each.kind else {
                continue;
            };
            let usual = branches.iter().counts_by(|it| classes[it.type_index].0);
            let other = branches
                .iter()
                .flat_map(|it| classes[it.type_index].1)
                .counts();
            for branch in branches {
                let (own, own_other) = classes[branch.type_index];
                branch.alike.extend((usual[&own] > 1).then_some(own));
                (branch.alike)
                    .extend(own_other.filter(|it| usual.contains_key(it) || other[it] > 1));
                has_alike_branches |= !branch.alike.is_empty();
            }
        }
        Avro {
            types: self.types,
            root,
            has_alike_branches,
        }
    }
}

fn word_for(kind: &Kind) -> &'static str {
    match kind {
        Kind::Null => "null",
        Kind::Boolean => "boolean",
        Kind::Int => "int",
        Kind::Time(time) if time.is_int() => "int",
        Kind::Long | Kind::Time(_) => "long",
        Kind::Float => "float",
        Kind::Double => "double",
        Kind::String { .. } => "string",
        Kind::Binary(..) => "bytes",
        Kind::Enum(_) => "enum",
        Kind::Record(_) => "record",
        Kind::Array(_) => "array",
        Kind::Map(_) => "map",
        Kind::Union(_) => "union",
    }
}

//! Turns the flags of `consume` into a filter.

use std::collections::BTreeMap;

use clap::builder::NonEmptyStringValueParser;

use crate::{api::v1, model::JsonPointer};

/// A header's name or a pointer, and a value that it must have.
type Condition = (String, Option<String>);

#[derive(clap::Args)]
#[group(id = "conditions")]
#[command(next_help_heading = "Filter (a record must meet each kind of condition)")]
pub struct Options {
    /// Only records with this key; repeatable
    #[arg(long, allow_hyphen_values = true)]
    key: Vec<String>,

    /// Or whose key begins so; repeatable
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    key_prefix: Vec<String>,

    /// Only records with this header; repeatable. Values for one name are alternatives
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = header)]
    header: Vec<Condition>,

    /// Only records whose JSON or decoded value has this field, as in /customer/id=42; repeatable.
    /// Values for one pointer are alternatives
    #[arg(long = "where", value_name = "POINTER[=VALUE]", value_parser = field)]
    fields: Vec<Condition>,

    /// Let records with a null value pass --where
    #[arg(long, requires = "fields")]
    tombstones: bool,
}

fn condition(text: &str) -> Condition {
    match text.split_once('=') {
        Some((name, value)) => (name.to_owned(), Some(value.to_owned())),
        None => (text.to_owned(), None),
    }
}

fn header(text: &str) -> Result<Condition, &'static str> {
    (Some(condition(text)).filter(|(name, _)| !name.is_empty()))
        .ok_or("expected NAME or NAME=VALUE")
}

fn field(text: &str) -> Result<Condition, String> {
    let (pointer, value) = condition(text);
    JsonPointer::parse(&pointer)?;
    Ok((pointer, value))
}

/// A name that also stands alone takes any value.
fn by_name(conditions: Vec<Condition>) -> impl Iterator<Item = (String, Vec<String>)> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for (name, value) in conditions {
        all.entry(name).or_default().push(value);
    }
    (all.into_iter()).map(|(name, values)| (name, Option::from_iter(values).unwrap_or_default()))
}

impl Options {
    pub fn filter(self) -> Option<v1::RecordFilter> {
        let header = |(name, values)| v1::HeaderCondition {
            name,
            values,
            value_bytes: Vec::new(),
        };
        let field = |(pointer, values)| v1::FieldCondition { pointer, values };
        let filter = v1::RecordFilter {
            keys: self.key,
            key_bytes: Vec::new(),
            key_prefixes: self.key_prefix,
            headers: by_name(self.header).map(header).collect(),
            fields: by_name(self.fields).map(field).collect(),
            pass_tombstones: self.tombstones,
        };
        Some(filter).filter(|filter| *filter != v1::RecordFilter::default())
    }
}

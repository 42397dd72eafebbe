//! The conditions of `Open.filter`.
//!
//! Invariant: a record costs one set lookup for each condition and header, and one pass over its
//! value for each step of a pointer, however many values the conditions list.

use std::{borrow::Cow, collections::BTreeSet, fmt, ops::Bound, str::FromStr};

use serde::Serialize;

use super::{Framed, JsonPointer, Part, Record};

type ByteSet = BTreeSet<Vec<u8>>;

#[derive(Debug, Default)]
pub struct RecordFilter {
    keys: ByteSet,
    /// None begins with another, so only the last one before a key can be its prefix.
    key_prefixes: ByteSet,
    pub headers: BTreeSet<HeaderCondition>,
    pub fields: BTreeSet<FieldCondition>,
    pub passes_tombstones: bool,
    /// Whether it sees keys and values decoded.
    pub decodes: bool,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct HeaderCondition {
    pub name: String,
    pub values: ByteSet,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct FieldCondition {
    pointer: JsonPointer,
    values: BTreeSet<String>,
    #[serde(skip)]
    numbers: BTreeSet<Number>,
}

/// Whole numbers are exact, since ids outgrow a float's 53 bits.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Number {
    Whole(i128),
    FloatBits(u64),
}

/// Something that a record has, by which the shared reader finds the filters that it may match.
#[derive(Clone, Copy, Hash)]
pub enum IndexTerm<'a> {
    Key(&'a [u8]),
    KeyPrefix(&'a [u8]),
    /// Only decoding can tell what such a key is.
    FramedKey,
    /// Without a value: any.
    Header(&'a [u8], Option<&'a [u8]>),
}

/// Identifies a filter in its group's commits. It is a stored format: see `docs/offsets.md`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FilterHash(u64);

impl RecordFilter {
    pub fn of_keys(keys: ByteSet, prefixes: ByteSet) -> Self {
        let mut key_prefixes = ByteSet::new();
        for prefix in prefixes {
            if !(key_prefixes.last()).is_some_and(|shorter| prefix.starts_with(shorter)) {
                key_prefixes.insert(prefix);
            }
        }
        Self {
            keys,
            key_prefixes,
            ..Self::default()
        }
    }

    pub fn has_key_condition(&self) -> bool {
        !self.keys.is_empty() || !self.key_prefixes.is_empty()
    }

    #[inline]
    pub fn matches_key(&self, key: Option<&[u8]>) -> bool {
        let has_prefix = |key: &[u8]| {
            let up_to_key = (Bound::Unbounded, Bound::Included(key));
            let last = self.key_prefixes.range::<[u8], _>(up_to_key).next_back();
            last.is_some_and(|prefix| key.starts_with(prefix))
        };
        !self.has_key_condition()
            || key.is_some_and(|key| {
                self.keys.contains(key) || !self.key_prefixes.is_empty() && has_prefix(key)
            })
    }

    pub fn matches_decoded_key(&self, json: &str) -> bool {
        self.matches_key(Some(text_of(json).as_bytes()))
    }

    #[inline]
    pub fn matches_headers(&self, record: &Record) -> bool {
        self.headers.iter().all(|condition| {
            record.headers().any(|(name, value)| {
                name == condition.name.as_bytes()
                    && (condition.values.is_empty()
                        || value.is_some_and(|value| condition.values.contains(value)))
            })
        })
    }

    /// Fails if `json` is not JSON.
    pub fn matches_fields(&self, json: &str) -> serde_json::Result<bool> {
        for condition in &self.fields {
            if !(condition.pointer.find(json)?).is_some_and(|field| condition.matches(field)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Every record that matches has one of these. Empty if no such terms exist.
    pub fn index_terms(&self) -> Vec<IndexTerm<'_>> {
        if self.has_key_condition() {
            let keys = self.keys.iter().map(|key| IndexTerm::Key(key));
            let prefixes = (self.key_prefixes.iter()).map(|prefix| IndexTerm::KeyPrefix(prefix));
            let framed = self.decodes.then_some(IndexTerm::FramedKey);
            return keys.chain(prefixes).chain(framed).collect();
        }
        let narrowest = (self.headers.iter()).min_by_key(|condition| condition.values.is_empty());
        narrowest.map_or(Vec::new(), |HeaderCondition { name, values }| {
            let values = values.iter().map(|value| Some(&value[..]));
            let any = (values.len() == 0).then_some(None);
            let term = |value| IndexTerm::Header(name.as_bytes(), value);
            values.chain(any).map(term).collect()
        })
    }

    /// The same for the same conditions in any order.
    pub fn hash(&self) -> FilterHash {
        let has_fields = !self.fields.is_empty();
        let canonical = serde_json::json!([
            self.keys,
            self.key_prefixes,
            self.headers,
            self.fields,
            self.passes_tombstones && has_fields,
            self.decodes && (has_fields || self.has_key_condition()),
        ]);
        FilterHash(twox_hash::XxHash64::oneshot(
            0,
            canonical.to_string().as_bytes(),
        ))
    }
}

impl<'a> IndexTerm<'a> {
    /// A record's terms, with its key's prefixes of these lengths.
    pub fn of(
        record: &'a Record,
        prefix_lengths: impl Iterator<Item = usize>,
    ) -> impl Iterator<Item = Self> {
        let key = record.key();
        let prefixes = prefix_lengths.map_while(move |length| key?.get(..length));
        let headers = (record.headers())
            .flat_map(|(name, value)| [Self::Header(name, None), Self::Header(name, value)]);
        (key.map(Self::Key).into_iter())
            .chain(prefixes.map(Self::KeyPrefix))
            .chain(Framed::of(record, Part::Key).map(|_| Self::FramedKey))
            .chain(headers)
    }
}

impl FieldCondition {
    pub fn new(pointer: JsonPointer, values: BTreeSet<String>) -> Self {
        Self {
            numbers: values.iter().filter_map(|text| Number::of(text)).collect(),
            pointer,
            values,
        }
    }

    fn matches(&self, field: &str) -> bool {
        match field.as_bytes().first() {
            _ if self.values.is_empty() => field != "null",
            Some(b'{' | b'[') => false,
            Some(b'-' | b'0'..=b'9') => {
                Number::of(field).is_some_and(|number| self.numbers.contains(&number))
            }
            _ => self.values.contains(&*text_of(field)),
        }
    }
}

/// A string's text, or else the JSON itself.
fn text_of(json: &str) -> Cow<'_, str> {
    let quoted = json
        .strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'));
    match quoted {
        Some(plain) if !plain.contains('\\') => plain.into(),
        Some(_) => serde_json::from_str::<String>(json).map_or(json.into(), Into::into),
        None => json.into(),
    }
}

impl Number {
    fn of(text: &str) -> Option<Self> {
        text.parse().ok().map(Self::Whole).or_else(|| {
            let float = text.parse::<f64>().ok()?;
            Some(match float.fract() == 0.0 && float.abs() < 1e38 {
                true => Self::Whole(float as i128),
                false => Self::FloatBits(float.to_bits()),
            })
        })
    }
}

impl fmt::Display for FilterHash {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

impl FromStr for FilterHash {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u64::from_str_radix(text, 16).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(words: &str) -> ByteSet {
        words.split_whitespace().map(Into::into).collect()
    }

    fn on_field(values: &[&str]) -> RecordFilter {
        let values = values.iter().map(ToString::to_string).collect();
        RecordFilter {
            fields: [FieldCondition::new(
                JsonPointer::parse("/a").unwrap(),
                values,
            )]
            .into(),
            ..RecordFilter::default()
        }
    }

    #[test]
    fn a_key_matches_any_prefix_though_one_begins_with_another() {
        let filter = RecordFilter::of_keys(set("k"), set("a ab abc b- c"));
        let matches = |key: &str| filter.matches_key(Some(key.as_bytes()));
        assert_eq!(["k", "a", "ac", "abd", "b-1", "cz"].map(matches), [true; 6]);
        assert_eq!(["", "kk", "b", "b.", "d"].map(matches), [false; 5]);
        assert!(!filter.matches_key(None));
    }

    #[test]
    fn a_field_is_compared_as_text_or_as_a_number() {
        for (values, field, expected) in [
            (&["42"][..], "42", true),
            (&["42"], r#""42""#, true),
            (&["42"], "4.2e1", true),
            (&["42"], r#""42.0""#, false),
            (&["0.50"], "0.5", true),
            (&["9007199254740993"], "9007199254740992", false),
            (&["é\""], r#""\u00e9\"""#, true),
            (&["x", "true"], "true", true),
            (&["null"], "null", true),
            (&["[]"], "[]", false),
            (&[], "{}", true),
            (&[], "null", false),
        ] {
            let matches = on_field(values).matches_fields(&format!(r#"{{"a": {field}}}"#));
            assert_eq!(matches.unwrap(), expected, "{values:?} {field}");
        }
    }

    /// Groups have these in their commits, and a change would refuse their sessions.
    #[test]
    fn the_hash_is_stable_and_tells_filters_apart() {
        let mut filter = RecordFilter {
            fields: on_field(&["1"]).fields,
            ..RecordFilter::of_keys(set("b a"), set("p pq"))
        };
        filter.headers.insert(HeaderCondition {
            name: "h".into(),
            values: set("v"),
        });
        let canonical = r#"[[[97],[98]],[[112]],[{"name":"h","values":[[118]]}],[{"pointer":["a"],"values":["1"]}],false,false]"#;
        let hash = filter.hash();
        assert_eq!(
            hash.0,
            twox_hash::XxHash64::oneshot(0, canonical.as_bytes())
        );
        assert_eq!(hash.to_string().parse(), Ok(hash));
        filter.decodes = true;
        assert_ne!(filter.hash(), hash);
    }
}

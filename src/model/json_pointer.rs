//! Finds one value in JSON text (RFC 6901), without building the rest.

use std::fmt;

use serde::{
    Deserializer,
    de::{DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

use super::limits;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub struct JsonPointer(Vec<String>);

impl JsonPointer {
    pub fn parse(text: &str) -> Result<Self, String> {
        if !text.is_empty() && !text.starts_with('/') {
            return Err("a JSON Pointer begins with a slash, as in /customer/id".into());
        } else if (text.split('~').skip(1)).any(|rest| !rest.starts_with(['0', '1'])) {
            return Err("write `~` as `~0`, and a slash in a name as `~1`".into());
        } else if text.matches('/').count() > limits::POINTER_STEPS {
            return Err(format!("it has over {} steps", limits::POINTER_STEPS));
        }
        let unescape = |step: &str| step.replace("~1", "/").replace("~0", "~");
        Ok(Self(text.split('/').skip(1).map(unescape).collect()))
    }

    /// The text of the value, if there is one. Fails if `json` is not JSON.
    pub fn find<'a>(&self, mut json: &'a str) -> serde_json::Result<Option<&'a str>> {
        if self.0.is_empty() {
            return Ok(Some(serde_json::from_str::<&RawValue>(json)?.get()));
        }
        for step in &self.0 {
            let mut parser = serde_json::Deserializer::from_str(json);
            let child = match json.trim_ascii_start().starts_with(['{', '[']) {
                true => parser.deserialize_any(Child(step))?,
                false => parser.deserialize_ignored_any(IgnoredAny).map(|_| None)?,
            };
            parser.end()?;
            let Some(child) = child else {
                return Ok(None);
            };
            json = child.get();
        }
        Ok(Some(json))
    }
}

struct Child<'a>(&'a str);

impl<'de> Visitor<'de> for Child<'_> {
    type Value = Option<&'de RawValue>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object or an array")
    }

    /// Of a name that repeats, the last counts, as in most parsers.
    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut found = None;
        while let Some(is_wanted) = members.next_key_seed(IsName(self.0))? {
            let value = members.next_value()?;
            found = is_wanted.then_some(value).or(found);
        }
        Ok(found)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let wanted = self.0.parse::<usize>().ok();
        let mut found = None;
        let mut index = 0;
        while let Some(item) = items.next_element()? {
            found = found.or((wanted == Some(index)).then_some(item));
            index += 1;
        }
        Ok(found)
    }
}

/// Compares a member's name without copying it.
struct IsName<'a>(&'a str);

impl<'de> DeserializeSeed<'de> for IsName<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, name: D) -> Result<bool, D::Error> {
        name.deserialize_bytes(self)
    }
}

impl Visitor<'_> for IsName<'_> {
    type Value = bool;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a name")
    }

    fn visit_bytes<E>(self, name: &[u8]) -> Result<bool, E> {
        Ok(name == self.0.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn it_finds_what_serde_json_finds() {
        let json = r#" {"a": {"b/c": [1, {"~": null}], "": 2}, "\u0061b": "x", "d": 1, "d": [3]} "#;
        let whole: Value = serde_json::from_str(json).unwrap();
        for pointer in "|/a|/a/b~1c/1/~0|/a/|/ab|/ab/0|/d/0|/d/1|/a/b~1c/-|/z".split('|') {
            let found = JsonPointer::parse(pointer).unwrap().find(json).unwrap();
            let found = found.map(|text| serde_json::from_str::<Value>(text).unwrap());
            assert_eq!(found.as_ref(), whole.pointer(pointer), "{pointer}");
        }
    }

    #[test]
    fn text_that_is_not_json_is_an_error_and_deep_json_is_not() {
        let pointer = JsonPointer::parse("/a").unwrap();
        for text in ["", "a", r#"{"a": 1"#, r#"{"a": 1} x"#, "1 2"] {
            assert!(pointer.find(text).is_err(), "{text}");
        }
        let deep = "[".repeat(200_000) + &"]".repeat(200_000);
        assert_eq!(pointer.find(&deep).unwrap(), None);
        assert!(
            ["a", "/~2", "/~"]
                .map(JsonPointer::parse)
                .iter()
                .all(Result::is_err)
        );
    }
}

//! Reads the JSON that is to be encoded, one level at a time, so that every number stays exact.
//!
//! Invariant: a [`Misfit`] quotes no value, since it may be logged.

use std::{
    borrow::Cow,
    collections::HashSet,
    fmt::{self, Display, Write},
    hash::Hash,
    str::FromStr,
};

use base64::{
    Engine,
    engine::general_purpose::{STANDARD_PAD_INDIFFERENT, URL_SAFE_PAD_INDIFFERENT},
};
use bigdecimal::{BigDecimal, ToPrimitive};
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

use super::json::too_deep;
use crate::model::limits;

/// Arithmetic takes time by the square of a number's digits, and an exponent stands for as many.
const MAX_DIGITS: usize = 8192;
/// Names from the input can be of any length.
const STEP_BYTES: usize = 100;

#[derive(Clone, Copy, Deserialize)]
#[serde(transparent)]
pub struct Json<'a>(#[serde(borrow)] &'a RawValue);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
pub enum Class {
    #[strum(to_string = "null")]
    Null,
    #[strum(to_string = "a boolean")]
    Boolean,
    #[strum(to_string = "a number")]
    Number,
    #[strum(to_string = "a string")]
    String,
    #[strum(to_string = "an array")]
    Array,
    #[strum(to_string = "an object")]
    Object,
}

/// Why a value does not fit its schema, and where.
#[derive(Debug)]
pub struct Misfit {
    /// A JSON Pointer.
    pub path: String,
    pub cause: String,
}

pub type Members<'a> = Vec<(Cow<'a, str>, Json<'a>)>;

impl Class {
    pub fn of(json: &[u8]) -> Self {
        match json.first() {
            Some(b'{') => Self::Object,
            Some(b'[') => Self::Array,
            Some(b'"') => Self::String,
            Some(b't' | b'f') => Self::Boolean,
            Some(b'n') | None => Self::Null,
            Some(_) => Self::Number,
        }
    }
}

impl<'a> Json<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Misfit> {
        if bytes.len() > limits::DECODED_BYTES {
            return Err(too_large());
        }
        serde_json::from_slice(bytes).map_err(|error| {
            let hint = if bytes.first().is_some_and(u8::is_ascii_alphabetic) {
                "; a string needs quotes"
            } else {
                ""
            };
            format!("it is not JSON: {error}{hint}").into()
        })
    }

    pub fn raw(self) -> &'a str {
        self.0.get()
    }

    pub fn len(self) -> usize {
        self.raw().len()
    }

    pub fn class(self) -> Class {
        Class::of(self.raw().as_bytes())
    }

    pub fn expect(self, class: Class) -> Result<(), Misfit> {
        if self.class() != class {
            return Err(format!("it is {}, and must be {class}", self.class()).into());
        }
        Ok(())
    }

    pub fn members(self) -> Result<Members<'a>, Misfit> {
        self.expect(Class::Object)?;
        Ok(serde_json::Deserializer::from_str(self.raw()).deserialize_map(InOrder)?)
    }

    pub fn items(self) -> Result<Vec<Self>, Misfit> {
        self.expect(Class::Array)?;
        Ok(serde_json::from_str(self.raw())?)
    }

    /// For a value that a library makes a tree of, in which each item takes far more memory than its text.
    /// The library would also keep only the last of two members with one name.
    pub fn check_tree(self) -> Result<(), Misfit> {
        let most = limits::VALUE_ITEMS;
        if self.len() > most && self.raw().matches([',', '[']).count() > most {
            return Err(format!("it has over {most} members and items").into());
        }
        self.check_names(0)
    }

    fn check_names(self, depth: usize) -> Result<(), Misfit> {
        match self.class() {
            _ if depth > limits::NESTING => Err(too_deep().into()),
            Class::Object => {
                let members = self.members()?;
                check_unique(members.iter().map(|(name, _)| name))?;
                members.iter().try_for_each(|(name, value)| {
                    value.check_names(depth + 1).map_err(|it| it.within(name))
                })
            }
            Class::Array => (self.items()?.iter().enumerate()).try_for_each(|(index, item)| {
                item.check_names(depth + 1).map_err(|it| it.within(index))
            }),
            _ => Ok(()),
        }
    }

    /// Parsers of times would take a leap second for the one before it, and drop a tenth decimal.
    pub fn time(self) -> Result<Cow<'a, str>, Misfit> {
        let text = self.text()?;
        let fraction = text.split_once('.').map_or("", |(_, rest)| rest);
        if text.contains(":60") {
            return Err("it has a 60th second or minute, which its type cannot hold".into());
        } else if fraction.bytes().take_while(u8::is_ascii_digit).count() > 9 {
            return Err("it has a finer fraction of a second than its type can hold".into());
        }
        Ok(text)
    }

    pub fn boolean(self) -> Result<bool, Misfit> {
        self.expect(Class::Boolean).map(|()| self.raw() == "true")
    }

    pub fn text(self) -> Result<Cow<'a, str>, Misfit> {
        self.expect(Class::String)?;
        Ok(serde_json::from_str::<Text>(self.raw())?.0)
    }

    /// Protobuf's JSON allows either alphabet.
    pub fn base64(self) -> Result<Vec<u8>, Misfit> {
        let text = self.text()?;
        let content = (STANDARD_PAD_INDIFFERENT.decode(&*text))
            .or_else(|_| URL_SAFE_PAD_INDIFFERENT.decode(&*text));
        Ok(content.map_err(|_| "it is not base64")?)
    }

    pub fn integer<T: TryFrom<i128>>(self) -> Result<T, Misfit> {
        self.expect(Class::Number)?;
        integer_of(self.raw())
    }

    /// One that is not finite is a string, as decoding writes it.
    pub fn float<T: FromStr + Into<f64> + Copy>(self) -> Result<T, Misfit> {
        if !matches!(self.raw(), r#""NaN""# | r#""Infinity""# | r#""-Infinity""#) {
            self.expect(Class::Number)?;
        }
        float_of(self.raw().trim_matches('"'))
    }

    /// It may be a string or a number.
    pub fn decimal(self) -> Result<BigDecimal, Misfit> {
        decimal_of(&self.digits()?)
    }

    /// The text of a number, which may be in quotes.
    pub fn digits(self) -> Result<Cow<'a, str>, Misfit> {
        if self.class() == Class::String {
            return self.text();
        }
        self.expect(Class::Number).map(|()| self.raw().into())
    }
}

/// Many programs write a whole number as `5.0` or `1e3`.
pub fn integer_of<T: TryFrom<i128>>(digits: &str) -> Result<T, Misfit> {
    let number = match digits.parse::<i64>() {
        Ok(number) => Some(number.into()),
        Err(_) => Some(decimal_of(digits)?)
            .filter(BigDecimal::is_integer)
            .ok_or("it is not a whole number")?
            .to_i128(),
    };
    let fault = || {
        format!(
            "it is out of range for {} number of {} bits",
            if T::try_from(-1).is_ok() {
                "a signed"
            } else {
                "an unsigned"
            },
            8 * size_of::<T>()
        )
    };
    Ok(number.and_then(|it| it.try_into().ok()).ok_or_else(fault)?)
}

pub fn float_of<T: FromStr + Into<f64> + Copy>(digits: &str) -> Result<T, Misfit> {
    let float: T = digits.parse().map_err(|_| "it is not a number")?;
    if !float.into().is_finite() && !matches!(digits, "NaN" | "Infinity" | "-Infinity") {
        return Err(format!(
            "it is out of range for a float of {} bits",
            8 * size_of::<T>()
        )
        .into());
    }
    Ok(float)
}

fn decimal_of(digits: &str) -> Result<BigDecimal, Misfit> {
    let too_long = || Misfit::from(format!("it has over {MAX_DIGITS} digits"));
    if digits.len() > MAX_DIGITS {
        return Err(too_long());
    }
    // The parser would also take underscores.
    let number = digits
        .parse::<BigDecimal>()
        .ok()
        .filter(|_| !digits.contains('_'));
    let number = number.ok_or("it is not a number")?;
    if number.fractional_digit_count().unsigned_abs() > MAX_DIGITS as u64 {
        return Err(too_long());
    }
    Ok(number)
}

pub fn check_unique<T: Hash + Eq + Display>(
    names: impl ExactSizeIterator<Item = T>,
) -> Result<(), Misfit> {
    let mut seen = HashSet::with_capacity(names.len());
    let repeated = names.into_iter().find_map(|name| seen.replace(name));
    repeated.map_or(Ok(()), |name| Err(Misfit::repeated().within(name)))
}

/// Defaults and padding can make a payload much larger than its JSON.
pub fn check_room(output: &[u8]) -> Result<(), Misfit> {
    (output.len() <= limits::DECODED_BYTES)
        .then_some(())
        .ok_or_else(too_large)
}

fn too_large() -> Misfit {
    format!(
        "it is larger than {} MiB",
        limits::DECODED_BYTES / limits::MIB
    )
    .into()
}

/// Adds a member's name, or an item's index, to a JSON Pointer.
pub fn push_step(pointer: &mut String, step: impl Display) {
    pointer.push('/');
    let start = pointer.len();
    write!(pointer, "{step}").ok();
    if pointer[start..].contains(['~', '/']) {
        let escaped = pointer
            .split_off(start)
            .replace('~', "~0")
            .replace('/', "~1");
        pointer.push_str(&escaped);
    }
}

impl Misfit {
    pub fn repeated() -> Self {
        "it is given twice".into()
    }

    #[cold]
    pub fn within(mut self, step: impl Display) -> Self {
        let (step, mut outer) = (step.to_string(), String::new());
        push_step(
            &mut outer,
            step[..step.floor_char_boundary(STEP_BYTES)].escape_debug(),
        );
        self.path.insert_str(0, &outer);
        self
    }
}

impl Display for Misfit {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if !self.path.is_empty() {
            write!(formatter, "{}: ", self.path)?;
        }
        formatter.write_str(&self.cause)
    }
}

impl From<String> for Misfit {
    fn from(cause: String) -> Self {
        Self {
            path: String::new(),
            cause,
        }
    }
}

impl From<&str> for Misfit {
    fn from(cause: &str) -> Self {
        cause.to_owned().into()
    }
}

/// Once the whole is known to be JSON, only a string that is not Unicode can fail.
impl From<serde_json::Error> for Misfit {
    fn from(_: serde_json::Error) -> Self {
        "it has a string with half of a surrogate pair".into()
    }
}

/// Unlike a bare `Cow`, it borrows a string that has no escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// It keeps members that repeat, which a map would hide.
struct InOrder;

impl<'a> Visitor<'a> for InOrder {
    type Value = Members<'a>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::with_capacity(16);
        while let Some((Text(name), value)) = map.next_entry()? {
            members.push((name, value));
        }
        Ok(members)
    }
}

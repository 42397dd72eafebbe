//! Reads Kafka's primitive types. `None` means that the bytes are not what was expected.
//!
//! Nothing is allocated from a length that the bytes only claim.

use std::borrow::Cow;

use crate::model::varint;

/// Of a number of 32 bits.
pub const MAX_VARINT_BYTES: usize = 5;

pub struct Wire<'a> {
    rest: &'a [u8],
    /// Lengths are varints, and each struct ends with tagged fields.
    pub flexible: bool,
}

impl<'a> Wire<'a> {
    pub fn new(rest: &'a [u8]) -> Self {
        Self {
            rest,
            flexible: false,
        }
    }

    pub fn flexible(rest: &'a [u8], flexible: bool) -> Self {
        Self { rest, flexible }
    }

    fn fixed<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.rest.split_off(..N)?.try_into().ok()
    }

    pub fn i8(&mut self) -> Option<i8> {
        self.fixed().map(i8::from_be_bytes)
    }

    pub fn i16(&mut self) -> Option<i16> {
        self.fixed().map(i16::from_be_bytes)
    }

    pub fn i32(&mut self) -> Option<i32> {
        self.fixed().map(i32::from_be_bytes)
    }

    pub fn i64(&mut self) -> Option<i64> {
        self.fixed().map(i64::from_be_bytes)
    }

    pub fn uuid(&mut self) -> Option<u128> {
        self.fixed().map(u128::from_be_bytes)
    }

    fn varint(&mut self) -> Option<i64> {
        let (value, length) = varint::unsigned(self.rest, MAX_VARINT_BYTES)?;
        self.rest = &self.rest[length..];
        Some(value.cast_signed())
    }

    /// Null counts as empty. Every item takes a byte at least, so no length passes what is left.
    fn length(&mut self, is_short: bool) -> Option<usize> {
        let length = match (self.flexible, is_short) {
            (true, _) => self.varint()? - 1,
            (false, true) => self.i16()?.into(),
            (false, false) => self.i32()?.into(),
        };
        let length = if length == -1 {
            0
        } else {
            length.try_into().ok()?
        };
        (length <= self.rest.len()).then_some(length)
    }

    pub fn string(&mut self) -> Option<Cow<'a, str>> {
        let length = self.length(true)?;
        self.rest.split_off(..length).map(String::from_utf8_lossy)
    }

    pub fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.length(false)?;
        self.rest.split_off(..length)
    }

    /// Calls `item` for each element of an array.
    pub fn each(&mut self, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        (0..self.length(false)?).try_for_each(|_| item(self))
    }

    /// An array of structs.
    pub fn structs<T>(&mut self, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        self.list(|wire| {
            let item = item(wire)?;
            wire.tags().map(|()| item)
        })
    }

    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        self.each(|wire| item(wire).map(|item| items.push(item)))?;
        Some(items)
    }

    /// Passes the tagged fields at the end of a struct.
    pub fn tags(&mut self) -> Option<()> {
        self.tagged_fields(|_, _| Some(()))
    }

    /// Calls `field` with each tag and its value.
    pub fn tagged_fields(&mut self, mut field: impl FnMut(i64, Self) -> Option<()>) -> Option<()> {
        let count = if self.flexible { self.varint()? } else { 0 };
        (0..count).try_for_each(|_| {
            let tag = self.varint()?;
            let size = self.varint()?;
            field(
                tag,
                Self::new(self.rest.split_off(..size.try_into().ok()?)?),
            )
        })
    }

    /// The next `length` bytes, or null if that is negative.
    pub fn nullable(&mut self, length: i64) -> Option<Option<&'a [u8]>> {
        match usize::try_from(length) {
            Ok(length) => self.rest.split_off(..length).map(Some),
            Err(_) => Some(None),
        }
    }

    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// Ends a key or a value, in which bytes left over mean a form that we do not know.
    pub fn finish(mut self) -> Option<()> {
        self.tags()?;
        self.rest.is_empty().then_some(())
    }
}

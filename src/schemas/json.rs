//! Writes a decoded value as JSON, within the limits on size and nesting.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::Formatter;

use crate::model::limits;

/// Why a payload cannot be decoded.
pub type Cause = String;

/// A library's message may quote much of a schema.
const CAUSE_BYTES: usize = 400;

pub fn shortened(cause: &str) -> &str {
    &cause[..cause.floor_char_boundary(CAUSE_BYTES)]
}

pub struct JsonWriter {
    bytes: Vec<u8>,
    max_bytes: usize,
    /// A write has failed for lack of room.
    is_full: bool,
}

impl JsonWriter {
    pub fn new(max_bytes: usize, payload_bytes: usize) -> Self {
        Self {
            bytes: Vec::with_capacity((payload_bytes * 4).min(max_bytes)),
            max_bytes,
            is_full: false,
        }
    }

    pub fn of_same_limit(&self) -> Self {
        Self::new(self.max_bytes, 0)
    }

    /// Writes a comma, unless nothing has been written since `start`.
    #[inline]
    pub fn separate(&mut self, start: usize) -> Result<(), Cause> {
        if self.len() > start {
            self.raw(",")
        } else {
            Ok(())
        }
    }

    /// Begins a member of the object whose content begins at `start`.
    pub fn key(&mut self, name: &str, start: usize) -> Result<(), Cause> {
        self.separate(start)?;
        self.value(name)?;
        self.raw(":")
    }

    pub fn since(&self, start: usize) -> &[u8] {
        &self.bytes[start..]
    }

    pub fn truncate(&mut self, length: usize) {
        self.bytes.truncate(length);
    }

    /// Fails if an earlier write has failed for lack of room.
    pub fn check_room(&self) -> Result<(), Cause> {
        if self.is_full {
            Err(too_large(self.max_bytes).to_string())
        } else {
            Ok(())
        }
    }

    #[inline]
    pub fn raw(&mut self, text: &str) -> Result<(), Cause> {
        (self.write_all(text.as_bytes())).map_err(|error| error.to_string())
    }

    pub fn value(&mut self, value: &(impl Serialize + ?Sized)) -> Result<(), Cause> {
        value
            .serialize(&mut self.serializer(0))
            .map_err(|error| error.to_string())
    }

    /// For a number that not every reader could keep exactly.
    pub fn quoted(&mut self, number: impl Serialize) -> Result<(), Cause> {
        self.raw("\"")?;
        self.value(&number)?;
        self.raw("\"")
    }

    /// One that is not finite is written as in Protobuf's JSON.
    pub fn float(&mut self, float: impl Serialize + Into<f64> + Copy) -> Result<(), Cause> {
        match float.into() {
            f64::INFINITY => self.value("Infinity"),
            f64::NEG_INFINITY => self.value("-Infinity"),
            other if other.is_nan() => self.value("NaN"),
            _ => self.value(&float),
        }
    }

    /// `depth` says how many objects are open.
    pub fn serializer(
        &mut self,
        depth: usize,
    ) -> serde_json::Serializer<&mut Self, impl Formatter + use<>> {
        serde_json::Serializer::with_formatter(self, DepthLimit(depth))
    }

    /// What has been written, even if decoding then failed.
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn finish(mut self) -> Result<String, Cause> {
        self.bytes.shrink_to_fit();
        String::from_utf8(self.bytes).map_err(|error| error.to_string())
    }
}

impl Write for JsonWriter {
    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.bytes.len() + bytes.len() > self.max_bytes {
            self.is_full = true;
            return Err(too_large(self.max_bytes));
        }
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cold]
fn too_large(max_bytes: usize) -> io::Error {
    io::Error::other(format!(
        "as JSON it is larger than the {max_bytes} bytes that there is room for"
    ))
}

pub fn too_deep() -> Cause {
    format!("it is nested more than {} deep", limits::NESTING)
}

/// For a value that a library writes, such as a `google.protobuf.Struct`.
struct DepthLimit(usize);

impl Formatter for DepthLimit {
    fn begin_object<W: ?Sized + Write>(&mut self, writer: &mut W) -> io::Result<()> {
        self.0 += 1;
        match self.0 > limits::NESTING {
            true => Err(io::Error::other(too_deep())),
            false => writer.write_all(b"{"),
        }
    }

    fn end_object<W: ?Sized + Write>(&mut self, writer: &mut W) -> io::Result<()> {
        self.0 -= 1;
        writer.write_all(b"}")
    }
}

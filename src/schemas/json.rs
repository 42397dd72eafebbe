//! Writes a decoded value as JSON, within the limits on size and nesting.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::Formatter;

use crate::model::limits;

/// Why a payload cannot be decoded.
pub type Cause = String;

pub struct JsonWriter {
    bytes: Vec<u8>,
    max_bytes: usize,
}

impl JsonWriter {
    pub fn new(max_bytes: usize, payload_bytes: usize) -> Self {
        Self {
            bytes: Vec::with_capacity((payload_bytes * 2).min(max_bytes)),
            max_bytes,
        }
    }

    pub fn raw(&mut self, text: &str) -> Result<(), Cause> {
        (self.write_all(text.as_bytes())).map_err(|error| error.to_string())
    }

    pub fn value(&mut self, value: &(impl Serialize + ?Sized)) -> Result<(), Cause> {
        value
            .serialize(&mut self.serializer())
            .map_err(|error| error.to_string())
    }

    pub fn serializer(&mut self) -> serde_json::Serializer<&mut Self, impl Formatter + use<>> {
        serde_json::Serializer::with_formatter(self, DepthLimit(0))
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
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.max_bytes {
            return Err(io::Error::other(format!(
                "as JSON it is larger than the {} bytes that there is room for",
                self.max_bytes
            )));
        }
        self.bytes.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn too_deep() -> Cause {
    format!("it is nested more than {} deep", limits::NESTING)
}

/// A `google.protobuf.Any` is decoded while it is written, so nothing else bounds its recursion.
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

//! Keeps `kafka-protocol` from reserving memory for an absurd count, which would abort the process.
//!
//! Its decoders read a flexible version's counts as varints, one `try_get_u8` at a time, and an
//! older version's with `try_get_i32`. This buffer fails those reads when the value is too large.

use std::ops::Range;

use bytes::{Buf, Bytes, TryGetError};
use kafka_protocol::protocol::buf::ByteBuf;

/// No list, text or byte field of an admin response is longer.
const MAX_LENGTH: usize = 4 << 20;
/// Tags are varints too, and say nothing of what follows.
const MAX_TAG: usize = 1 << 14;
/// An older version's counts cannot be told from its broker ids, partitions and epochs.
const MAX_NUMBER: usize = 1 << 20;

pub struct Bounded {
    bytes: Bytes,
    is_flexible: bool,
    /// The varint that is being read: its value so far, and the shift of its next byte.
    varint: (usize, u32),
}

impl Bounded {
    pub fn new(bytes: Bytes, is_flexible: bool) -> Self {
        Self {
            bytes,
            is_flexible,
            varint: (0, 0),
        }
    }

    fn check(&self, requested: usize, slack: usize) -> Result<(), TryGetError> {
        let available = self.bytes.len();
        match requested <= MAX_LENGTH.min(available + slack) {
            true => Ok(()),
            false => Err(TryGetError {
                requested,
                available,
            }),
        }
    }
}

impl Buf for Bounded {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.varint = (0, 0);
        self.bytes.advance(count);
    }

    fn try_get_u8(&mut self) -> Result<u8, TryGetError> {
        let byte = self.bytes.try_get_u8()?;
        let (before, shift) = self.varint;
        let value = match shift {
            ..28 => before | usize::from(byte & 0x7f) << shift,
            _ => usize::MAX,
        };
        self.varint = if byte < 0x80 {
            (0, 0)
        } else {
            (value, shift + 7)
        };
        self.check(value, MAX_TAG).map(|()| byte)
    }

    fn try_get_i32(&mut self) -> Result<i32, TryGetError> {
        self.varint = (0, 0);
        let value = self.bytes.try_get_i32()?;
        if !self.is_flexible {
            self.check(value.try_into().unwrap_or(0), MAX_NUMBER)?;
        }
        Ok(value)
    }
}

impl ByteBuf for Bounded {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.bytes.slice(range)
    }

    fn get_bytes(&mut self, size: usize) -> Bytes {
        self.varint = (0, 0);
        self.bytes.split_to(size)
    }
}

//! Numbers of variable length. Kafka's records have signed ones; its responses and protobuf have
//! unsigned ones.

pub const MAX_BYTES: usize = 10;

/// Unset if the bytes end first, or the number does not.
#[inline(always)]
pub fn take(rest: &mut &[u8]) -> Option<i64> {
    // Nearly all have one byte or two.
    let value = match **rest {
        [first @ ..0x80, ref tail @ ..] => {
            *rest = tail;
            u64::from(first)
        }
        [first, second @ ..0x80, ref tail @ ..] => {
            *rest = tail;
            u64::from(first & 0x7f) | u64::from(second) << 7
        }
        _ => {
            let (value, length) = unsigned(rest, MAX_BYTES)?;
            *rest = &rest[length..];
            value
        }
    };
    Some(from_zigzag(value))
}

#[inline(always)]
pub fn from_zigzag(value: u64) -> i64 {
    (value >> 1).cast_signed() ^ -(value & 1).cast_signed()
}

fn to_zigzag(number: i64) -> u64 {
    ((number << 1) ^ (number >> 63)).cast_unsigned()
}

/// The number at the start of `bytes`, and its length. `max_bytes` is 10 at most.
pub fn unsigned(bytes: &[u8], max_bytes: usize) -> Option<(u64, usize)> {
    let mut value = 0;
    for (index, byte) in bytes.iter().take(max_bytes).enumerate() {
        value |= u64::from(byte & 0x7f) << (7 * index);
        if *byte < 0x80 {
            return Some((value, index + 1));
        }
    }
    None
}

/// How many bytes [`put`] writes.
pub fn size(number: i64) -> usize {
    (to_zigzag(number) | 1).ilog2() as usize / 7 + 1
}

pub fn put(buffer: &mut Vec<u8>, number: i64) {
    put_unsigned(buffer, to_zigzag(number));
}

pub fn put_unsigned(buffer: &mut Vec<u8>, number: u64) {
    let mut bytes = [0; MAX_BYTES];
    let length = write_unsigned(&mut bytes, number);
    buffer.extend_from_slice(&bytes[..length]);
}

/// Writes the number at the start of `bytes`, which must have room for it. Returns its length.
#[inline(always)]
pub fn write_unsigned(bytes: &mut [u8], mut rest: u64) -> usize {
    let mut length = 0;
    while rest >= 0x80 {
        bytes[length] = rest as u8 | 0x80;
        rest >>= 7;
        length += 1;
    }
    bytes[length] = rest as u8;
    length + 1
}

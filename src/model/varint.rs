//! Signed numbers of variable length, as Kafka's records have them.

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
            let (value, length) = long(rest)?;
            *rest = &rest[length..];
            value
        }
    };
    Some((value >> 1).cast_signed() ^ -(value & 1).cast_signed())
}

/// Returns the number without its sign, and how many bytes it has.
fn long(bytes: &[u8]) -> Option<(u64, usize)> {
    let mut value = 0;
    for (index, byte) in bytes.iter().take(10).enumerate() {
        value |= u64::from(byte & 0x7f) << (7 * index);
        if *byte < 0x80 {
            return Some((value, index + 1));
        }
    }
    None
}

pub fn put(buffer: &mut Vec<u8>, number: i64) {
    let mut rest = ((number << 1) ^ (number >> 63)).cast_unsigned();
    while rest >= 0x80 {
        buffer.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    buffer.push(rest as u8);
}

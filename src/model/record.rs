//! Records on their way from and to Kafka. `None` is Kafka's null.

use std::sync::Arc;

use bytes::Bytes;

use super::{Decoded, Encode, FetchPosition, TopicName, limits::SMALL_RECORD_BYTES, varint};

const RECORD_FRAMING: usize = 60;
const HEADER_FRAMING: usize = 18;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    /// Kafka takes any bytes, though nearly all clients write UTF-8.
    pub key: Bytes,
    pub value: Option<Bytes>,
}

/// A header's key and value, within a record.
pub type HeaderRef<'a> = (&'a [u8], Option<&'a [u8]>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub position: FetchPosition,
    pub timestamp_ms: Option<i64>,
    /// The key, the value and the headers, as a batch has them. Most records are only passed on, so
    /// taking them apart would be wasted.
    body: Bytes,
    size: usize,
    /// Only the client sees it. A copy in another topic has the body.
    decoded: Option<Arc<Decoded>>,
}

/// A body, and what must live as long as it does.
struct Guarded<G> {
    body: Bytes,
    _guard: G,
}

impl<G> AsRef<[u8]> for Guarded<G> {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

#[inline(always)]
fn field<'a>(rest: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match usize::try_from(varint::take(rest)?) {
        Ok(length) => rest.split_off(..length).map(Some),
        Err(_) => Some(None),
    }
}

#[inline(always)]
fn header<'a>(rest: &mut &'a [u8]) -> Option<HeaderRef<'a>> {
    Some((field(rest)??, field(rest)?))
}

#[inline(always)]
fn size_of_payload(key: Option<&[u8]>, value: Option<&[u8]>) -> usize {
    RECORD_FRAMING + key.map_or(0, <[u8]>::len) + value.map_or(0, <[u8]>::len)
}

#[inline(always)]
fn size_of_header((key, value): HeaderRef) -> usize {
    // A key that is not UTF-8 is sent twice, once with three bytes for each bad one.
    let is_text = key.is_ascii() || str::from_utf8(key).is_ok();
    let second_key = if is_text { 0 } else { 3 * key.len() + 6 };
    HEADER_FRAMING + key.len() + value.map_or(0, <[u8]>::len) + second_key
}

/// Unset unless `rest` is exactly a record's body.
#[inline(always)]
fn size_of_body(mut rest: &[u8]) -> Option<usize> {
    let mut size = size_of_payload(field(&mut rest)?, field(&mut rest)?);
    for _ in 0..u64::try_from(varint::take(&mut rest)?).ok()? {
        size += size_of_header(header(&mut rest)?);
    }
    rest.is_empty().then_some(size)
}

impl Record {
    /// Unset if `body` is not a key, a value and headers in message format 2.
    #[inline(always)]
    pub fn from_body(
        position: FetchPosition,
        timestamp_ms: Option<i64>,
        body: Bytes,
    ) -> Option<Self> {
        let size = size_of_body(&body)?;
        Some(Self {
            position,
            timestamp_ms,
            body,
            size,
            decoded: None,
        })
    }

    pub fn new(
        position: FetchPosition,
        timestamp_ms: Option<i64>,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[HeaderRef],
    ) -> Self {
        let put = |body: &mut Vec<u8>, field: Option<&[u8]>| {
            varint::put(body, field.map_or(-1, |bytes| bytes.len() as i64));
            body.extend_from_slice(field.unwrap_or_default());
        };
        let mut body = Vec::new();
        put(&mut body, key);
        put(&mut body, value);
        varint::put(&mut body, headers.len() as i64);
        for &(key, value) in headers {
            put(&mut body, Some(key));
            put(&mut body, value);
        }
        Self::from_body(position, timestamp_ms, body.into())
            .unwrap_or_else(|| unreachable!("the body was just encoded"))
    }

    /// The key, the value and the headers.
    #[inline(always)]
    pub fn parts(
        &self,
    ) -> (
        Option<&[u8]>,
        Option<&[u8]>,
        impl Iterator<Item = HeaderRef<'_>> + Clone,
    ) {
        let mut rest = &self.body[..];
        let key = field(&mut rest).flatten();
        let value = field(&mut rest).flatten();
        let _count = varint::take(&mut rest);
        (key, value, std::iter::from_fn(move || header(&mut rest)))
    }

    pub fn key(&self) -> Option<&[u8]> {
        field(&mut &self.body[..]).flatten()
    }

    pub fn value(&self) -> Option<&[u8]> {
        self.parts().1
    }

    pub fn headers(&self) -> impl Iterator<Item = HeaderRef<'_>> + Clone {
        self.parts().2
    }

    /// The value of the last header with this key.
    pub fn header(&self, key: &str) -> Option<&[u8]> {
        let named = self.headers().filter(|header| header.0 == key.as_bytes());
        named.last()?.1
    }

    /// No encoding of the record in a batch is longer than this.
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn decoded(&self) -> Option<&Arc<Decoded>> {
        self.decoded.as_ref()
    }

    /// For a record that has no decoding yet.
    pub fn with_decoded(mut self, decoded: Arc<Decoded>) -> Self {
        let parts = [(&decoded.key, self.key()), (&decoded.value, self.value())];
        let growth = (parts.into_iter())
            .filter_map(|(decoding, original)| Some(decoding.as_ref()?.growth(original)));
        self.size += growth.sum::<usize>();
        self.decoded = Some(decoded);
        self
    }

    /// Such a record has a buffer to itself, and is never copied.
    #[inline]
    pub fn is_large(&self) -> bool {
        self.body.len() > SMALL_RECORD_BYTES
    }

    /// `guard` is dropped with the last clone of the record, or of a part of it.
    pub fn holding(self, guard: impl Send + 'static) -> Self {
        let body = Bytes::from_owner(Guarded {
            body: self.body,
            _guard: guard,
        });
        Self { body, ..self }
    }

    /// Unset unless `part` lies within the record.
    pub fn share(&self, part: &[u8]) -> Option<Bytes> {
        let is_within = self.body.as_ptr_range().contains(&part.as_ptr());
        is_within.then(|| self.body.slice_ref(part))
    }

    /// The record as it was before headers were added to its first `count`, without its decoding.
    pub fn with_first_headers(&self, count: usize, timestamp_ms: Option<i64>) -> Self {
        let (key, value, headers) = self.parts();
        if !self.is_large() {
            let headers = Vec::from_iter(headers.take(count));
            return Self::new(self.position, timestamp_ms, key, value, &headers);
        }
        // The body keeps its old count of headers, which `parts` does not go by.
        let mut rest = &self.body[..];
        _ = (field(&mut rest), field(&mut rest), varint::take(&mut rest));
        (0..count).for_each(|_| _ = header(&mut rest));
        Self {
            position: self.position,
            timestamp_ms,
            body: self.body.slice(..self.body.len() - rest.len()),
            size: size_of_payload(key, value)
                + headers.take(count).map(size_of_header).sum::<usize>(),
            decoded: None,
        }
    }

    /// A copy that shares no buffer with other records.
    pub fn detached(&self) -> Self {
        if self.is_large() {
            return self.clone();
        }
        Self {
            body: Bytes::copy_from_slice(&self.body),
            decoded: self.decoded.clone(),
            ..*self
        }
    }

    /// The same key, value and headers, to be written elsewhere.
    pub fn to_new(&self) -> NewRecord {
        let share = |bytes| self.body.slice_ref(bytes);
        let (key, value, headers) = self.parts();
        let header = |(key, value): HeaderRef<'_>| Header {
            key: self.body.slice_ref(key),
            value: value.map(|value| self.body.slice_ref(value)),
        };
        NewRecord {
            key: key.map(share),
            value: value.map(share),
            headers: headers.map(header).collect(),
            partition: None,
            timestamp_ms: None,
        }
    }

    /// The position just after this record.
    pub fn next(&self) -> FetchPosition {
        FetchPosition {
            offset: self.position.offset + 1,
            ..self.position
        }
    }
}

#[derive(Clone, Debug)]
pub struct NewRecord {
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
    pub headers: Vec<Header>,
    pub partition: Option<i32>,
    pub timestamp_ms: Option<i64>,
}

impl NewRecord {
    /// Its key, value and headers, without framing.
    pub fn payload_bytes(&self) -> usize {
        let len = |bytes: &Option<Bytes>| bytes.as_ref().map_or(0, Bytes::len);
        let headers = self
            .headers
            .iter()
            .map(|header| header.key.len() + len(&header.value));
        len(&self.key) + len(&self.value) + headers.sum::<usize>()
    }
}

/// A record that an ack produces.
#[derive(Clone, Debug)]
pub struct Output {
    pub topic: TopicName,
    pub record: NewRecord,
    /// Set if its key or value is JSON that has yet to be encoded.
    pub encode: Option<Arc<Encode>>,
}

impl Output {
    /// Roughly the memory that it takes.
    pub fn size(&self) -> usize {
        size_of::<Self>() + size_of_val(&self.record.headers[..]) + self.record.payload_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_loses_its_added_headers_and_a_large_one_is_not_copied_for_that() {
        let headers: [HeaderRef; 3] = [
            (b"own", None),
            (b"\xff", Some(b"1")),
            (b"added", Some(b"2")),
        ];
        for size in [10, 2 * SMALL_RECORD_BYTES] {
            let value = vec![7; size];
            let with = |time, headers| {
                Record::new(FetchPosition::at(3), time, None, Some(&value), headers)
            };
            let stored = with(None, &headers);
            for count in 0..3 {
                let original = stored.with_first_headers(count, Some(5)).detached();
                assert!(original.headers().eq(headers[..count].iter().copied()));
                assert_eq!(original.size(), with(Some(5), &headers[..count]).size());
                assert_eq!(
                    (original.value(), original.timestamp_ms),
                    (Some(&*value), Some(5))
                );
                assert_eq!(stored.share(original.value().unwrap()).is_some(), size > 10);
            }
        }
    }
}

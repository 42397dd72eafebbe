//! Records on their way from and to Kafka. `None` is Kafka's null.

use bytes::Bytes;

use super::FetchPosition;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    /// Kafka takes any bytes, though nearly all clients write UTF-8.
    pub key: Bytes,
    pub value: Option<Bytes>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub position: FetchPosition,
    pub timestamp_ms: Option<i64>,
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
    pub headers: Vec<Header>,
}

impl Record {
    /// No encoding of the record in a batch is longer than this.
    pub fn size(&self) -> usize {
        const RECORD_FRAMING: usize = 60;
        const HEADER_FRAMING: usize = 18;
        let len = |bytes: &Option<Bytes>| bytes.as_ref().map_or(0, Bytes::len);
        // A name that is not UTF-8 is sent twice, once with three bytes for each bad one.
        let name = |key: &[u8]| match key.is_ascii() || str::from_utf8(key).is_ok() {
            true => key.len(),
            false => 4 * key.len() + 6,
        };
        let header = |header: &Header| HEADER_FRAMING + name(&header.key) + len(&header.value);
        let headers: usize = self.headers.iter().map(header).sum();
        RECORD_FRAMING + len(&self.key) + len(&self.value) + headers
    }

    /// A copy that shares no buffer with other records.
    pub fn detached(&self) -> Self {
        let copy = |bytes: &Option<Bytes>| bytes.as_deref().map(Bytes::copy_from_slice);
        let header = |header: &Header| Header {
            key: Bytes::copy_from_slice(&header.key),
            value: copy(&header.value),
        };
        Self {
            key: copy(&self.key),
            value: copy(&self.value),
            headers: self.headers.iter().map(header).collect(),
            ..*self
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

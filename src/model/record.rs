//! Records on their way from and to Kafka. `None` is Kafka's null.

use bytes::Bytes;

use super::FetchPosition;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    pub key: String,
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
        let header = |header: &Header| HEADER_FRAMING + header.key.len() + len(&header.value);
        let headers: usize = self.headers.iter().map(header).sum();
        RECORD_FRAMING + len(&self.key) + len(&self.value) + headers
    }

    /// A copy that shares no buffer with other records.
    pub fn detached(&self) -> Self {
        let copy = |bytes: &Option<Bytes>| bytes.as_deref().map(Bytes::copy_from_slice);
        let header = |header: &Header| Header {
            key: header.key.clone(),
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

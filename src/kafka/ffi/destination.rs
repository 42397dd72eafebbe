//! A producer's hold on one topic. The `rdkafka` crate names the topic with each record, and
//! librdkafka then walks the list of all that the handle has written to, under its main lock.

use std::{ffi::c_void, ptr, sync::Arc};

use bytes::Bytes;
use rdkafka::{
    bindings::{
        self as c, rd_kafka_vtype_t::*, rd_kafka_vu_s__bindgen_ty_1 as Value,
        rd_kafka_vu_s__bindgen_ty_1__bindgen_ty_1 as Memory,
    },
    client::Client,
    producer::ProducerContext,
};

use super::{c_string, check, check_owned};
use crate::{
    kafka::{Error, Fault},
    model::{Header, NewRecord},
};

const BY_KEY: i32 = -1;

/// Keeps the records, whose values librdkafka sends without a copy of its own.
pub trait HoldsValues {
    /// `records` must be kept until each record of the call that begins with this id has its outcome.
    fn hold(&self, first_id: usize, records: Arc<[NewRecord]>);
}

pub struct Destination<'a> {
    handle: *mut c::rd_kafka_t,
    topic: *mut c::rd_kafka_topic_t,
    /// The producer's context, which is dropped only after its handle.
    values: &'a dyn HoldsValues,
}

impl<'a> Destination<'a> {
    pub fn new(
        producer: &'a Client<impl ProducerContext<DeliveryOpaque = usize> + HoldsValues>,
        name: &str,
    ) -> Result<Self, Error> {
        let handle = producer.native_ptr();
        let text = c_string(name)?;
        // SAFETY: the handle is valid while it is borrowed, and the name is copied.
        let topic = unsafe { c::rd_kafka_topic_new(handle, text.as_ptr(), ptr::null_mut()) };
        if topic.is_null() {
            return Err(Fault::Refused.because(format!("librdkafka refuses the topic {name}")));
        }
        Ok(Self {
            handle,
            topic,
            values: &**producer.context(),
        })
    }

    /// Sends the records at `indexes` as the iterator is read, with ids that count up from `first_id`.
    /// One delivery report follows for each that does not fail here.
    pub fn send(
        &self,
        records: &Arc<[NewRecord]>,
        indexes: &[usize],
        first_id: usize,
    ) -> impl Iterator<Item = Result<(), Error>> {
        self.values.hold(first_id, records.clone());
        (indexes.iter().zip(first_id..)).map(|(&index, id)| self.send_held(&records[index], id))
    }

    fn send_held(&self, record: &NewRecord, id: usize) -> Result<(), Error> {
        let headers = Headers::new(&record.headers)?;
        let partition = record.partition.unwrap_or(BY_KEY);
        let key = memory(&record.key);
        let value = memory(&record.value);
        let time = record.timestamp_ms.unwrap_or(0);
        let id = id as *mut c_void;
        let fields = [
            (RD_KAFKA_VTYPE_RKT, Value { rkt: self.topic }),
            (RD_KAFKA_VTYPE_PARTITION, Value { i32_: partition }),
            (RD_KAFKA_VTYPE_KEY, Value { mem: key }),
            (RD_KAFKA_VTYPE_VALUE, Value { mem: value }),
            (RD_KAFKA_VTYPE_TIMESTAMP, Value { i64_: time }),
            (RD_KAFKA_VTYPE_OPAQUE, Value { ptr: id }),
            (RD_KAFKA_VTYPE_HEADERS, Value { headers: headers.0 }),
        ]
        .map(|(vtype, u)| c::rd_kafka_vu_t { vtype, u });
        // SAFETY: each value is of its tag's type, and the error is ours. The bytes are copied,
        // except those of the value, which is held until its delivery report.
        unsafe {
            let error = c::rd_kafka_produceva(self.handle, fields.as_ptr(), fields.len());
            check_owned(error).map_err(|error| match error.fault {
                Fault::UnknownPartition => error
                    .fault
                    .because(format!("the topic has no partition {partition}")),
                _ => error,
            })?;
        }
        // The message owns them now.
        std::mem::forget(headers);
        Ok(())
    }
}

impl Drop for Destination<'_> {
    fn drop(&mut self) {
        // SAFETY: this reference is ours. Messages under way have their own.
        unsafe { c::rd_kafka_topic_destroy(self.topic) }
    }
}

/// Null if there are none.
struct Headers(*mut c::rd_kafka_headers_t);

impl Headers {
    fn new(headers: &[Header]) -> Result<Self, Error> {
        if headers.is_empty() {
            return Ok(Self(ptr::null_mut()));
        }
        // SAFETY: it has no conditions.
        let list = Self(unsafe { c::rd_kafka_headers_new(headers.len()) });
        for header in headers {
            let name = header.key.as_ptr().cast();
            let value = memory(&header.value);
            let name_size = header.key.len() as isize;
            let size = value.size as isize;
            // SAFETY: the list is valid, and copies the name and the value.
            let code = unsafe { c::rd_kafka_header_add(list.0, name, name_size, value.ptr, size) };
            check(code as i32)?;
        }
        Ok(list)
    }
}

impl Drop for Headers {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: no message took the list, so it is still ours.
            unsafe { c::rd_kafka_headers_destroy(self.0) }
        }
    }
}

fn memory(bytes: &Option<Bytes>) -> Memory {
    let place = |bytes: &Bytes| (bytes.as_ptr().cast_mut().cast(), bytes.len());
    let (ptr, size) = bytes.as_ref().map_or((ptr::null_mut(), 0), place);
    Memory { ptr, size }
}

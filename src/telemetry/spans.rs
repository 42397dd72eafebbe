//! The operations that are traced and measured: a call, a send, a delivery and a failure.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Instant,
};

use opentelemetry::{
    Context, KeyValue, global,
    propagation::Extractor,
    trace::{Link, Span, SpanKind, Status, TraceContextExt, Tracer},
};
use opentelemetry_sdk::trace::{self as sdk, SdkTracer};

use super::{
    instruments::{CALLS, CONSUMED, DELIVERED, GROUP_DEAD_LETTERS, NACKED, OPERATIONS, SENT},
    names::*,
};
use crate::model::{Header, NewRecord, Record, TopicPartition};

/// Unset while traces are off.
pub(super) static TRACER: OnceLock<SdkTracer> = OnceLock::new();

const SETTLE: &str = "settle";
const TRACE_HEADER: &str = "traceparent";
/// As many as the SDK keeps by default.
const LINKS: usize = 128;
const SERVER_ERRORS: [&str; 6] = [
    "UNKNOWN",
    "DEADLINE_EXCEEDED",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
];

/// A gRPC call, which is recorded when it is dropped.
pub struct Call {
    pub context: Context,
    /// A call that ends without a status was cancelled.
    pub status: &'static str,
    method: &'static str,
    began: Instant,
}

impl Call {
    pub fn begin(method: &'static str, metadata: &dyn Extractor) -> Self {
        let context = TRACER.get().map_or_else(Context::new, |tracer| {
            let parent = global::get_text_map_propagator(|propagator| propagator.extract(metadata));
            let span = tracer.span_builder(method).with_kind(SpanKind::Server);
            parent.with_span(span.start_with_context(tracer, &parent))
        });
        Self {
            context,
            status: "CANCELLED",
            method,
            began: Instant::now(),
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let attributes = [
            (RPC_SYSTEM, "grpc"),
            (RPC_METHOD, self.method),
            (RPC_STATUS, self.status),
        ];
        let attributes = attributes.map(|(key, value)| KeyValue::new(key, value));
        let error = Some(self.status).filter(|status| SERVER_ERRORS.contains(status));
        let attributes = finish(&self.context, attributes.into(), error);
        CALLS.record(self.began.elapsed().as_secs_f64(), &attributes);
    }
}

/// One write of records to Kafka.
pub struct Sending {
    context: Context,
    topic: Arc<str>,
    count: u64,
    began: Instant,
}

impl Sending {
    /// Puts the trace into each record that has none of its own.
    pub fn begin(call: &Context, topic: &Arc<str>, records: &mut [NewRecord]) -> Self {
        let count = records.len() as u64;
        let context = TRACER.get().map_or_else(Context::new, |tracer| {
            let span = tracer
                .span_builder(format!("send {topic}"))
                .with_kind(SpanKind::Producer);
            let span = span.with_attributes([KeyValue::new(BATCH_COUNT, count as i64)]);
            let context = call.with_span(span.start_with_context(tracer, call));
            let mut fields = HashMap::<String, String>::new();
            global::get_text_map_propagator(|propagator| {
                propagator.inject_context(&context, &mut fields)
            });
            fields.retain(|_, value| !value.is_empty());
            let has = |record: &NewRecord, key: &str| {
                record.headers.iter().any(|header| header.key == key)
            };
            for record in records
                .iter_mut()
                .filter(|record| !has(record, TRACE_HEADER))
            {
                let new = fields.iter().filter(|(key, _)| !has(record, key));
                let new = Vec::from_iter(new.map(|(key, value)| Header {
                    key: key.clone().into(),
                    value: Some(value.clone().into()),
                }));
                record.headers.extend(new);
            }
            context
        });
        Self {
            context,
            topic: topic.clone(),
            count,
            began: Instant::now(),
        }
    }

    /// `error` is the reason of the first failure.
    pub fn end(self, error: Option<&'static str>) {
        let attributes = finish(&self.context, messaging("send", "send", &self.topic), error);
        SENT.add(self.count, &attributes);
        OPERATIONS.record(self.began.elapsed().as_secs_f64(), &attributes);
    }
}

/// Records of one partition that a session has read, each with its offset there.
pub struct Consumed<'a, R> {
    pub partition: &'a TopicPartition,
    pub group: Option<&'a str>,
    pub client_id: &'a str,
    pub records: R,
}

impl<'a, 'r, R: Iterator<Item = (i64, &'r Record)> + Clone> Consumed<'a, R> {
    /// The span begins a trace, and links to those of the records' producers.
    fn span(self, name: &'static str, kind: &'static str) -> Option<sdk::Span> {
        let tracer = TRACER.get()?;
        let mut attributes = messaging(name, kind, &self.partition.topic);
        attributes.extend([
            KeyValue::new(PARTITION, self.partition.index.to_string()),
            KeyValue::new(BATCH_COUNT, self.records.clone().count() as i64),
        ]);
        attributes.extend(
            self.group
                .map(|group| KeyValue::new(GROUP, group.to_owned())),
        );
        attributes.push(KeyValue::new(CLIENT_ID, self.client_id.to_owned()));
        let records = self.records;
        if kind == SETTLE
            && let Ok((offset, _)) = itertools::Itertools::exactly_one(records.clone())
        {
            attributes.push(KeyValue::new(OFFSET, offset));
        }
        let link = |(offset, record): (i64, &Record)| {
            let context = global::get_text_map_propagator(|propagator| {
                propagator.extract_with_context(&Context::new(), &Headers(record))
            });
            let producer = Some(context.span().span_context().clone())
                .filter(|producer| producer.is_valid())?;
            Some(Link::new(producer, vec![KeyValue::new(OFFSET, offset)], 0))
        };
        let with_headers = records.filter(|(_, record)| record.headers().next().is_some());
        let span = tracer
            .span_builder(format!("{name} {}", self.partition.topic))
            .with_kind(SpanKind::Client)
            .with_attributes(attributes)
            .with_links(with_headers.filter_map(link).take(LINKS).collect());
        Some(span.start_with_context(tracer, &Context::new()))
    }

    /// It leaves the nack's reason out, since that may quote the record.
    fn failure_span(self, name: &'static str) {
        if let Some(mut span) = self.span(name, SETTLE) {
            span.set_status(Status::error(name));
        }
    }
}

/// Counts a batch for a client. A broadcast's `group_label` is its prefix, since each has a group
/// of its own.
pub fn delivered<'r>(
    batch: Consumed<impl Iterator<Item = (i64, &'r Record)> + Clone>,
    group_label: Option<&str>,
) {
    let count = batch.records.clone().count() as u64;
    DELIVERED.add(count);
    let mut attributes = messaging("receive", "receive", &batch.partition.topic);
    attributes.extend(group_label.map(|group| KeyValue::new(GROUP, group.to_owned())));
    CONSUMED.add(count, &attributes);
    drop(batch.span("receive", "receive"));
}

/// One span for each run of records from a partition.
pub fn nacked(records: &[(TopicPartition, Record)], group: Option<&str>, client_id: &str) {
    NACKED.add(records.len() as u64);
    for run in records.chunk_by(|a, b| a.0 == b.0) {
        let batch = Consumed {
            partition: &run[0].0,
            group,
            client_id,
            records: run
                .iter()
                .map(|(_, record)| (record.position.offset, record)),
        };
        batch.failure_span("nack");
    }
}

pub fn dead_lettered<'r>(
    batch: Consumed<impl Iterator<Item = (i64, &'r Record)> + Clone>,
    group_label: Option<&str>,
) {
    let labels = [
        KeyValue::new("group", group_label.unwrap_or_default().to_owned()),
        KeyValue::new("topic", batch.partition.topic.clone()),
    ];
    GROUP_DEAD_LETTERS.add(batch.records.clone().count() as u64, &labels);
    batch.failure_span("dead_letter");
}

fn messaging(name: &'static str, kind: &'static str, topic: &Arc<str>) -> Vec<KeyValue> {
    vec![
        KeyValue::new(MESSAGING_SYSTEM, "kafka"),
        KeyValue::new(OPERATION_NAME, name),
        KeyValue::new(OPERATION_TYPE, kind),
        KeyValue::new(DESTINATION, topic.clone()),
    ]
}

/// Ends the span, and returns the attributes that its metrics have too.
fn finish(
    context: &Context,
    mut attributes: Vec<KeyValue>,
    error: Option<&'static str>,
) -> Vec<KeyValue> {
    let span = context.span();
    if let Some(error) = error {
        attributes.push(KeyValue::new(ERROR_TYPE, error));
        span.set_status(Status::error(error));
    }
    span.set_attributes(attributes.iter().cloned());
    span.end();
    attributes
}

struct Headers<'a>(&'a Record);

impl Extractor for Headers<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        str::from_utf8(self.0.header(key)?).ok()
    }

    fn keys(&self) -> Vec<&str> {
        let keys = self.0.headers().map(|(key, _)| str::from_utf8(key));
        keys.flatten().collect()
    }
}

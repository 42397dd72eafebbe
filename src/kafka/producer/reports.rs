//! Gathers a producer's delivery reports into one answer for each call.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use rdkafka::{
    ClientContext,
    config::RDKafkaLogLevel,
    error::{KafkaError, RDKafkaErrorCode},
    message::{DeliveryResult, Message},
    producer::ProducerContext,
};
use tokio::sync::oneshot;

use crate::{
    kafka::{
        Error, Fault,
        ffi::{HoldsValues, may_be_stored},
    },
    model::NewRecord,
};

#[derive(Debug)]
pub enum Produced {
    /// An idempotent retry of a record that was stored already learns no offset.
    Written { partition: i32, offset: Option<i64> },
    Failed {
        error: Error,
        maybe_written: bool,
        /// Set if the record got as far as having one.
        partition: Option<i32>,
    },
}

impl Produced {
    /// For a record that was never sent.
    pub fn refused(error: Error) -> Self {
        Self::Failed {
            error,
            maybe_written: false,
            partition: None,
        }
    }

    pub fn partition(&self) -> Option<i32> {
        match self {
            Self::Written { partition, .. } => Some(*partition),
            Self::Failed { partition, .. } => *partition,
        }
    }

    pub fn error(&self) -> Option<&Error> {
        match self {
            Self::Written { .. } => None,
            Self::Failed { error, .. } => Some(error),
        }
    }
}

/// Each record has an id, and a call's ids are consecutive.
#[derive(Default)]
pub struct Reports(Mutex<Calls>);

#[derive(Default)]
struct Calls {
    next_id: usize,
    by_first_id: BTreeMap<usize, Call>,
}

struct Call {
    outcomes: Vec<Produced>,
    awaited: usize,
    held: Option<Arc<[NewRecord]>>,
    reply: oneshot::Sender<Vec<Produced>>,
}

impl Reports {
    /// Returns the first of `count` ids. `reply` is sent when each has been settled once.
    pub fn expect(&self, count: usize, reply: oneshot::Sender<Vec<Produced>>) -> usize {
        let unsettled = || Produced::Failed {
            error: Fault::Retriable.because(""),
            maybe_written: true,
            partition: None,
        };
        let call = Call {
            outcomes: std::iter::repeat_with(unsettled).take(count).collect(),
            awaited: count,
            held: None,
            reply,
        };
        let mut calls = self.0.lock();
        let first = calls.next_id;
        calls.next_id += count;
        calls.by_first_id.insert(first, call);
        first
    }

    pub fn settle(&self, id: usize, outcome: Produced) {
        let mut calls = self.0.lock();
        let calls = &mut calls.by_first_id;
        let Some((&first, call)) = calls.range_mut(..=id).next_back() else {
            return;
        };
        call.outcomes[id - first] = outcome;
        call.awaited -= 1;
        if call.awaited == 0
            && let Some(call) = calls.remove(&first)
        {
            // The caller then has the last reference, unless it has stopped waiting.
            drop(call.held);
            call.reply.send(call.outcomes).ok();
        }
    }
}

impl HoldsValues for Reports {
    fn hold(&self, first_id: usize, records: Arc<[NewRecord]>) {
        let mut calls = self.0.lock();
        (calls.by_first_id.entry(first_id)).and_modify(|call| call.held = Some(records));
    }
}

impl ClientContext for Reports {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, line: &str) {
        tracing::debug!(target: "librdkafka", facility, line);
    }

    fn error(&self, error: KafkaError, line: &str) {
        tracing::debug!(target: "librdkafka", %error, line);
    }
}

impl ProducerContext for Reports {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, id: Self::DeliveryOpaque) {
        let produced = match result {
            Ok(message) => Produced::Written {
                partition: message.partition(),
                offset: Some(message.offset()).filter(|&offset| offset >= 0),
            },
            Err((error, message)) => {
                let is_invalid =
                    error.rdkafka_error_code() == Some(RDKafkaErrorCode::InvalidRecord);
                let mut error = Error::from(error.clone());
                // librdkafka drops the broker's own explanation, so the likely cause is added here.
                if is_invalid && message.key().is_none() {
                    error.message += "; the record has no key, which a compacted topic needs";
                }
                let partition = Some(message.partition()).filter(|&index| index >= 0);
                // librdkafka takes UNKNOWN_SERVER_ERROR, a storage error and a change of leader as
                // proof that nothing was stored, though each can follow the append.
                let is_in_doubt = partition.is_some() && !error.refuses_record();
                Produced::Failed {
                    error,
                    maybe_written: is_in_doubt || may_be_stored(message),
                    partition,
                }
            }
        };
        self.settle(id, produced);
    }
}

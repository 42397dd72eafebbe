//! ProducerService.

use tokio_util::task::TaskTracker;
use tonic::{Request, Response};

use super::{admission::CallMemory, auth::caller, fields, streams::RpcResult};
use crate::{
    access::{Action, Kind},
    api::v1::{
        self, header,
        new_record::{Key, Value},
        produce_response,
        producer_service_server::ProducerService,
    },
    kafka::{Produced, Producer},
    model::{Header, NewRecord, Problem, Reason, Topic, limits, topic_name},
    telemetry::spans::Sending,
    topics::{Catalog, Watcher},
};

pub struct ProducerApi {
    pub producer: Producer,
    pub watcher: Watcher,
    pub tasks: TaskTracker,
}

#[tonic::async_trait]
impl ProducerService for ProducerApi {
    async fn produce(
        &self,
        request: Request<v1::ProduceRequest>,
    ) -> RpcResult<v1::ProduceResponse> {
        let trace = request.extensions().get().cloned().unwrap_or_default();
        let memory = request.extensions().get::<CallMemory>().cloned();
        let caller = caller(&request)?;
        let request = request.into_inner();
        let name = topic_name("topic", &request.topic)?;
        caller.require(Action::Produce, Kind::Topic, &name)?;
        caller.require_writable("Produce")?;
        fields::list("records", &request.records, limits::PRODUCE_RECORDS)?;
        fields::ensure(
            !request.records.is_empty(),
            "records",
            "at least one is required",
        )?;
        let records = request.records.into_iter().enumerate().map(record);
        let mut records = records.collect::<Result<Vec<_>, _>>()?;
        let topic = self.find(&name, &records).await?;
        let sending = Sending::begin(&trace, &name, &mut records);
        // librdkafka keeps the records of a call that is cancelled, so their memory stays reserved.
        let producer = self.producer.clone();
        let writing = self.tasks.spawn(async move {
            let outcomes = producer.produce(topic, records).await;
            drop(memory);
            outcomes
        });
        let stopped = |_| Reason::Internal.because("the producer stopped unexpectedly");
        let outcomes = writing.await.map_err(stopped)?;
        let failure = outcomes
            .as_ref()
            .map_or_else(Some, |all| all.iter().find_map(Produced::error));
        sending.end(failure.map(|error| Problem::from(error.clone()).reason.name()));
        let outcomes = outcomes.map_err(Problem::from)?;
        if let Some(problem) = total_failure(&outcomes) {
            return Err(problem.into());
        }
        let results = outcomes.into_iter().map(result).collect();
        Ok(Response::new(v1::ProduceResponse { results }))
    }
}

impl ProducerApi {
    /// Asks the watcher, where librdkafka would wait half a minute for a missing topic to appear.
    async fn find(&self, name: &str, records: &[NewRecord]) -> Result<Topic, Problem> {
        let highest = records.iter().filter_map(|record| record.partition).max();
        let find = |catalog: &Catalog| catalog.get(name).cloned();
        let recent = self.watcher.recent().and_then(|catalog| find(&catalog));
        if let Some(topic) = recent.filter(|topic| highest < Some(topic.partition_count)) {
            return Ok(topic);
        }
        let missing = || Reason::TopicNotFound.because(format!("topic {name} does not exist"));
        find(&*self.watcher.fresh().await?).ok_or_else(missing)
    }
}

pub fn record((index, record): (usize, v1::NewRecord)) -> Result<NewRecord, Problem> {
    let invalid = |name, fault| Err(Problem::invalid(&format!("records[{index}].{name}"), fault));
    if record.partition.is_some_and(|partition| partition < 0) {
        return invalid(
            "partition",
            "cannot be negative; leave it unset to go by the key",
        );
    }
    // librdkafka would put the present time in place of zero.
    if record.timestamp_ms.is_some_and(|millis| millis <= 0) {
        return invalid(
            "timestamp_ms",
            "must be above zero; leave it unset for the present time",
        );
    }
    if record.headers.len() > limits::LIST_ITEMS {
        return invalid("headers", "there are more than 10000");
    }
    let header = |header: v1::Header| Header {
        key: if header.raw_key.is_empty() {
            header.key.into()
        } else {
            header.raw_key
        },
        value: header.value.map(|value| match value {
            header::Value::ValueBytes(bytes) => bytes,
            header::Value::ValueText(text) => text.into(),
        }),
    };
    Ok(NewRecord {
        key: record.key.map(|key| match key {
            Key::KeyBytes(bytes) => bytes,
            Key::KeyText(text) => text.into(),
        }),
        value: record.value.map(|value| match value {
            Value::ValueBytes(bytes) => bytes,
            Value::ValueText(text) => text.into(),
        }),
        headers: record.headers.into_iter().map(header).collect(),
        partition: record.partition,
        timestamp_ms: record.timestamp_ms,
    })
}

/// The call fails when no record is known to be written.
fn total_failure(outcomes: &[Produced]) -> Option<Problem> {
    let mut first = None;
    let mut in_doubt = false;
    for outcome in outcomes {
        let Produced::Failed {
            error,
            maybe_written,
            ..
        } = outcome
        else {
            return None;
        };
        first.get_or_insert(error);
        in_doubt |= maybe_written;
    }
    let mut problem = Problem::from(first?.clone());
    problem.message += if in_doubt {
        "; some records may be in the log all the same"
    } else {
        "; no record was written"
    };
    Some(problem)
}

fn result(produced: Produced) -> produce_response::Result {
    match produced {
        Produced::Written { partition, offset } => produce_response::Result {
            partition: Some(partition),
            offset,
            ..Default::default()
        },
        Produced::Failed {
            error,
            maybe_written,
            ..
        } => produce_response::Result {
            problem: Some(Problem::from(error).into()),
            maybe_written,
            ..Default::default()
        },
    }
}

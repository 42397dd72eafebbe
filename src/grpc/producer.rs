//! ProducerService.

use std::sync::Arc;

use tokio_util::task::TaskTracker;
use tonic::{Request, Response};

use super::{admission::CallMemory, auth::caller, fields, new_record, streams::RpcResult};
use crate::{
    access::{Action, Kind},
    api::v1::{self, produce_response, producer_service_server::ProducerService},
    kafka::{Produced, Producer},
    model::{NewRecord, Output, Problem, Reason, Topic, limits, topic_name},
    schemas::{Encoder, Registry},
    telemetry::spans::Sending,
    topics::{Catalog, Watcher},
};

pub struct ProducerApi {
    pub producer: Producer,
    pub watcher: Watcher,
    pub registry: Arc<Registry>,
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
        let outputs = new_record::outputs(&name, request.records, request.encode)?;
        (outputs.iter()).try_for_each(|output| caller.require_origins(&output.record))?;
        let topic = self.find(&name, &outputs).await?;
        let mut records = self.encode(outputs).await?;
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
    async fn encode(&self, outputs: Vec<Output>) -> Result<Vec<NewRecord>, Problem> {
        let mut encoder = Encoder::new(&self.registry);
        let mut records = Vec::with_capacity(outputs.len());
        for Output {
            topic,
            mut record,
            encode,
        } in outputs
        {
            if let Some(encode) = encode {
                (encoder.encode(&topic, records.len(), &encode, &mut record)).await?;
            }
            records.push(record);
        }
        Ok(records)
    }

    /// Asks the watcher, where librdkafka would wait half a minute for a missing topic to appear.
    async fn find(&self, name: &str, outputs: &[Output]) -> Result<Topic, Problem> {
        let highest = outputs.iter().filter_map(|it| it.record.partition).max();
        let find = |catalog: &Catalog| catalog.get(name).cloned();
        let recent = self.watcher.recent().and_then(|catalog| find(&catalog));
        if let Some(topic) = recent.filter(|topic| highest < Some(topic.partition_count)) {
            return Ok(topic);
        }
        let missing = || Reason::TopicNotFound.because(format!("topic {name} does not exist"));
        find(&*self.watcher.fresh().await?).ok_or_else(missing)
    }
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

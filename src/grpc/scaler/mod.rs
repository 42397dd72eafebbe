//! KEDA's ExternalScaler.

mod metadata;

use std::{sync::Arc, time::Duration};

use async_stream::try_stream;
use metadata::Trigger;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response};

use super::{
    auth::caller,
    deadline::deadline,
    streams::{RpcResult, Streamed, until, until_rights_change},
};
use crate::{
    api::externalscaler::{self as keda, external_scaler_server::ExternalScaler},
    groups::ADMIN_TIMEOUT,
    lag::{Lag, Totals, demand},
    model::{Problem, Reason},
    topics::Watcher,
};

const METRIC: &str = "topicwire-lag";
/// The longest that StreamIsActive takes to look again.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct ScalerApi {
    pub lag: Arc<Lag>,
    pub watcher: Watcher,
    pub shutdown: CancellationToken,
}

impl ScalerApi {
    async fn demand(&self, trigger: &Trigger, deadline: Instant) -> Result<i64, Problem> {
        // A group at zero members has no offsets for a topic that is new to it.
        let mut expected = Vec::from_iter(trigger.topics.names().iter().cloned());
        if trigger.lists_topics && trigger.topics.has_pattern() {
            let catalog = self.watcher.fresh().await?;
            let matching = catalog
                .topics()
                .filter(|topic| trigger.topics.matches(&topic.name));
            expected.extend(matching.map(|topic| topic.name.clone()));
        }
        let read = self
            .lag
            .read_with_topics(&trigger.group, expected, deadline);
        let report = until(&self.shutdown, read).await??;
        let group = report.outcome.as_ref().map_err(Problem::clone)?;
        // Its retries are records of those topics.
        let totals = Totals::of_rows(group, |row| {
            row.reading.is_retry() || trigger.topics.matches(&row.reading.partition.topic)
        });
        demand(&totals, &report.rule, &trigger.scaling)
    }
}

fn trigger(request: &Request<keda::ScaledObjectRef>) -> Result<Trigger, Problem> {
    Trigger::new(&caller(request)?, &request.get_ref().scaler_metadata)
}

#[tonic::async_trait]
impl ExternalScaler for ScalerApi {
    type StreamIsActiveStream = Streamed<keda::IsActiveResponse>;

    async fn is_active(
        &self,
        request: Request<keda::ScaledObjectRef>,
    ) -> RpcResult<keda::IsActiveResponse> {
        let trigger = trigger(&request)?;
        let result = self
            .demand(&trigger, deadline(&request, ADMIN_TIMEOUT))
            .await?
            > trigger.activation;
        Ok(Response::new(keda::IsActiveResponse { result }))
    }

    async fn stream_is_active(
        &self,
        request: Request<keda::ScaledObjectRef>,
    ) -> RpcResult<Self::StreamIsActiveStream> {
        let trigger = trigger(&request)?;
        let api = self.clone();
        let interval = (self.lag.monitor_config.interval)
            .map_or(POLL_INTERVAL, |interval| interval.min(POLL_INTERVAL));
        let stream = try_stream! {
            let mut last = None;
            loop {
                match api.demand(&trigger, Instant::now() + ADMIN_TIMEOUT).await {
                    Err(problem) if problem.reason == Reason::KafkaUnavailable => {}
                    demand => {
                        let result = demand? > trigger.activation;
                        if last.replace(result) != Some(result) {
                            yield keda::IsActiveResponse { result };
                        }
                    }
                }
                until(&api.shutdown, sleep(interval)).await?;
            }
        };
        until_rights_change(caller(&request)?, stream)
    }

    async fn get_metric_spec(
        &self,
        request: Request<keda::ScaledObjectRef>,
    ) -> RpcResult<keda::GetMetricSpecResponse> {
        let target = trigger(&request)?.scaling.records_per_member;
        let metric_specs = vec![keda::MetricSpec {
            metric_name: METRIC.into(),
            target_size: target,
            target_size_float: target as f64,
        }];
        Ok(Response::new(keda::GetMetricSpecResponse { metric_specs }))
    }

    async fn get_metrics(
        &self,
        request: Request<keda::GetMetricsRequest>,
    ) -> RpcResult<keda::GetMetricsResponse> {
        let request = request.map(|request| request.scaled_object_ref.unwrap_or_default());
        let demand = self
            .demand(&trigger(&request)?, deadline(&request, ADMIN_TIMEOUT))
            .await?;
        let metric_values = vec![keda::MetricValue {
            metric_name: METRIC.into(),
            metric_value: demand,
            metric_value_float: demand as f64,
        }];
        Ok(Response::new(keda::GetMetricsResponse { metric_values }))
    }
}

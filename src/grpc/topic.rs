//! TopicService.

use std::{collections::BTreeMap, time::Duration};

use async_stream::try_stream;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response};

use super::{
    auth::caller,
    deadline::deadline,
    fields,
    paging::Paging,
    streams::{RpcResult, Streamed, until, watch_response},
};
use crate::{
    access::{Action, Kind},
    api::v1::{
        self,
        topic_service_server::TopicService,
        watch_topics_response::{Event, Synced},
    },
    groups::{ADMIN_TIMEOUT, create_topic, retry_until, topics},
    kafka::Admin,
    model::{Filter, NewTopic, Problem, Reason, Topic, TopicPartition, limits, topic_name},
    topics::{Change, TopicSelection, View, Watcher},
};

/// A partition without a leader must not keep the others from being described.
const WATERMARKS_TIMEOUT: Duration = Duration::from_secs(3);

/// Kafka has about 40 settings for a topic.
const MAX_CONFIGS: usize = 200;

pub struct TopicApi {
    pub admin: Admin,
    pub watcher: Watcher,
    pub shutdown: CancellationToken,
}

#[tonic::async_trait]
impl TopicService for TopicApi {
    type WatchTopicsStream = Streamed<v1::WatchTopicsResponse>;

    async fn list_topics(
        &self,
        request: Request<v1::ListTopicsRequest>,
    ) -> RpcResult<v1::ListTopicsResponse> {
        let caller = caller(&request)?;
        let request = request.into_inner();
        let filter = fields::visible_topics(&caller, request.topics.as_ref())?;
        let paging = Paging::new(request.page_size, &request.page_token)?;
        let catalog = self.watcher.fresh().await?;
        let matched = catalog.topics().filter(|topic| filter.matches(&topic.name));
        let (topics, next_page_token) = paging.cut(matched.map(message), |topic| &topic.name);
        Ok(Response::new(v1::ListTopicsResponse {
            topics,
            next_page_token,
        }))
    }

    async fn describe_topic(
        &self,
        request: Request<v1::DescribeTopicRequest>,
    ) -> RpcResult<v1::DescribeTopicResponse> {
        let name = topic_name("topic", &request.get_ref().topic)?;
        caller(&request)?.require(Action::Describe, Kind::Topic, &name)?;
        let deadline = deadline(&request, ADMIN_TIMEOUT);
        let catalog = topics(&self.watcher, deadline).await?;
        let partition = |index| TopicPartition::new(name.clone(), index);
        let topic = catalog.require(&partition(0))?;
        let replicas =
            retry_until(deadline, |deadline| self.admin.replicas(&name, deadline)).await?;
        let partitions = Vec::from_iter(replicas.keys().copied().map(partition));
        let deadline = deadline.min(Instant::now() + WATERMARKS_TIMEOUT);
        let logs = self
            .admin
            .watermarks(&partitions, deadline)
            .await
            .unwrap_or_default();
        let partitions = replicas.into_iter().map(|(index, replicas)| {
            let log = logs.get(&partition(index));
            v1::describe_topic_response::Partition {
                partition: Some(index),
                leader: replicas.leader,
                replicas: replicas.all,
                in_sync_replicas: replicas.in_sync,
                log_start_offset: log.map(|log| log.log_start_offset),
                last_stable_offset: log.map(|log| log.last_stable_offset),
                log_end_offset: log.map(|log| log.high_watermark),
            }
        });
        Ok(Response::new(v1::DescribeTopicResponse {
            topic: Some(message(topic)),
            partitions: partitions.collect(),
        }))
    }

    async fn create_topic(
        &self,
        request: Request<v1::CreateTopicRequest>,
    ) -> RpcResult<v1::CreateTopicResponse> {
        let (caller, deadline) = (caller(&request)?, deadline(&request, ADMIN_TIMEOUT));
        let request = request.into_inner();
        let new = new_topic(&request)?;
        caller.require(Action::Create, Kind::Topic, &new.name)?;
        caller.require_writable("CreateTopic")?;
        caller.audit(&request);
        let (topic, created) = create_topic(&self.admin, &self.watcher, &new, deadline).await?;
        if !created && !request.if_not_exists {
            return Err(Reason::TopicExists
                .because(format!("topic {} exists already", new.name))
                .into());
        }
        Ok(Response::new(v1::CreateTopicResponse {
            topic: Some(message(&topic)),
            created,
        }))
    }

    async fn watch_topics(
        &self,
        request: Request<v1::WatchTopicsRequest>,
    ) -> RpcResult<Self::WatchTopicsStream> {
        let caller = caller(&request)?;
        let request = request.into_inner();
        let mut watch = TopicWatch::new(fields::visible_topics(&caller, request.topics.as_ref())?);
        let watcher = self.watcher.clone();
        let shutdown = self.shutdown.clone();
        let stream = try_stream! {
            let mut view = watcher.follow();
            // If this fails, the view says so.
            until(&shutdown, watcher.fresh()).await?.ok();
            loop {
                // A slow client skips the views in between, and so holds no queue.
                let events = watch.catch_up(&view.borrow_and_update());
                for event in events {
                    yield v1::WatchTopicsResponse { event: Some(event) };
                }
                until(&shutdown, view.changed()).await?.ok();
            }
        };
        let event = Some(Event::Heartbeat(v1::Heartbeat {}));
        watch_response(caller, stream, v1::WatchTopicsResponse { event })
    }
}

fn new_topic(request: &v1::CreateTopicRequest) -> Result<NewTopic, Problem> {
    let name = topic_name("topic", &request.topic)?;
    let fault = "names that begin with __ are kept for Kafka's and topicwire's own topics";
    fields::ensure(!name.starts_with("__"), "topic", fault)?;
    let partitions = fields::at_most(
        "partition_count",
        request.partition_count,
        limits::LIST_ITEMS as u32,
    )?;
    let replicas = fields::at_most(
        "replication_factor",
        request.replication_factor,
        i16::MAX as u32,
    )?;
    fields::list("configs", &request.configs, MAX_CONFIGS)?;
    let mut settings = BTreeMap::new();
    for v1::TopicConfig { name, value } in &request.configs {
        fields::ensure(!name.is_empty(), "configs.name", "required")?;
        fields::text("configs.name", name, limits::ID_BYTES)?;
        fields::text("configs.value", value, i16::MAX as usize)?;
        let earlier = settings.insert(name.clone(), value.clone());
        fields::ensure(
            earlier.is_none(),
            "configs",
            format!("{name:?} is set twice"),
        )?;
    }
    Ok(NewTopic {
        name,
        partition_count: (partitions > 0).then_some(partitions as i32),
        replication_factor: (replicas > 0).then_some(replicas as i16),
        settings,
    })
}

/// What one client has been told.
struct TopicWatch {
    sent: TopicSelection,
    has_synced: bool,
    stale: bool,
}

impl TopicWatch {
    fn new(filter: Filter) -> Self {
        Self {
            sent: TopicSelection::new(filter, None),
            has_synced: false,
            stale: false,
        }
    }

    fn catch_up(&mut self, view: &View) -> Vec<Event> {
        let was_stale = std::mem::replace(&mut self.stale, view.outage.is_some());
        if let Some(problem) = &view.outage {
            let stale = (!was_stale).then(|| Event::Stale(problem.clone().into()));
            return stale.into_iter().collect();
        }
        let is_first = !std::mem::replace(&mut self.has_synced, true);
        let changes = self.sent.update(view);
        let mut events: Vec<_> = match is_first {
            true => self
                .sent
                .matched()
                .topics()
                .map(message)
                .map(Event::Existing)
                .collect(),
            false => changes.iter().map(change).collect(),
        };
        if is_first || was_stale {
            events.push(Event::Synced(Synced {}));
        }
        events
    }
}

fn change(change: &Change) -> Event {
    match change {
        Change::Created(topic) => Event::Created(message(topic)),
        Change::Changed(topic) => Event::Changed(message(topic)),
        Change::Deleted(topic) => Event::Deleted(message(topic)),
    }
}

fn message(topic: &Topic) -> v1::Topic {
    v1::Topic {
        name: topic.name.to_string(),
        id: topic.id.map(|id| id.to_string()).unwrap_or_default(),
        partition_count: topic.partition_count,
        replication_factor: topic.replication_factor,
        internal: topic.is_internal(),
    }
}

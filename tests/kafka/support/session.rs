//! A client that writes down all that its session says, and checks the contract's order of events.

use std::collections::{BTreeMap, BTreeSet};

use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, transport::Channel};
use tonic_types::StatusExt;

use super::{
    Command, Event, PATIENCE, unique,
    v1::{self, consumer_service_client::ConsumerServiceClient},
};

/// A topic, a partition and an offset.
pub type Place = (String, i32, i64);

pub fn reason(status: &Status) -> String {
    status
        .get_details_error_info()
        .unwrap_or_else(|| panic!("no ErrorInfo: {status}"))
        .reason
}

#[derive(Clone, Default)]
pub struct History {
    /// All but batches.
    pub events: Vec<Event>,
    pub records: Vec<(Place, v1::ConsumedRecord)>,
    /// The least offset that may come next, or `None` once the partition is being revoked.
    owned: BTreeMap<(String, i32), Option<i64>>,
    pub end: Option<Result<(), Status>>,
    breach: Option<String>,
}

impl History {
    pub fn places(&self) -> Vec<Place> {
        self.records
            .iter()
            .map(|(place, _)| place.clone())
            .collect()
    }

    pub fn offsets(&self) -> Vec<i64> {
        self.records
            .iter()
            .map(|((_, _, offset), _)| *offset)
            .collect()
    }

    pub fn owned(&self) -> BTreeSet<(String, i32)> {
        self.owned.keys().cloned().collect()
    }

    pub fn opened(&self) -> &v1::Opened {
        match &self.events[0] {
            Event::Opened(opened) => opened,
            other => panic!("{other:?} came before Opened"),
        }
    }

    pub fn pick<T>(&self, pick: impl Fn(&Event) -> Option<T>) -> Vec<T> {
        self.events.iter().filter_map(pick).collect()
    }

    pub fn has(&self, is_it: impl Fn(&Event) -> bool) -> bool {
        self.events.iter().any(is_it)
    }

    pub fn notices(&self, reason: &str) -> Vec<v1::Notice> {
        self.pick(|event| match event {
            Event::Notice(it) if it.problem.as_ref()?.reason == reason => Some(it.clone()),
            _ => None,
        })
    }

    pub fn assigned(&self) -> Vec<v1::PartitionOffset> {
        let lists = self.pick(|event| match event {
            Event::Assigned(it) => Some(it.partitions.clone()),
            _ => None,
        });
        lists.concat()
    }

    /// For each Revoked, whether it says `lost`.
    pub fn revocations(&self) -> Vec<bool> {
        self.pick(|event| match event {
            Event::Revoked(it) => Some(it.lost),
            _ => None,
        })
    }

    fn write_down(&mut self, event: Event) {
        if let Err(breach) = self.follow(&event) {
            self.breach
                .get_or_insert(format!("{breach}: {event:.300?}"));
        }
        match event {
            Event::Batch(batch) => {
                let place = |offset| (batch.topic.clone(), batch.partition.unwrap(), offset);
                (self.records).extend(
                    batch
                        .records
                        .iter()
                        .map(|it| (place(it.offset()), it.clone())),
                );
            }
            other => self.events.push(other),
        }
    }

    fn follow(&mut self, event: &Event) -> Result<(), &'static str> {
        let require = |holds: bool, breach| if holds { Ok(()) } else { Err(breach) };
        let key = |topic: &String, partition: Option<i32>| (topic.clone(), partition.unwrap());
        require(
            self.events.is_empty() == matches!(event, Event::Opened(_)),
            "Opened is not first",
        )?;
        match event {
            Event::Assigned(assigned) => assigned.partitions.iter().try_for_each(|it| {
                let before = self.owned.insert(key(&it.topic, it.partition), it.offset);
                require(before.is_none(), "assigned twice")
            }),
            Event::Batch(batch) => {
                let next = self.owned.get_mut(&key(&batch.topic, batch.partition));
                let next = next
                    .and_then(Option::as_mut)
                    .ok_or("not owned, or being revoked")?;
                (self.records.len() as u64 + 1..)
                    .zip(&batch.records)
                    .try_for_each(|(id, it)| {
                        let least = std::mem::replace(next, it.offset() + 1);
                        require(
                            it.id == id && it.offset() >= least,
                            "ids or offsets out of order",
                        )
                    })
            }
            Event::Committed(committed) => committed.offsets.iter().try_for_each(|it| {
                require(
                    self.owned.contains_key(&key(&it.topic, it.partition)),
                    "not owned",
                )
            }),
            Event::Revoking(revoking) => revoking.partitions.iter().try_for_each(|it| {
                let before = self.owned.insert(key(&it.topic, it.partition), None);
                require(before.flatten().is_some(), "not owned, or revoking twice")
            }),
            Event::Revoked(revoked) => revoked.partitions.iter().try_for_each(|it| {
                let before = self
                    .owned
                    .remove(&key(&it.topic, it.partition))
                    .ok_or("not owned")?;
                require(revoked.lost || before.is_none(), "revoked without Revoking")
            }),
            _ => Ok(()),
        }
    }
}

/// Dropping it cancels the call.
pub struct Session {
    requests: Option<mpsc::Sender<v1::SubscribeRequest>>,
    history: watch::Receiver<History>,
    _reader: AbortOnDropHandle<()>,
}

fn request(command: Command, command_id: &str) -> v1::SubscribeRequest {
    v1::SubscribeRequest {
        command: Some(command),
        command_id: command_id.into(),
    }
}

impl Session {
    pub fn start(channel: Channel, open: v1::Open, acks: bool) -> Self {
        Self::begin_with(channel, Command::Open(open), acks)
    }

    pub fn begin_with(channel: Channel, first: Command, acks: bool) -> Self {
        let most = match &first {
            Command::Open(open) => open.window.unwrap_or_default().max_message_bytes,
            _ => 0,
        };
        let most = if most == 0 { 4 << 20 } else { most as usize };
        let (requests, outbound) = mpsc::channel(1024);
        requests.try_send(request(first, "")).unwrap();
        let (writer, history) = watch::channel(History::default());
        let acker = requests.downgrade();
        let reader = tokio::spawn(async move {
            let read = async {
                let mut client =
                    ConsumerServiceClient::new(channel).max_decoding_message_size(most);
                let mut stream = client
                    .subscribe(ReceiverStream::new(outbound))
                    .await?
                    .into_inner();
                while let Some(response) = stream.message().await? {
                    let event = response.event.unwrap();
                    if let (Event::Batch(batch), Some(acker), true) =
                        (&event, acker.upgrade(), acks)
                    {
                        let ids = batch.records.iter().map(|it| it.id).collect();
                        acker
                            .send(request(Command::Ack(v1::Ack { ids, through: 0 }), ""))
                            .await
                            .ok();
                    }
                    writer.send_modify(|history| history.write_down(event));
                }
                Ok(())
            };
            let end = read.await;
            writer.send_modify(|history| history.end = Some(end));
        });
        Self {
            requests: Some(requests),
            history,
            _reader: AbortOnDropHandle::new(reader),
        }
    }

    pub fn history(&self) -> History {
        let history = self.history.borrow().clone();
        assert_eq!(history.breach, None);
        history
    }

    /// Fails if the stream ends first.
    pub async fn until(&self, what: &str, holds: impl Fn(&History) -> bool) -> History {
        let mut changes = self.history.clone();
        let settled = changes.wait_for(|it| holds(it) || it.end.is_some() || it.breach.is_some());
        tokio::time::timeout(PATIENCE, settled).await.ok();
        let history = self.history();
        let last = &history.events[history.events.len().saturating_sub(25)..];
        let (count, end) = (history.records.len(), &history.end);
        assert!(
            holds(&history),
            "waited until {what}; {count} records, end {end:?}, after {last:?}"
        );
        history
    }

    pub async fn ready(self) -> Self {
        self.until("Assigned", |it| {
            it.has(|event| matches!(event, Event::Assigned(_)))
        })
        .await;
        self
    }

    pub async fn receives(&self, count: usize) -> History {
        self.until(&format!("{count} records"), |it| it.records.len() >= count)
            .await
    }

    pub async fn owns(&self, count: usize) -> History {
        let all_flow = |it: &History| it.owned.values().all(Option::is_some);
        self.until(&format!("it owns {count}"), |it| {
            it.owned.len() == count && all_flow(it)
        })
        .await
    }

    pub async fn notice(&self, reason: &str) -> v1::Notice {
        self.until(reason, |it| !it.notices(reason).is_empty())
            .await
            .notices(reason)
            .remove(0)
    }

    pub async fn revoking(&self) -> History {
        self.until("Revoking", |it| {
            it.has(|event| matches!(event, Event::Revoking(_)))
        })
        .await
    }

    pub async fn end(&self) -> Result<(), Status> {
        self.until("the end", |it| it.end.is_some())
            .await
            .end
            .unwrap()
    }

    /// Waits for a clean end.
    pub async fn finish(&self) -> History {
        self.end().await.unwrap();
        self.history()
    }

    pub async fn send(&self, command: Command, command_id: &str) {
        // If the stream has ended, what the test waits for next says how.
        self.requests
            .as_ref()
            .unwrap()
            .send(request(command, command_id))
            .await
            .ok();
    }

    /// Waits for the Reply. An error is its reason.
    pub async fn ask(&self, command: Command) -> Result<(), String> {
        let id = unique("command");
        self.send(command, &id).await;
        let reply = |event: &Event| match event {
            Event::Reply(reply) if reply.command_id == id => Some(reply.problem.clone()),
            _ => None,
        };
        let history = self.until("a Reply", |it| !it.pick(reply).is_empty()).await;
        history
            .pick(reply)
            .remove(0)
            .map_or(Ok(()), |problem| Err(problem.reason))
    }

    pub async fn ack(&self, ids: impl IntoIterator<Item = u64>) {
        let ids = ids.into_iter().collect();
        self.ask(Command::Ack(v1::Ack { ids, through: 0 }))
            .await
            .unwrap();
    }

    pub async fn commit(&self) {
        self.ask(Command::Commit(v1::Commit {})).await.unwrap();
    }

    pub async fn resubscribe(&self, to: v1::Open) -> Result<(), String> {
        let (topics, partitions) = (to.topics, to.partitions);
        self.ask(Command::Resubscribe(v1::Resubscribe { topics, partitions }))
            .await
    }

    pub async fn close(&self) -> History {
        self.send(Command::Close(v1::Close {}), "").await;
        self.finish().await
    }

    pub fn half_close(&mut self) {
        self.requests = None;
    }
}

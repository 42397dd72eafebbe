//! A client that writes down all that its session says.

use futures_util::StreamExt;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, transport::Channel};
use tonic_types::StatusExt;

use super::{
    Command, Event, History, WAIT_TIMEOUT,
    history::SEEK,
    millis, unique,
    v1::{self, consumer_service_client::ConsumerServiceClient},
};

pub fn reason(status: &Status) -> String {
    status
        .get_details_error_info()
        .unwrap_or_else(|| panic!("no ErrorInfo: {status}"))
        .reason
}

pub fn with_bearer<T>(token: Option<&str>, message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    if let Some(token) = token {
        request
            .metadata_mut()
            .insert("authorization", format!("Bearer {token}").parse().unwrap());
    }
    request
}

/// What a client does with a record as it arrives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Ack,
    /// Without a delay.
    Nack,
    /// A nack that leaves the delay to the session.
    Backoff,
    Withhold,
    /// Cancels the call, and answers nothing in the batch.
    Die,
}

/// The commands that answer a batch.
pub fn answers(
    batch: &v1::Batch,
    policy: &mut impl FnMut(&v1::ConsumedRecord) -> Answer,
) -> Result<Vec<Command>, Status> {
    let answers = Vec::from_iter(
        batch
            .records
            .iter()
            .map(|record| (record.id, policy(record))),
    );
    let ids = |answer| {
        let chosen = answers.iter().filter(|(_, given)| *given == answer);
        Some(Vec::from_iter(chosen.map(|(id, _)| *id))).filter(|ids| !ids.is_empty())
    };
    if ids(Answer::Die).is_some() {
        return Err(Status::cancelled("the worker died"));
    }
    let ack = ids(Answer::Ack).map(|ids| {
        Command::Ack(v1::Ack {
            ids,
            through: 0,
            produce: Vec::new(),
        })
    });
    let nack = |(answer, delay)| {
        Some(Command::Nack(v1::Nack {
            ids: ids(answer)?,
            delay,
            ..Default::default()
        }))
    };
    let nacks = [(Answer::Nack, millis(0)), (Answer::Backoff, None)].map(nack);
    Ok(ack.into_iter().chain(nacks.into_iter().flatten()).collect())
}

/// Dropping it cancels the call.
pub struct Session {
    requests: Option<mpsc::Sender<v1::SubscribeRequest>>,
    history: watch::Receiver<History>,
    _reader: AbortOnDropHandle<()>,
}

pub fn request(command: Command, command_id: &str) -> v1::SubscribeRequest {
    v1::SubscribeRequest {
        command: Some(command),
        command_id: command_id.into(),
    }
}

impl Session {
    pub fn start(channel: Channel, open: v1::Open, acks: bool) -> Self {
        Self::begin_with(channel, Command::Open(open), acks)
    }

    pub fn answering(
        channel: Channel,
        open: v1::Open,
        policy: impl FnMut(&v1::ConsumedRecord) -> Answer + Send + 'static,
    ) -> Self {
        Self::run(channel, None, Command::Open(open), policy)
    }

    /// It acks only when told to.
    pub fn with_bearer(channel: Channel, token: &str, open: v1::Open) -> Self {
        Self::run(channel, Some(token.into()), Command::Open(open), |_| {
            Answer::Withhold
        })
    }

    pub fn begin_with(channel: Channel, first: Command, acks: bool) -> Self {
        let answer = if acks { Answer::Ack } else { Answer::Withhold };
        Self::run(channel, None, first, move |_| answer)
    }

    fn run(
        channel: Channel,
        token: Option<String>,
        first: Command,
        mut policy: impl FnMut(&v1::ConsumedRecord) -> Answer + Send + 'static,
    ) -> Self {
        let (most, is_unordered) = match &first {
            Command::Open(open) => (
                open.window.unwrap_or_default().max_message_bytes,
                open.one_per_key
                    || open.order != 0
                    || open
                        .retry
                        .as_ref()
                        .is_some_and(|retry| retry.circuit_breaker)
                    || matches!(open.membership, Some(v1::open::Membership::Queue(_))),
            ),
            _ => (0, false),
        };
        let most = if most == 0 { 4 << 20 } else { most as usize };
        let is_successor = matches!(&first, Command::Open(open) if open.takeover.is_some());
        let (requests, outbound) = mpsc::channel(1024);
        requests.try_send(request(first, "")).unwrap();
        let (writer, history) = watch::channel(History::new(is_unordered, is_successor));
        let acker = requests.downgrade();
        let reader = tokio::spawn(async move {
            let read = async {
                // tonic cancels a call only once both of its streams are gone.
                let (_is_reading, stopped) = oneshot::channel::<()>();
                let mut client =
                    ConsumerServiceClient::new(channel).max_decoding_message_size(most);
                let mut stream = client
                    .subscribe(with_bearer(
                        token.as_deref(),
                        ReceiverStream::new(outbound).take_until(stopped),
                    ))
                    .await?
                    .into_inner();
                while let Some(response) = stream.message().await? {
                    let event = response.event.unwrap();
                    let commands = match &event {
                        Event::Batch(batch) => answers(batch, &mut policy),
                        _ => Ok(Vec::new()),
                    };
                    for command in commands.iter().flatten() {
                        if let Some(acker) = acker.upgrade() {
                            acker.send(request(command.clone(), "")).await.ok();
                        }
                    }
                    writer.send_modify(|history| history.record_event(event));
                    commands?;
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
        let settled = changes.wait_for(|history| {
            holds(history) || history.end.is_some() || history.breach.is_some()
        });
        tokio::time::timeout(WAIT_TIMEOUT, settled).await.ok();
        let history = self.history();
        let last = &history.events[history.events.len().saturating_sub(25)..];
        let count = history.records.len();
        let end = &history.end;
        assert!(
            holds(&history),
            "waited until {what}; {count} records, end {end:?}, after {last:?}"
        );
        history
    }

    pub async fn ready(self) -> Self {
        self.until("Assigned", |history| {
            history.has(|event| matches!(event, Event::Assigned(_)))
        })
        .await;
        self
    }

    pub async fn receives(&self, count: usize) -> History {
        self.until(&format!("{count} records"), |history| {
            history.records.len() >= count
        })
        .await
    }

    pub async fn owns(&self, count: usize) -> History {
        let all_flow = |history: &History| history.owned.values().all(Option::is_some);
        self.until(&format!("it owns {count}"), |history| {
            history.owned.len() == count && all_flow(history)
        })
        .await
    }

    pub async fn notice(&self, reason: &str) -> v1::Notice {
        self.until(reason, |history| !history.notices(reason).is_empty())
            .await
            .notices(reason)
            .remove(0)
    }

    pub async fn revoking(&self) -> History {
        self.until("Revoking", |history| {
            history.has(|event| matches!(event, Event::Revoking(_)))
        })
        .await
    }

    pub async fn end(&self) -> Result<(), Status> {
        self.until("the end", |history| history.end.is_some())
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

    /// Waits until gRPC has taken every command that was sent.
    pub async fn flushed(&self) {
        let requests = self.requests.as_ref().unwrap();
        requests.reserve_many(requests.max_capacity()).await.ok();
    }

    /// Waits for the Reply. An error is its reason.
    pub async fn ask(&self, command: Command) -> Result<(), String> {
        let problem = self.reply_to(command).await.problem;
        problem.map_or(Ok(()), |problem| Err(problem.reason))
    }

    pub async fn reply_to(&self, command: Command) -> v1::Reply {
        let id = unique(if matches!(command, Command::Seek(_)) {
            SEEK
        } else {
            "command"
        });
        self.send(command, &id).await;
        let reply = |event: &Event| match event {
            Event::Reply(reply) if reply.command_id == id => Some(reply.clone()),
            _ => None,
        };
        let history = self
            .until("a Reply", |history| !history.pick(reply).is_empty())
            .await;
        history.pick(reply).remove(0)
    }

    pub async fn ack(&self, ids: impl IntoIterator<Item = u64>) {
        let ids = ids.into_iter().collect();
        self.ask(Command::Ack(v1::Ack {
            ids,
            through: 0,
            produce: Vec::new(),
        }))
        .await
        .unwrap();
    }

    pub async fn nack(
        &self,
        ids: impl IntoIterator<Item = u64>,
        change: impl FnOnce(&mut v1::Nack),
    ) {
        let mut nack = v1::Nack {
            ids: ids.into_iter().collect(),
            ..Default::default()
        };
        change(&mut nack);
        self.ask(Command::Nack(nack)).await.unwrap();
    }

    pub async fn commit(&self) {
        self.ask(Command::Commit(v1::Commit {})).await.unwrap();
    }

    pub async fn resubscribe(&self, to: v1::Open) -> Result<(), String> {
        let topics = to.topics;
        let partitions = to.partitions;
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

//! A worker that answers each record by itself, in random order, and can have outputs.

use std::{pin::pin, time::Duration};

use futures_util::{FutureExt, StreamExt};
use tokio::{
    sync::{
        mpsc::{self, error::TrySendError},
        oneshot,
    },
    time::sleep,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, transport::Channel};
use tonic_types::StatusExt;

use super::{
    Command, Event,
    receipts::Receipts,
    request,
    v1::{self, consumed_record, consumer_service_client::ConsumerServiceClient, new_record},
};

/// Half of the lease.
const SILENCE: Duration = Duration::from_millis(2500);

/// From the header that the witness gives each order.
pub fn order_number(record: &v1::ConsumedRecord) -> usize {
    let header = record.headers.iter().find(|header| header.key == "order");
    let Some(v1::header::Value::ValueBytes(bytes)) = &header.unwrap().value else {
        panic!("{record:?}");
    };
    str::from_utf8(bytes).unwrap().parse().unwrap()
}

pub fn copy_of(record: &v1::ConsumedRecord) -> v1::NewRecord {
    v1::NewRecord {
        key: record.key.clone().map(|key| match key {
            consumed_record::Key::KeyBytes(bytes) => new_record::Key::KeyBytes(bytes),
            consumed_record::Key::KeyText(text) => new_record::Key::KeyText(text),
        }),
        value: record.value.clone().map(|value| match value {
            consumed_record::Value::ValueBytes(bytes) => new_record::Value::ValueBytes(bytes),
            consumed_record::Value::ValueText(text) => new_record::Value::ValueText(text),
        }),
        headers: record.headers.clone(),
        ..Default::default()
    }
}

pub fn ack_with(ids: Vec<u64>, topic: &str, records: Vec<v1::NewRecord>) -> Command {
    let topic = topic.into();
    Command::Ack(v1::Ack {
        ids,
        through: 0,
        produce: vec![v1::ProduceRequest {
            encode: None,
            topic,
            records,
        }],
    })
}

pub fn plain_ack(ids: Vec<u64>) -> Command {
    Command::Ack(v1::Ack {
        ids,
        ..Default::default()
    })
}

/// Runs one session of a new [`Shuffler`].
pub async fn shuffling(
    channel: Channel,
    open: v1::Open,
    close: impl Future<Output = ()>,
    mut answer: impl FnMut(&v1::ConsumedRecord) -> Command,
) -> Result<(), Status> {
    let mut shuffler = Shuffler::default();
    let handle = |_: &v1::Batch, record: &v1::ConsumedRecord| (answer(record), ());
    shuffler.run(channel, open, close, handle, drop).await
}

/// With `Open.takeover`, each of its sessions takes the place of the last, and its unsent answers.
pub struct Shuffler<T> {
    receipts: Receipts,
    /// Each with its record's id, and the caller's own note.
    waiting: Vec<(u64, Command, T)>,
    /// How many sessions have opened in the place of another.
    pub takeovers: usize,
}

impl<T> Default for Shuffler<T> {
    fn default() -> Self {
        Self {
            receipts: Receipts::default(),
            waiting: Vec::new(),
            takeovers: 0,
        }
    }
}

impl<T> Shuffler<T> {
    /// Runs one session, which it closes once `close` completes. `answer` is asked as a record arrives,
    /// and some answers are kept back until a later batch, or a quiet moment.
    pub async fn run(
        &mut self,
        channel: Channel,
        mut open: v1::Open,
        close: impl Future<Output = ()>,
        mut answer: impl FnMut(&v1::Batch, &v1::ConsumedRecord) -> (Command, T),
        mut on_sent: impl FnMut(T),
    ) -> Result<(), Status> {
        if let Some(takeover) = &mut open.takeover {
            *takeover = (self.receipts).takeover(self.waiting.iter().map(|it| it.0).collect());
        }
        let can_move = open.takeover.is_some();
        let is_successor = (open.takeover.iter()).any(|it| !it.receipts.is_empty());
        let (commands, outbound) = mpsc::channel(100_000);
        let send = |command| {
            let sent = commands.try_send(request(command, ""));
            assert!(!matches!(sent, Err(TrySendError::Full(_))));
        };
        send(Command::Open(open));
        // tonic cancels a call only once both of its streams are gone.
        let (_is_reading, stopped) = oneshot::channel::<()>();
        let outbound = ReceiverStream::new(outbound).take_until(stopped);
        let mut client = ConsumerServiceClient::new(channel);
        let mut events = client.subscribe(outbound).await?.into_inner();
        let mut close = pin!(close.fuse());
        let mut random = fastrand::Rng::with_seed(1);
        let (mut is_open, mut is_closing) = (false, false);
        let outcome = loop {
            let may_move = can_move && is_open && !is_closing;
            tokio::select! {
                response = events.message() => {
                    let event = match response {
                        Ok(Some(response)) => response.event.unwrap(),
                        ended => break ended.map(drop),
                    };
                    self.receipts.on_event(&event);
                    self.takeovers += usize::from(is_successor && !is_open);
                    is_open = true;
                    match event {
                        Event::Move(_) if may_move => return Err(Status::cancelled("it has moved")),
                        Event::Batch(batch) => self.waiting.extend(batch.records.iter().map(|record| {
                            let (command, note) = answer(&batch, record);
                            (record.id, command, note)
                        })),
                        _ => continue,
                    }
                }
                () = &mut close => {
                    is_closing = true;
                    send(Command::Close(v1::Close {}));
                }
                () = sleep(SILENCE), if may_move => return Err(Status::cancelled("it is silent")),
                () = sleep(Duration::from_millis(10)), if !self.waiting.is_empty() => {}
            }
            random.shuffle(&mut self.waiting);
            for (_, command, note) in self.waiting.drain(self.waiting.len() / 4..) {
                if can_move {
                    self.receipts.on_command(&command);
                }
                on_sent(note);
                send(command);
            }
        };
        let is_broken = |status: &Status| !is_open || status.get_details_error_info().is_none();
        if !can_move || is_closing || !outcome.as_ref().is_err_and(is_broken) {
            (self.receipts, self.waiting) = Default::default();
        }
        outcome
    }
}

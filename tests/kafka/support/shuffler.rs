//! A worker that answers each record by itself, in random order, and can have outputs.

use std::{pin::pin, time::Duration};

use futures_util::{FutureExt, StreamExt};
use tokio::sync::{
    mpsc::{self, error::TrySendError},
    oneshot,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, transport::Channel};

use super::{
    Command, Event, request,
    v1::{self, consumed_record, consumer_service_client::ConsumerServiceClient, new_record},
};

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
        produce: vec![v1::ProduceRequest { topic, records }],
    })
}

/// Runs one session, which it closes once `close` completes. `answer` is asked as a record arrives,
/// and some answers are kept back until a later batch, or a quiet moment.
pub async fn shuffling(
    channel: Channel,
    open: v1::Open,
    close: impl Future<Output = ()>,
    mut answer: impl FnMut(&v1::ConsumedRecord) -> Command,
) -> Result<(), Status> {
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
    let mut waiting = Vec::new();
    loop {
        tokio::select! {
            response = events.message() => match response?.map(|response| response.event) {
                None => return Ok(()),
                Some(Some(Event::Batch(batch))) => waiting.extend(batch.records.iter().map(&mut answer)),
                Some(_) => continue,
            },
            () = &mut close => send(Command::Close(v1::Close {})),
            () = tokio::time::sleep(Duration::from_millis(10)), if !waiting.is_empty() => {}
        }
        random.shuffle(&mut waiting);
        waiting.drain(waiting.len() / 4..).for_each(send);
    }
}

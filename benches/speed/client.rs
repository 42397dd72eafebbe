//! A client of the server that does as little as it can.

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Streaming, transport::Channel};

use crate::support::{
    v1::{consumed_record::Value, consumer_service_client::ConsumerServiceClient},
    *,
};

pub type Commands = mpsc::Sender<v1::SubscribeRequest>;

/// A bare session, which keeps no history.
pub async fn subscribe(
    server: &Server,
    open: v1::Open,
) -> (Commands, Streaming<v1::SubscribeResponse>) {
    let (commands, outbound) = mpsc::channel(1024);
    // A client that asks for a large window asks for large HTTP/2 frames too, as the manual says.
    let frame_bytes = open
        .window
        .filter(|window| window.max_records > 0)
        .map(|_| 1 << 20);
    let endpoint = Channel::from_shared(format!("http://{}", server.address)).unwrap();
    commands
        .send(request(Command::Open(open), ""))
        .await
        .unwrap();
    let mut client =
        ConsumerServiceClient::new(endpoint.max_frame_size(frame_bytes).connect_lazy());
    (
        commands,
        client
            .subscribe(ReceiverStream::new(outbound))
            .await
            .unwrap()
            .into_inner(),
    )
}

pub async fn next_batch(events: &mut Streaming<v1::SubscribeResponse>) -> v1::Batch {
    loop {
        if let Some(Event::Batch(batch)) = events.message().await.unwrap().unwrap().event {
            return batch;
        }
    }
}

pub async fn ack(commands: &Commands, batch: &v1::Batch) {
    let ids = Vec::new();
    let through = batch.records.last().unwrap().id;
    commands
        .send(request(
            Command::Ack(v1::Ack {
                ids,
                through,
                produce: Vec::new(),
            }),
            "",
        ))
        .await
        .unwrap();
}

pub fn value(record: &v1::ConsumedRecord) -> &[u8] {
    match &record.value {
        Some(Value::ValueBytes(bytes)) => bytes,
        _ => panic!("a record lost its value"),
    }
}

//! A server that damages a real batch.

use futures_util::{StreamExt, stream, stream::BoxStream};
use tonic::{Request, Response, Status, Streaming, transport::server::TcpIncoming};

use super::driver::Driver;
use crate::support::{v1::consumer_service_server::*, *};

/// Sends these events to every session, and then nothing.
struct Script(Vec<Event>);

#[tonic::async_trait]
impl ConsumerService for Script {
    type SubscribeStream = BoxStream<'static, Result<v1::SubscribeResponse, Status>>;

    async fn subscribe(
        &self,
        requests: Request<Streaming<v1::SubscribeRequest>>,
    ) -> Result<Response<Self::SubscribeStream>, Status> {
        let events = stream::iter(self.0.clone()).map(Some);
        let silence = requests.into_inner().filter_map(async |_| None);
        let responses = events.map(|event| Ok(v1::SubscribeResponse { event }));
        Ok(Response::new(responses.chain(silence).boxed()))
    }

    async fn list_sessions(
        &self,
        _: Request<v1::ListSessionsRequest>,
    ) -> Result<Response<v1::ListSessionsResponse>, Status> {
        Err(Status::unimplemented("the script has no sessions"))
    }
}

pub async fn a_damaged_batch_is_an_error_and_reaches_no_handler(language: Language) {
    let (kafka, server, topic) = stage(1).await;
    kafka.write_orders(&topic, 0..3).await;
    let open = (of_topic(&topic).at_earliest()).with(|open| open.packed = true);
    let mut stream = server.never_reading(open, []).await;
    let mut events = Vec::new();
    let batch = loop {
        match stream.message().await.unwrap().unwrap().event.unwrap() {
            Event::Batch(batch) => break batch,
            event => events.push(event),
        }
    };
    let sound = batch.packed.to_vec();
    let with_flip = |at: usize| {
        let mut packed = sound.clone();
        packed[at] ^= 1;
        packed
    };
    let last = sound.len() - 1;
    // The count, an end, and a header's value; then too few bytes.
    let cases = [4, 16, last].map(with_flip).into_iter();
    for packed in cases.chain([sound[..last].to_vec(), vec![0; 4], sound.clone()]) {
        let is_sound = packed == sound;
        let batch = Event::Batch(v1::Batch {
            packed: packed.into(),
            ..batch.clone()
        });
        let script = Script([&events[..], &[batch]].concat());
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = incoming.local_addr().unwrap().to_string();
        let serve = tonic::transport::Server::builder()
            .serve_with_incoming(ConsumerServiceServer::new(script), incoming);
        let check = async {
            let mut driver = Driver::start(language, &address, &topic, "group=damaged").await;
            if is_sound {
                driver.handles(1).await;
                assert_eq!(driver.orders()[0], 0);
            } else {
                driver.fails_with("a batch was damaged").await;
                assert_eq!(driver.process.line_count(), 0);
            }
        };
        tokio::select! {
            outcome = serve => panic!("{outcome:?}"),
            () = check => {}
        }
    }
}

//! grpcurl, with no .proto file.

use crate::support::*;

fn grpcurl(server: &Server, data: &str, method: &str) -> std::process::Command {
    let mut command = tool("grpcurl");
    command.args(["-plaintext", "-d", data, &server.address, method]);
    command
}

async fn call(server: &Server, data: &str, method: &str) -> (bool, String) {
    let (succeeded, process) = Process::run(&mut grpcurl(server, data, method), b"").await;
    (succeeded, process.stdout().join("\n") + &process.stderr())
}

#[tokio::test]
async fn it_lists_watches_produces_and_subscribes() {
    let kafka = Kafka::shared().await;
    let server = Server::start(kafka).await;
    let topic = unique("curl");
    let (_, services) = call(&server, "", "list").await;
    for service in [
        "v1.ConsumerService",
        "v1.GroupService",
        "v1.LagService",
        "v1.ProducerService",
        "v1.TopicService",
        "v1.Health",
    ] {
        assert!(services.contains(service), "{services}");
    }
    let filter = format!(r#""topics": {{"pattern": "{topic}.*"}}"#);
    let watch = format!("{{{filter}}}");
    let watch = Process::start(&mut grpcurl(
        &server,
        &watch,
        "topicwire.v1.TopicService/WatchTopics",
    ));
    let open = format!(r#"{{"open": {{{filter}, "text": true, "limit": 1}}}}"#);
    let mut session = Process::start(&mut grpcurl(
        &server,
        &open,
        "topicwire.v1.ConsumerService/Subscribe",
    ));
    watch.prints("synced").await;
    session.prints("assigned").await;

    kafka.create(&topic, 1).await;
    let records = format!(r#"{{"topic": "{topic}", "records": [{{"value_text": "hello"}}]}}"#);
    let (succeeded, results) =
        call(&server, &records, "topicwire.v1.ProducerService/Produce").await;
    assert!(
        succeeded && results.contains(r#""offset": "0""#),
        "{results}"
    );
    watch.prints("created").await;
    session.prints(r#""valueText": "hello""#).await;
    assert!(session.exit().await.success());
}

#[tokio::test]
async fn it_reads_error_details_health_and_both_versions_of_reflection() {
    let server = Server::start(Kafka::shared().await).await;
    let wrong = r#"{"topics": {"pattern": "*test"}}"#;
    let (succeeded, error) = call(&server, wrong, "topicwire.v1.TopicService/ListTopics").await;
    assert!(
        !succeeded && error.contains(r#""field": "topics.pattern""#),
        "{error}"
    );
    let service = r#"{"service": "topicwire.v1.ConsumerService"}"#;
    assert!(
        call(&server, service, "grpc.health.v1.Health/Check")
            .await
            .1
            .contains(r#""SERVING""#)
    );

    use tonic_reflection::pb::v1alpha::{
        ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
        server_reflection_request::MessageRequest,
    };
    let request = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let mut client = ServerReflectionClient::new(server.channel());
    let mut answers = client
        .server_reflection_info(tokio_stream::once(request))
        .await
        .unwrap();
    assert!(format!("{:?}", answers.get_mut().message().await).contains("ConsumerService"));
}

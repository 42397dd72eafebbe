//! OTLP, against a receiver built from OpenTelemetry's own protocol files; and JSON logs.

use std::sync::{Arc, Mutex};

use axum::{Router, body::Bytes, extract::State, routing::post};
use opentelemetry_proto::tonic::{
    collector::{
        metrics::v1::{
            ExportMetricsServiceRequest as Metrics, ExportMetricsServiceResponse,
            metrics_service_server::{MetricsService, MetricsServiceServer},
        },
        trace::v1::{
            ExportTraceServiceRequest as Traces, ExportTraceServiceResponse,
            trace_service_server::{TraceService, TraceServiceServer},
        },
    },
    metrics::v1::Metric,
    trace::v1::{Span, status::StatusCode},
};
use prost::Message;
use serde_json::json;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status, service::Routes, transport::server::TcpIncoming};

use crate::{
    security::pki::{Folder, Holder},
    support::{v1::producer_service_client::ProducerServiceClient, *},
};

const CALLERS: &str = "00-11111111111111111111111111111111-2222222222222222-01";
const RECORDS: &str = "00-33333333333333333333333333333333-4444444444444444-01";

#[derive(Clone, Default)]
struct Receiver(Arc<Mutex<(Vec<Span>, Vec<Metric>)>>);

#[tonic::async_trait]
impl TraceService for Receiver {
    async fn export(
        &self,
        request: Request<Traces>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let scopes = request
            .into_inner()
            .resource_spans
            .into_iter()
            .flat_map(|span| span.scope_spans);
        self.0
            .lock()
            .unwrap()
            .0
            .extend(scopes.flat_map(|scope| scope.spans));
        Ok(Response::new(Default::default()))
    }
}

#[tonic::async_trait]
impl MetricsService for Receiver {
    async fn export(
        &self,
        request: Request<Metrics>,
    ) -> Result<Response<ExportMetricsServiceResponse>, Status> {
        let scopes = request
            .into_inner()
            .resource_metrics
            .into_iter()
            .flat_map(|resource| resource.scope_metrics);
        self.0
            .lock()
            .unwrap()
            .1
            .extend(scopes.flat_map(|scope| scope.metrics));
        Ok(Response::new(Default::default()))
    }
}

impl Receiver {
    /// Speaks both protocols on one port, and returns its URL.
    async fn serve(&self) -> (String, AbortOnDropHandle<()>) {
        let traces = async |State(receiver): State<Self>, body: Bytes| {
            TraceService::export(&receiver, Request::new(Traces::decode(body).unwrap()))
                .await
                .unwrap();
        };
        let metrics = async |State(receiver): State<Self>, body: Bytes| {
            MetricsService::export(&receiver, Request::new(Metrics::decode(body).unwrap()))
                .await
                .unwrap();
        };
        let http = Router::new()
            .route("/v1/traces", post(traces))
            .route("/v1/metrics", post(metrics));
        let routes = Routes::from(http.with_state(self.clone()))
            .add_service(TraceServiceServer::new(self.clone()))
            .add_service(MetricsServiceServer::new(self.clone()));
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", socket.local_addr().unwrap());
        let server = tonic::transport::Server::builder()
            .accept_http1(true)
            .add_routes(routes);
        let serve = async {
            server
                .serve_with_incoming(TcpIncoming::from(socket))
                .await
                .unwrap()
        };
        (url, AbortOnDropHandle::new(tokio::spawn(serve)))
    }

    async fn span(&self, name: &str) -> Span {
        let find = || {
            self.0
                .lock()
                .unwrap()
                .0
                .iter()
                .find(|span| span.name == name)
                .cloned()
        };
        eventually(name, async || find().is_some()).await;
        find().unwrap()
    }

    /// Whether the newest export of the metric has all these words.
    async fn reports(&self, name: &str, words: &[&str]) {
        eventually(name, async || {
            let newest = format!(
                "{:?}",
                self.0
                    .lock()
                    .unwrap()
                    .1
                    .iter()
                    .rfind(|metric| metric.name == name)
            );
            words.iter().all(|word| newest.contains(word))
        })
        .await;
    }
}

async fn exporting(kafka: &Kafka, url: &str, protocol: &str) -> Server {
    let variables = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", url),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
        ("OTEL_BSP_SCHEDULE_DELAY", "100"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "300"),
        ("OTEL_PROPAGATORS", "tracecontext,baggage"),
    ];
    Server::serving_in(
        &variables,
        &["--bootstrap-server", &kafka.address, "--lag-interval", "1s"],
    )
    .await
}

/// Sends a record without a trace and one with its own. Returns the trace headers that Kafka has.
async fn produce_traced(kafka: &Kafka, server: &Server, topic: &str) -> Vec<Vec<String>> {
    let own = v1::Header {
        raw_key: Default::default(),
        key: "traceparent".into(),
        value: Some(v1::header::Value::ValueText(RECORDS.into())),
    };
    let records = [vec![], vec![own]].map(|headers| v1::NewRecord {
        headers,
        ..Default::default()
    });
    let mut request = Request::new(v1::ProduceRequest {
        encode: None,
        topic: topic.into(),
        records: records.into(),
    });
    request
        .metadata_mut()
        .insert("traceparent", CALLERS.parse().unwrap());
    // No record may get this.
    request
        .metadata_mut()
        .insert("baggage", "user=ann".parse().unwrap());
    ProducerServiceClient::new(server.channel())
        .produce(request)
        .await
        .unwrap();
    let text = |value: &serde_json::Value| String::from_utf8(unbase64(&value[1]).unwrap()).unwrap();
    kafka
        .read(topic)
        .await
        .iter()
        .map(|read| {
            read["headers"]
                .as_array()
                .unwrap()
                .iter()
                .map(text)
                .collect()
        })
        .collect()
}

#[tokio::test]
async fn a_trace_goes_from_the_caller_through_kafka_to_the_delivery() {
    for protocol in ["grpc", "http/protobuf"] {
        let (kafka, _, topic) = stage(1).await;
        let receiver = Receiver::default();
        let (url, _receiving) = receiver.serve().await;
        let server = exporting(kafka, &url, protocol).await;
        let headers = produce_traced(kafka, &server, &topic).await;
        server
            .worker(of_topic(&topic).in_group(&topic).to_the_end())
            .await
            .finish()
            .await;

        let call = receiver.span("topicwire.v1.ProducerService/Produce").await;
        let send = receiver.span(&format!("send {topic}")).await;
        assert_eq!(
            (&call.trace_id, &call.parent_span_id),
            (&vec![0x11; 16], &vec![0x22; 8])
        );
        assert_eq!(send.parent_span_id, call.span_id);
        let id = String::from_iter(send.span_id.iter().map(|id| format!("{id:02x}")));
        assert_eq!(
            headers,
            [[CALLERS.replace("2222222222222222", &id)], [RECORDS.into()]]
        );
        let links = receiver.span(&format!("receive {topic}")).await.links;
        assert_eq!(
            Vec::from_iter(links.into_iter().map(|link| link.span_id)),
            [send.span_id, vec![0x44; 8]]
        );

        receiver
            .reports("topicwire.delivered_records", &["AsInt(2)"])
            .await;
        assert_eq!(server.metric("topicwire_delivered_records_total").await, 2);
        receiver
            .reports(
                "messaging.client.consumed.messages",
                &[&topic, "messaging.consumer.group.name", "AsInt(2)"],
            )
            .await;
        receiver
            .reports("messaging.client.sent.messages", &[&topic, "AsInt(2)"])
            .await;
        receiver
            .reports(
                "rpc.server.call.duration",
                &["rpc.response.status_code", "ProducerService/Produce"],
            )
            .await;
        receiver
            .reports("kafka_consumergroup_group_sum_lag", &[&topic])
            .await;
        server.delete(deleting(ids(&[&topic]))).await.unwrap();
        eventually("the deleted group's series is gone", async || {
            let metrics = &receiver.0.lock().unwrap().1;
            let newest = metrics
                .iter()
                .rev()
                .take(40)
                .filter(|metric| metric.name.starts_with("kafka_consumergroup"));
            !format!("{:?}", Vec::from_iter(newest)).contains(&topic)
        })
        .await;
    }
}

#[tokio::test]
async fn nacks_and_dead_letters_are_spans_that_link_to_their_producers() {
    let kafka = Kafka::shared().await;
    let queue = kafka.create_queue(json!({})).await;
    check_failure_spans(kafka, |open| open.in_group(&unique("group"))).await;
    check_failure_spans(kafka, |open| {
        open.in_queue(&queue)
            .windowed(|window| window.max_records = 2)
    })
    .await;
}

async fn check_failure_spans(kafka: &Kafka, join: impl Fn(v1::Open) -> v1::Open) {
    let receiver = Receiver::default();
    let (url, _serving) = receiver.serve().await;
    let server = exporting(kafka, &url, "grpc").await;
    let [topic, dead] = ["topic", "dead"].map(unique);
    for topic in [&topic, &dead] {
        kafka.create(topic, 1).await;
    }
    produce_traced(kafka, &server, &topic).await;
    let session = server
        .open(join(of_topic(&topic)).with_dead_letters(1, &dead))
        .await;
    session.receives(2).await;
    session
        .nack([2], |nack| nack.reason = "no such customer".into())
        .await;
    for name in ["nack", "dead_letter"] {
        let span = receiver.span(&format!("{name} {topic}")).await;
        assert_eq!(span.status.unwrap().code(), StatusCode::Error);
        assert_eq!(
            Vec::from_iter(span.links.iter().map(|link| &link.trace_id)),
            [&[0x33; 16]]
        );
    }
    let exported = format!("{:?}", receiver.0.lock().unwrap());
    assert!(!(exported + &server.metrics().await).contains("no such customer"));
}

#[tokio::test]
async fn a_collector_that_needs_a_certificate_is_reached_and_the_log_stays_quiet() {
    let (kafka, _, topic) = stage(1).await;
    let (files, authority) = (Folder::new(), Holder::authority());
    let ca = files.write("ca.pem", authority.pem());
    let bundle = files.write("collector.pem", authority.issue("collector").bundle());
    let client = authority.issue("topicwire");
    for (protocol, pass) in [
        ("grpc", "grpc_pass grpc"),
        ("http/protobuf", "proxy_pass http"),
    ] {
        let receiver = Receiver::default();
        let (url, _receiving) = receiver.serve().await;
        let address = format!("127.0.0.1:{}", free_port());
        let site = format!(
            "server {{ listen {address} ssl http2; ssl_certificate {bundle}; ssl_certificate_key {bundle};
            ssl_client_certificate {ca}; ssl_verify_client on; location / {{ {}; }} }}",
            url.replace("http", pass)
        );
        let nginx = Nginx::with_site(address, &site).await;
        let variables = [
            (
                "OTEL_EXPORTER_OTLP_ENDPOINT",
                &*format!("https://{}", nginx.address),
            ),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
            ("OTEL_EXPORTER_OTLP_CERTIFICATE", &ca),
            (
                "OTEL_EXPORTER_OTLP_TRACES_CLIENT_CERTIFICATE",
                &files.write("client.pem", client.pem()),
            ),
            (
                "OTEL_EXPORTER_OTLP_TRACES_CLIENT_KEY",
                &files.write("client.key", client.key_pem()),
            ),
            ("OTEL_METRICS_EXPORTER", "none"),
            ("OTEL_BSP_SCHEDULE_DELAY", "100"),
        ];
        let server = Server::serving_in(
            &variables,
            &["--bootstrap-server", &kafka.address, "--log-format", "json"],
        )
        .await;
        produce_traced(kafka, &server, &topic).await;
        receiver.span(&format!("send {topic}")).await;
        let log = server.process.stderr();
        assert!(
            log.lines()
                .all(|line| line.contains(r#""target":"topicwire"#)),
            "{log}"
        );
    }
}

#[tokio::test]
async fn it_is_off_by_default_and_a_silent_collector_costs_only_the_telemetry() {
    let (kafka, server, topic) = stage(1).await;
    assert_eq!(
        produce_traced(kafka, &server, &topic).await,
        [vec![], vec![RECORDS.to_owned()]]
    );
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    for protocol in ["grpc", "http/protobuf"] {
        let mut server = exporting(
            kafka,
            &format!("http://{}", silent.local_addr().unwrap()),
            protocol,
        )
        .await;
        let count = produce_traced(kafka, &server, &topic).await.len();
        server
            .worker(of_topic(&topic).at_earliest())
            .await
            .receives(count)
            .await;
        assert_eq!(
            server.metric("topicwire_delivered_records_total").await,
            count as u64
        );
        server.process.signal("TERM");
        assert!(server.process.exit().await.success());
    }
}

#[tokio::test]
async fn a_json_log_has_one_object_a_line_and_restores_a_deleted_group() {
    let (kafka, _, topic) = stage(1).await;
    let server = Server::with(kafka, &["--log-format", "json"]).await;
    let group = format!("{topic}\"\n");
    kafka.fill(&topic, [0], 5).await;
    kafka.commit(&group, &topic, 3, "").await;
    server.delete(deleting(ids(&[&group]))).await.unwrap();
    server.process.prints("deleting a group").await;
    let log = server.process.stderr();
    assert!(
        log.lines().all(
            |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["level"].is_string()
        )
    );
    assert!(
        Process::run(
            &mut server.cli("groups reset --from-file - --execute"),
            log.as_bytes()
        )
        .await
        .0
    );
    assert_eq!(kafka.offsets(&group).await, [3]);
}

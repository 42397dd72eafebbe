//! Requests that a web page can make a browser send.

use axum::{body::Body, http::Request};
use prost::Message;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tonic::transport::Channel;
use tower::ServiceExt;

use crate::support::*;

#[tokio::test]
async fn a_page_cannot_call_the_grpc_port_directly_or_through_nginx() {
    let (kafka, server, topic) = stage(1).await;
    let nginx = Nginx::start([&server; 2]).await;
    for address in [&server.address, &nginx.address] {
        let group = unique("group");
        kafka.commit(&group, &topic, 0, "").await;
        let message = deleting(ids(&[&group])).encode_to_vec();
        let frame = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
        let channel = Channel::from_shared(format!("http://{address}"))
            .unwrap()
            .connect_lazy();
        let send = async |method: &str, content_type: &str, origin: &str| {
            let mut request = Request::builder()
                .method(method)
                .uri("/topicwire.v1.GroupService/DeleteGroups");
            for (name, value) in [("content-type", content_type), ("origin", origin)] {
                if !value.is_empty() {
                    request = request.header(name, value);
                }
            }
            let request = request.body(tonic::body::Body::new(Body::from(frame.clone())));
            channel
                .clone()
                .oneshot(request.unwrap())
                .await
                .unwrap()
                .status()
        };
        let own_origin = format!("http://{address}");
        for (method, content_type, origin, status) in [
            ("POST", "text/plain", "https://page.test", 415),
            ("POST", "text/plain; application/grpc", "", 415),
            ("POST", "", "", 415),
            ("POST", "application/grpc-web", "", 415),
            ("POST", "application/grpc", "https://page.test", 403),
            ("POST", "application/grpc", "null", 403),
            ("POST", "application/grpc", &own_origin, 403),
            ("PUT", "application/grpc", "", 405),
        ] {
            let got = send(method, content_type, origin).await;
            assert_eq!(got, status, "{method} {content_type} {origin}");
        }
        assert_eq!(kafka.offsets(&group).await, [0]);
        assert_eq!(send("POST", "application/grpc+proto", "").await, 200);
        kafka.forgets(&group).await;
    }
    server.process.prints("comes from a web page").await;
}

#[tokio::test]
async fn metrics_on_loopback_are_not_served_under_a_foreign_name() {
    let kafka = Kafka::shared().await;
    let status = async |server: &Server, path: &str, host: &str| {
        let mut socket = TcpStream::connect(&server.http_address).await.unwrap();
        let request = format!("GET {path} HTTP/1.1\r\nhost: {host}\r\n\r\n");
        socket.write_all(request.as_bytes()).await.unwrap();
        let mut response = String::new();
        socket.read_to_string(&mut response).await.unwrap();
        response.split(' ').nth(1).unwrap().parse::<u16>().unwrap()
    };
    let server = Server::start(kafka).await;
    for host in [
        "page.test:9464",
        "page.test.",
        "localhost.page.test",
        "127.0.0.1.page.test",
        "a.svc.page.test",
    ] {
        assert_eq!(status(&server, "/metrics", host).await, 403, "{host}");
        for probe in ["/healthz", "/readyz"] {
            assert_eq!(status(&server, probe, host).await, 200, "{host}");
        }
    }
    // As a port-forward, a sidecar, a container and a proxy name it.
    for host in [
        "LocalHost:19464",
        "[::1]:9464",
        "10.1.2.3:9464",
        "topicwire.kafka.svc:9464",
        "topicwire.kafka.svc.cluster.local.",
        "host.docker.internal:9464",
        "topicwire",
    ] {
        assert_eq!(status(&server, "/metrics", host).await, 200, "{host}");
    }
    let named = Server::with(kafka, &["--metrics-host", "a.test,Metrics.test"]).await;
    assert_eq!(status(&named, "/metrics", "metrics.test:443").await, 200);
    assert_eq!(status(&named, "/metrics", "page.test").await, 403);
}

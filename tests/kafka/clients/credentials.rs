//! Tokens and certificates.

use super::driver::Driver;
use crate::{
    security::{
        guarded::{SecuredServer, grant},
        issuer::claims,
    },
    support::*,
};

pub async fn a_token_is_refreshed_over_tls(language: Language) {
    let (kafka, _, topic) = stage(1).await;
    language.command("driver").await;
    let secured = SecuredServer::start(kafka, &grant("jwt:app", "consume produce", &topic)).await;
    let token = |seconds| {
        secured
            .files
            .write("token", secured.key.sign(&claims("app", seconds)) + "\n")
    };
    let tls = format!(
        "ca={} token_file={}",
        secured.files.path("ca.pem"),
        token(600)
    );
    let address = secured.server.address.replace("127.0.0.1", "localhost");
    let start = async |topic: &str, more: String| {
        Driver::start(language, &address, topic, &format!("{tls} {more}")).await
    };
    assert_eq!(
        start(&topic, "produce".into()).await.finish().await,
        ["0 1", &topic]
    );
    start("forbidden", format!("group={topic}"))
        .await
        .fails_with("failed with 7 [ACCESS_DENIED]")
        .await;

    token(15);
    let mut worker = start(&topic, format!("group={topic}")).await;
    worker.handles(2).await;
    token(600);
    worker.process.prints("CREDENTIALS_EXPIRED").await;
    kafka.fill(&topic, [0], 1).await;
    worker.handles(3).await;
    worker.stop().await;
    assert_eq!(worker.column(3), [0, 1, 2]);

    token(-600);
    start(&topic, format!("group={topic}"))
        .await
        .fails_with("failed with 16 [")
        .await;
}

pub async fn a_client_certificate_names_the_caller(language: Language) {
    let (kafka, _, topic) = stage(1).await;
    kafka.fill(&topic, [0], 2).await;
    let secured = SecuredServer::start(kafka, &grant("cert:app", "consume", &topic)).await;
    let address = secured.server.address.replace("127.0.0.1", "localhost");
    let start = async |name: &str| {
        let (holder, files) = (secured.authority.issue(name), &secured.files);
        let arguments = format!(
            "group={topic} stop_at_end ca={} cert={} key={}",
            files.path("ca.pem"),
            files.write("client.pem", holder.pem()),
            files.write("client.key", holder.key_pem()),
        );
        Driver::start(language, &address, &topic, &arguments).await
    };
    start("other")
        .await
        .fails_with("failed with 7 [ACCESS_DENIED]")
        .await;
    assert_eq!(start("app").await.finish().await.len(), 2);
}

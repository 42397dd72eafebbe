//! A file in each vendor's shape, on a broker that is set up as that vendor's are.

use serde_json::json;

use super::{
    cluster::{CONNECTION_STRING, PASSWORD, PLAIN_PASSWORD, Secured, jaas, serve_in},
    issuer::{CLIENT_SECRET, Provider, claims},
    mechanisms::does_everything,
    pki::{Folder, KEY_PASSWORD, STORE_PASSWORD},
};
use crate::support::*;

const PLAIN_MODULE: &str = "org.apache.kafka.common.security.plain.PlainLoginModule required";

/// The broker's CA stands in for a public one.
async fn works(user: &str, variables: &[(&str, &str)], file: &str) {
    let secured = Secured::shared().await;
    let files = Folder::new();
    let variables = [variables, &[("SSL_CERT_FILE", &*secured.ca_file)]].concat();
    let shown = does_everything(secured, &serve_in(&variables, &files, file).await, user).await;
    assert!(!shown.contains("s3cret") && !shown.contains("w0rd"));
}

#[tokio::test]
async fn confluent_cloud_for_java_and_for_spring() {
    let sasl = &Secured::shared().await.sasl;
    let java = format!(
        "bootstrap.servers={sasl}\nsecurity.protocol=SASL_SSL\nsasl.mechanism=PLAIN\n\
         sasl.jaas.config={PLAIN_MODULE} username='APIKEY' password='{PLAIN_PASSWORD}';\n\
         client.dns.lookup=use_all_dns_ips\nsession.timeout.ms=45000\nacks=all\nclient.id=shop-1"
    );
    let spring = format!(
        "spring.kafka.properties.{}",
        java.replace('\n', "\nspring.kafka.properties.")
    );
    for file in [java, spring] {
        works("confluent", &[], &file).await;
    }
}

#[tokio::test]
async fn event_hubs_with_its_secret_in_a_variable() {
    let sasl = &Secured::shared().await.sasl;
    let file = format!(
        "bootstrap.servers={sasl}\nsecurity.protocol=SASL_SSL\nsasl.mechanism=PLAIN\n\
         config.providers=env\nconfig.providers.env.class=org.apache.kafka.common.config.provider.EnvVarConfigProvider\n\
         sasl.jaas.config={PLAIN_MODULE} username=\"$ConnectionString\" password=\"${{env:HUB}}\";\n\
         group.id=$Default\nrequest.timeout.ms=60000\nmetadata.max.age.ms=180000\nconnections.max.idle.ms=180000\n\
         heartbeat.interval.ms=3000\nsession.timeout.ms=30000\nmax.request.size=1000000\nenable.idempotence=false"
    );
    works("hubs", &[("HUB", CONNECTION_STRING)], &file).await;
}

#[tokio::test]
async fn aiven_with_jks_stores() {
    let secured = Secured::shared().await;
    let (files, user) = (Folder::new(), unique("aiven"));
    let file = format!(
        "bootstrap.servers={}\nsecurity.protocol=SSL\nssl.protocol=TLS\n\
         ssl.keystore.type=JKS\nssl.keystore.location={}\nssl.keystore.password={STORE_PASSWORD}\nssl.key.password={KEY_PASSWORD}\n\
         ssl.truststore.type=JKS\nssl.truststore.location={}\nssl.truststore.password={STORE_PASSWORD}",
        secured.mtls,
        files.jks_keystore(&secured.authority.issue(&user)),
        files.keytool("JKS", &secured.authority),
    );
    works(&user, &[], &file).await;
}

#[tokio::test]
async fn msk_with_scram_and_a_truststore_without_its_password() {
    let secured = Secured::shared().await;
    let (files, user) = (Folder::new(), unique("msk"));
    secured.set_password(&user, "SCRAM-SHA-512", PASSWORD).await;
    let file = format!(
        "bootstrap.servers={}\nsecurity.protocol=SASL_SSL\nsasl.mechanism=SCRAM-SHA-512\nssl.truststore.location={}\n{}",
        secured.sasl,
        files.keytool("JKS", &secured.authority),
        jaas("scram.ScramLoginModule", &user, PASSWORD)
    );
    works(&user, &[], &file).await;
}

#[tokio::test]
async fn strimzi_with_a_truststore_for_its_token_endpoint() {
    let secured = Secured::shared().await;
    let (files, user) = (Folder::new(), unique("strimzi"));
    let other = super::pki::Holder::authority();
    let provider = Provider::start(&other, secured.key.clone(), &user, 60);
    let file = secured.sasl_file("OAUTHBEARER")
        + &format!(
            "sasl.login.callback.handler.class=io.strimzi.kafka.oauth.client.JaasClientOauthLoginCallbackHandler\n\
             sasl.jaas.config=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required \\\n\
             oauth.token.endpoint.uri=\"{}\" oauth.client.id=\"{user}\" oauth.client.secret=\"{CLIENT_SECRET}\" \\\n\
             oauth.ssl.truststore.location=\"{}\" oauth.ssl.truststore.password=\"{STORE_PASSWORD}\" oauth.ssl.truststore.type=\"PKCS12\";",
            provider.url("token"),
            files.keytool("PKCS12", &other)
        );
    works(&user, &[], &file).await;
}

#[tokio::test]
async fn a_token_file_is_read_again_before_its_token_expires() {
    let secured = Secured::shared().await;
    let (files, user) = (Folder::new(), unique("projected"));
    let first = claims(&user, 8);
    let path = files.write("token", secured.key.sign(&first) + "\n");
    let file = secured.sasl_file("OAUTHBEARER")
        + &format!("sasl.oauthbearer.token.endpoint.url=file://{path}");
    let server = serve_in(&[], &files, &file).await;
    server.ready().await;
    files.write("token", secured.key.sign(&claims(&user, 600)));
    eventually("the first has expired", async || {
        first["exp"].as_i64() < Some(jiff::Timestamp::now().as_second())
    })
    .await;
    does_everything(secured, &server, &user).await;
}

#[tokio::test]
async fn a_broker_that_refuses_a_default_has_its_setting_named() {
    let kafka = Kafka::start(&[
        "group.min.session.timeout.ms=20000",
        "transaction.max.timeout.ms=5000",
    ])
    .await;
    kafka.create("orders", 1).await;
    let open = of_topic("orders").in_group("billing");
    let server = Server::start(&kafka).await;
    for (open, setting) in [
        (open.clone(), "set session.timeout.ms"),
        (open.clone().transactional(), "set transaction.timeout.ms"),
    ] {
        let refusal = server.refusal(open).await;
        assert!(
            reason(&refusal) == "KAFKA_REFUSED" && refusal.message().contains(setting),
            "{refusal}"
        );
    }
    let server = Server::with(
        &kafka,
        &[
            "-X",
            "session.timeout.ms=20000",
            "-X",
            "transaction.timeout.ms=5000",
        ],
    )
    .await;
    kafka.write("orders", [json!({"size": 1})], json!({})).await;
    server.worker(open.transactional()).await.receives(1).await;
}

//! Signing in to Kafka in each way, with only the ACLs that the manual lists.

use std::sync::{Arc, Mutex};

use serde_json::json;

use super::{
    cluster::{PASSWORD, PLAIN_PASSWORD, Secured, check, jaas, serve_from},
    issuer::{CLIENT_SECRET, Provider},
    pki::{Folder, Holder, STORE_PASSWORD},
};
use crate::support::*;

/// Uses every kind of handle, and returns what the server then shows to the world.
pub async fn does_everything(secured: &Secured, server: &Server, user: &str) -> String {
    let kafka = &secured.kafka;
    let topic = unique(user);
    let group = unique(user);
    secured.allow_as_documented(user).await;
    kafka.create(&topic, 1).await;
    server.ready().await;
    let written = server
        .produce(&topic, vec![v1::NewRecord::default(); 3])
        .await
        .unwrap();
    assert_eq!(written[2].offset, Some(2));
    let worker = server
        .worker(
            of_topic(&topic)
                .in_group(&group)
                .with(|open| open.limit = 2),
        )
        .await;
    assert_eq!(worker.finish().await.offsets(), [0, 1]);
    assert_eq!(kafka.offsets(&group).await, [2]);
    let lag = server
        .lag_when(&group, |lag| lag.max_time_lag.is_some())
        .await;
    assert_eq!(lag.total_lag, Some(1));

    let session = server
        .worker(of_topic(&topic).broadcast(user).at_earliest())
        .await;
    session.receives(3).await;
    let id = session.close().await.opened().group_id.clone();
    kafka.forgets(&id).await;
    let mut reset = resetting(&group);
    reset.shift_by = Some(-1);
    server.reset(reset).await.unwrap();
    assert_eq!(kafka.offsets(&group).await, [1]);
    let outcomes = server.delete(deleting(ids(&[&group]))).await.unwrap();
    assert_eq!(outcomes[0].0, Outcome::Deleted);
    assert!(server.was_ever_deleted(&group).await);
    server.process.stderr() + &server.metrics().await
}

fn oauth_file(secured: &Secured, provider: &Provider, client: &str, secret: &str) -> String {
    let package = "org.apache.kafka.common.security.oauthbearer";
    secured.sasl_file("OAUTHBEARER")
        + &format!(
            "sasl.login.callback.handler.class={package}.OAuthBearerLoginCallbackHandler\n\
             sasl.oauthbearer.token.endpoint.url={}\n\
             sasl.jaas.config={package}.OAuthBearerLoginModule required clientId='{client}' \
             clientSecret='{secret}' extension_cluster='one';\n",
            provider.url("token")
        )
}

#[tokio::test]
async fn mtls_works_from_pkcs12_stores_and_from_inline_pem() {
    let secured = Secured::shared().await;
    let files = Folder::new();
    let user = unique("mtls");
    let client = secured.authority.issue(&user);
    let stores = format!(
        "bootstrap.servers={}\nsecurity.protocol=SSL\nssl.truststore.location={}\n\
         ssl.truststore.password={STORE_PASSWORD}\nssl.keystore.location={}\n\
         ssl.keystore.password={STORE_PASSWORD}\nssl.key.password={STORE_PASSWORD}\n",
        secured.mtls,
        files.keytool("PKCS12", &secured.authority),
        files.write("client.p12", client.pkcs12()),
    );
    for properties in [stores, secured.mtls_file(&client)] {
        let shown = does_everything(secured, &serve_from(&files, &properties).await, &user).await;
        assert!(
            !shown.contains(STORE_PASSWORD)
                && !shown.contains(client.key_pem().lines().nth(2).unwrap())
        );
    }
}

#[tokio::test]
async fn a_truststore_needs_only_the_issuing_authority() {
    let secured = Secured::shared().await;
    let files = Folder::new();
    let trusting = |authority: &Holder| {
        format!(
            "bootstrap.servers={}\nsecurity.protocol=SSL\nssl.truststore.type=PEM\n\
             ssl.truststore.location={}\n",
            secured.delegated,
            files.write(&unique("trusted"), authority.pem())
        )
    };
    let (code, printed) = check(&trusting(&secured.authority.intermediate()), &[]).await;
    assert!(
        code == 1 && printed.contains("certificate is not trusted"),
        "{printed}"
    );

    let properties = trusting(&secured.intermediate);
    let java = json!({"op": "connect", "file": files.write("java.properties", &properties)});
    assert_eq!(secured.kafka.ask(java).await, "ok");
    let (code, printed) = check(&properties, &["--topic", "a", "--group", "a"]).await;
    assert_eq!(code, 0, "{printed}");
    let server = serve_from(&files, &properties).await;
    does_everything(secured, &server, &unique("delegated")).await;
}

#[tokio::test]
async fn every_handle_takes_a_wildcard_for_a_part_of_a_label() {
    let secured = Secured::shared().await;
    let Secured {
        wildcard, ca_file, ..
    } = secured;
    let properties =
        format!("bootstrap.servers={wildcard}\nsecurity.protocol=SSL\nssl.ca.location={ca_file}\n");
    let (code, printed) = check(&properties, &["--topic", "a", "--group", "a"]).await;
    assert_eq!(code, 0, "{printed}");
    let files = Folder::new();
    let server = serve_from(&files, &properties).await;
    does_everything(secured, &server, &unique("wildcard")).await;
}

#[tokio::test]
async fn a_broker_that_asks_for_few_scram_iterations_gets_no_proof() {
    const SASL_AUTHENTICATE: i16 = 36;
    #[derive(Debug, PartialEq)]
    enum Answer {
        Challenge,
        Verdict,
    }
    let secured = Secured::shared().await;
    let user = unique("scram");
    secured.set_password(&user, "SCRAM-SHA-256", PASSWORD).await;
    let relay = Proxy::relay(&secured.clear).await;
    let answers = Arc::<Mutex<Vec<Answer>>>::default();
    let seen = answers.clone();
    relay.edit_replies(move |reply| {
        let mut answers = seen.lock().unwrap();
        if let Some(at) = reply.body.windows(7).position(|text| text == b",i=4096") {
            reply.body[at..at + 7].copy_from_slice(b",i=4095");
            answers.push(Answer::Challenge);
        } else if reply.api_key == SASL_AUTHENTICATE {
            answers.push(Answer::Verdict);
        }
    });
    let properties = format!(
        "bootstrap.servers={}\nsecurity.protocol=SASL_PLAINTEXT\nsasl.mechanism=SCRAM-SHA-256\n{}",
        relay.address,
        jaas("scram.ScramLoginModule", &user, PASSWORD)
    );
    let (code, printed) = check(&properties, &[]).await;
    assert!(
        code == 1 && printed.contains("it asks for 4095 SCRAM iterations"),
        "{printed}"
    );
    let answers = answers.lock().unwrap();
    // A broker that has yet to hear of the user gives its verdict without a challenge.
    assert!(
        answers.is_sorted_by_key(|answer| *answer == Answer::Challenge),
        "{answers:?}"
    );
}

#[tokio::test]
async fn plain_works_from_a_file_saved_on_windows() {
    let secured = Secured::shared().await;
    let files = Folder::new();
    let file = secured.sasl_file("PLAIN")
        + &jaas("plain.PlainLoginModule", "plain", PLAIN_PASSWORD)
        + "ssl.protocol=TLSv1.3";
    let server = serve_from(&files, &format!("\u{feff}{}", file.replace('\n', "\r\n"))).await;
    let shown = does_everything(secured, &server, "plain").await;
    assert!(
        shown.contains("client.properties:9: ssl.protocol is ignored")
            && !shown.contains(PLAIN_PASSWORD)
    );
}

#[tokio::test]
async fn scram_works_from_javas_file_and_from_librdkafkas() {
    let secured = Secured::shared().await;
    let files = Folder::new();
    let user = unique("scram");
    let Secured { sasl, ca_file, .. } = secured;
    let java =
        secured.sasl_file("SCRAM-SHA-512") + &jaas("scram.ScramLoginModule", &user, PASSWORD);
    let native = format!(
        "metadata.broker.list={sasl}\nsecurity.protocol=sasl_ssl\nssl.ca.location={ca_file}\n\
         sasl.mechanisms=SCRAM-SHA-256\nsasl.username={user}\nsasl.password={PASSWORD}\n"
    );
    for (mechanism, properties) in [("SCRAM-SHA-512", java), ("SCRAM-SHA-256", native)] {
        secured.set_password(&user, mechanism, PASSWORD).await;
        let shown = does_everything(secured, &serve_from(&files, &properties).await, &user).await;
        assert!(!shown.contains("w0rd"));
    }
}

#[tokio::test]
async fn oauth_tokens_are_refreshed_for_every_handle() {
    let secured = Secured::shared().await;
    let files = Folder::new();
    let user = unique("oauth");
    let provider = Provider::start(&secured.authority, secured.key.clone(), &user, 5);
    let server = serve_from(
        &files,
        &oauth_file(secured, &provider, &user, CLIENT_SECRET),
    )
    .await;
    does_everything(secured, &server, &user).await;

    let topic = unique(&user);
    let group = unique(&user);
    secured.kafka.create(&topic, 1).await;
    let worker = server.worker(of_topic(&topic).in_group(&group)).await;
    let count = provider.issued().len();
    eventually("every token so far has expired", async || {
        provider.issued().len() >= count + 2
    })
    .await;
    server
        .produce(&topic, vec![v1::NewRecord::default()])
        .await
        .unwrap();
    worker.receives(1).await;
    assert_eq!(worker.close().await.revocations(), [false]);
    assert_eq!(secured.kafka.offsets(&group).await, [1]);

    let shown = server.process.stderr();
    assert!(
        !shown.contains(CLIENT_SECRET)
            && !shown.contains(&base64(format!("{user}:{CLIENT_SECRET}")))
    );
    assert!(
        !provider
            .issued()
            .iter()
            .any(|token| shown.contains(token.rsplit('.').next().unwrap()))
    );
}

#[tokio::test]
async fn each_obstacle_says_what_it_is() {
    let secured = Secured::shared().await;
    let files = Folder::new();
    let stranger = Holder::authority();
    let provider = Provider::start(&secured.authority, secured.key.clone(), "app", 60);
    let plain =
        |password| secured.sasl_file("PLAIN") + &jaas("plain.PlainLoginModule", "plain", password);
    let with = |line: String| plain(PLAIN_PASSWORD) + &line;
    let store = |path: String| {
        with(format!(
            "ssl.truststore.location={path}\nssl.truststore.password=wrong-s3cret"
        ))
    };
    let cases = [
        (plain("wrong-s3cret"), "the broker refuses the credentials"),
        (
            store(files.write("other.pem", stranger.pem())),
            "the broker's certificate is not trusted",
        ),
        (
            with(format!("bootstrap.servers=127.0.0.1:{}", free_port())),
            "no broker answers",
        ),
        (
            with("security.protocol=PLAINTEXT".into()),
            "check security.protocol",
        ),
        (
            secured.mtls_file(&stranger.issue("app")),
            "the client's certificate",
        ),
        (
            oauth_file(secured, &provider, "app", "wrong-s3cret"),
            "refused the client id, secret or scope",
        ),
        (
            store(files.write("sealed.p12", stranger.pkcs12())),
            "ssl.truststore.password does not open it",
        ),
    ];
    let checks = cases.iter().map(async |(properties, words)| {
        let (code, printed) = check(properties, &[]).await;
        assert!(
            code == 1 && printed.contains(words) && !printed.contains("s3cret"),
            "{words}: {printed}"
        );
    });
    futures_util::future::join_all(checks).await;
}

#[tokio::test]
async fn new_kafka_credentials_take_effect_without_a_restart() {
    let secured = Secured::shared().await;
    let files = Folder::new();
    let user = unique("rotated");
    secured.set_password(&user, "SCRAM-SHA-256", PASSWORD).await;
    let with = |password| {
        secured.sasl_file("SCRAM-SHA-256") + &jaas("scram.ScramLoginModule", &user, password)
    };
    let server = serve_from(&files, &with("outdated")).await;
    server
        .process
        .prints("the broker refuses the credentials")
        .await;
    files.write("client.properties", with(PASSWORD));
    does_everything(secured, &server, &user).await;
}

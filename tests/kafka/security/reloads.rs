//! Files that change under a running server, and credentials that run out.

use std::time::Duration;

use itertools::Itertools;
use tonic::Code;

use super::{
    guarded::{SecuredServer, grant},
    issuer::claims,
    pki::Holder,
};
use crate::support::{v1::topic_service_client::TopicServiceClient, *};

/// Acks what it has, once the drain has begun, and says how the stream ends.
async fn drains(session: &Session) -> (Code, String) {
    let through = session.revoking().await.records.len() as u64;
    session
        .send(
            Command::Ack(v1::Ack {
                ids: Vec::new(),
                through,
                produce: Vec::new(),
            }),
            "",
        )
        .await;
    refused(session.end().await)
}

#[tokio::test]
async fn a_retry_is_sent_only_to_a_caller_who_may_read_its_first_topic() {
    let kafka = Kafka::shared().await;
    let stem = unique("stem");
    let [public, secret, retries] =
        ["public", "secret", "retries"].map(|name| format!("{stem}-{name}"));
    for topic in [&public, &secret, &retries] {
        kafka.create(topic, 1).await;
    }
    kafka.fill(&secret, [0], 1).await;
    let open = |topic| of_topic(topic).in_group(&public).with_retry_topic(&retries);
    let [on_public, on_secret, reads] =
        [&public, &secret, &retries].map(|topic| grant("cert:me", "consume", topic));
    let secured = SecuredServer::start(kafka, &format!("{on_public}{reads}")).await;
    let start = |topic| Session::start(secured.named("me"), open(topic), false);
    assert_eq!(refused(start(&public).end().await).1, "ACCESS_DENIED");

    let unsecured = Server::start(kafka).await;
    let privileged = unsecured
        .open(open(&secret).with(|open| open.limit = 1))
        .await;
    privileged.receives(1).await;
    privileged.nack([1], |_| {}).await;
    privileged.finish().await;

    let narrow = format!(
        "{on_public}{reads}{}",
        grant("cert:me", "produce", &retries)
    );
    secured.regrant(&narrow).await;
    eventually("it may write", async || {
        let probe = Session::start(secured.named("me"), open(&public).to_the_end(), false);
        probe.end().await.is_ok()
    })
    .await;
    let session = start(&public);
    assert_eq!(session.notice("ACCESS_DENIED").await.offset, Some(0));
    assert_eq!(session.history().records.len(), 0);
    secured.regrant(&format!("{narrow}{on_secret}")).await;
    assert_eq!(session.receives(1).await.attempts(), [(0, 1)]);
    secured.regrant(&narrow).await;
    assert_eq!(drains(&session).await.1, "RIGHTS_CHANGED");
}

#[tokio::test]
async fn a_policy_takes_effect_on_open_streams_unless_it_is_broken() {
    let kafka = Kafka::shared().await;
    let stem = unique("stem");
    let [a, b] = ["a", "b"].map(|suffix| format!("{stem}-{suffix}"));
    for topic in [&a, &b] {
        kafka.create(topic, 1).await;
        kafka.fill(topic, [0], 2).await;
    }
    let [on_a, on_b] = [&a, &b].map(|topic| grant("cert:me", "consume", topic));
    let secured = SecuredServer::start(kafka, &on_a).await;
    let open = async |open| {
        Session::start(secured.named("me"), open, false)
            .ready()
            .await
    };
    let wide = open(of_prefix(&stem).in_group(&a)).await;
    wide.receives(2).await;
    let mut topics = TopicServiceClient::new(secured.named("me"));
    let mut watch = topics
        .watch_topics(v1::WatchTopicsRequest::default())
        .await
        .unwrap()
        .into_inner();

    secured.regrant(&format!("{on_a}{on_b}")).await;
    wide.receives(4).await;
    let end = loop {
        if let Err(status) = watch.message().await.map(Option::unwrap) {
            break status;
        }
    };
    assert_eq!(
        (end.code(), &*reason(&end)),
        (Code::Unavailable, "RIGHTS_CHANGED")
    );

    secured.regrant("[[grant]]\nallow = ").await;
    secured.server.process.prints("policy.toml:3").await;
    assert!(
        secured
            .server
            .metrics()
            .await
            .contains("topicwire_settings_stale{settings=\"policy\"} 1")
    );
    let named = open(of_topic(&b).in_group(&b)).await;
    named.receives(2).await;
    let spared = open(of_topic(&a)).await;

    secured.regrant(&on_a).await;
    assert_eq!(
        drains(&named).await,
        (Code::PermissionDenied, "ACCESS_DENIED".into())
    );
    assert_eq!(
        drains(&wide).await,
        (Code::Unavailable, "RIGHTS_CHANGED".into())
    );
    assert_eq!(
        (kafka.offsets(&a).await, kafka.offsets(&b).await),
        (vec![2, 2], vec![2])
    );
    spared.close().await;
    assert!(
        secured
            .server
            .metrics()
            .await
            .contains("topicwire_settings_stale{settings=\"policy\"} 0")
    );
}

#[tokio::test]
async fn a_stream_drains_when_its_token_expires_or_is_revoked() {
    let kafka = Kafka::shared().await;
    let topic = unique("topic");
    kafka.create(&topic, 1).await;
    kafka.fill(&topic, [0], 2).await;
    let grants =
        ["jwt:app", "token:ops", "cert:app"].map(|caller| grant(caller, "consume", &topic));
    let secured = SecuredServer::start(kafka, &grants.concat()).await;
    let groups = ["jwt", "token", "cert"].map(|suffix| format!("{topic}-{suffix}"));
    let open = |group: &str| of_topic(&topic).in_group(group);
    let of_token = Session::with_bearer(secured.nameless(), &secured.token, open(&groups[1]));
    let of_cert = Session::start(secured.named("app"), open(&groups[2]), false);
    of_token.receives(2).await;
    of_cert.receives(2).await;
    let of_jwt = Session::with_bearer(
        secured.nameless(),
        &secured.key.sign(&claims("app", 10)),
        open(&groups[0]),
    );

    secured.rewrite("tokens.toml", "version = 1").await;
    assert_eq!(
        drains(&of_token).await,
        (Code::Unauthenticated, "NOT_AUTHENTICATED".into())
    );
    secured.rewrite("ca.pem", &Holder::authority().pem()).await;
    assert_eq!(
        drains(&of_cert).await,
        (Code::Unauthenticated, "NOT_AUTHENTICATED".into())
    );
    assert_eq!(
        drains(&of_jwt).await,
        (Code::Unauthenticated, "CREDENTIALS_EXPIRED".into())
    );
    for group in groups {
        assert_eq!(kafka.offsets(&group).await, [2]);
    }
}

#[tokio::test]
async fn a_new_certificate_serves_new_connections_and_spares_old_ones() {
    let kafka = Kafka::shared().await;
    let topic = unique("topic");
    kafka.create(&topic, 1).await;
    let secured = SecuredServer::start(kafka, &grant("cert:me", "consume", &topic)).await;
    let session = Session::start(secured.named("me"), of_topic(&topic), true)
        .ready()
        .await;
    let newer = Holder::authority();
    let me = secured.authority.issue("me");
    let is_from = async |authority| {
        let mut client = TopicServiceClient::new(secured.channel(authority, Some(&me)));
        client
            .list_topics(v1::ListTopicsRequest::default())
            .await
            .is_ok()
    };
    let server = newer.issue("server");
    secured
        .rewrite("server.pem", &(me.key_pem() + &server.pem()))
        .await;
    secured.server.process.prints("it is not the key of").await;
    assert!(is_from(&secured.authority).await && !is_from(&newer).await);
    secured
        .rewrite(
            "server.pem",
            &format!("\u{feff}{}", server.bundle().replace('\n', "\r\n")),
        )
        .await;
    assert!(is_from(&newer).await && !is_from(&secured.authority).await);
    kafka.fill(&topic, [0], 1).await;
    session.receives(1).await;
}

#[tokio::test]
async fn a_client_whose_certificate_is_renewed_every_ten_seconds_repeats_nothing() {
    let kafka = Kafka::shared().await;
    let topic = unique("topic");
    kafka.create(&topic, 2).await;
    let secured = SecuredServer::start(kafka, &grant("cert:me", "consume", &topic)).await;
    let identity = secured.files.path("me.pem");
    let renew = || {
        let next = secured
            .files
            .write("next.pem", secured.authority.issue_for("me", 12).bundle());
        std::fs::rename(next, &identity).unwrap();
    };
    renew();
    let flags = format!(
        "-ca {} -identity {identity} -work 1ms",
        secured.files.path("ca.pem")
    );
    let mut worker = GoWorker::start(&secured.server.address, &topic, &flags).await;
    let words = format!(
        "consume --topic {topic} --from earliest --format json --tls-ca {} --client-cert {identity}",
        secured.files.path("ca.pem")
    );
    let cli = Process::start(&mut secured.server.cli(&words));
    let mut seconds = tokio::time::interval(Duration::from_secs(1));
    let mut written = 0;
    for second in 0..60 {
        seconds.tick().await;
        if second % 10 == 0 {
            renew();
        }
        kafka.write_orders(&topic, written..written + 250).await;
        written += 250;
    }
    worker.works(written).await;
    assert!(worker.stop().await.into_iter().eq(0..written));
    assert!(worker.logged("has expired") >= 4);
    eventually("the CLI has every record", async || {
        cli.line_count() >= written
    })
    .await;
    let printed = cli.stdout();
    assert_eq!(
        (printed.len(), printed.iter().unique().count()),
        (written, written)
    );
}

#[tokio::test]
async fn a_client_gets_in_again_with_a_certificate_from_the_new_authority() {
    let kafka = Kafka::shared().await;
    let topic = unique("topic");
    kafka.create(&topic, 1).await;
    let secured = SecuredServer::start(kafka, &grant("cert:me", "consume", &topic)).await;
    let trusted = secured.files.write("trusted.pem", secured.authority.pem());
    let identity = secured
        .files
        .write("me.pem", secured.authority.issue("me").bundle());
    let flags = format!("-ca {trusted} -identity {identity}");
    let mut worker = GoWorker::start(&secured.server.address, &topic, &flags).await;
    worker.0.prints("opened").await;

    let next = Holder::authority();
    secured.files.write("me.pem", next.issue("me").bundle());
    secured.rewrite("ca.pem", &next.pem()).await;
    eventually("it opens again", async || worker.logged("opened") == 2).await;
    kafka.write_orders(&topic, 0..5).await;
    worker.works(5).await;
    assert!(worker.stop().await.into_iter().eq(0..5));
}

#[tokio::test]
async fn a_deletion_stops_when_its_callers_rights_are_withdrawn() {
    let (kafka, open_server, topic) = stage(1).await;
    let session = open_server.open(of_topic(&topic).in_group(&topic)).await;
    let secured = SecuredServer::start(kafka, &grant("cert:me", "administer", &topic)).await;
    let request = v1::DeleteGroupsRequest {
        wait: millis(80_000),
        ..deleting(ids(&[&topic]))
    };
    let mut groups = v1::group_service_client::GroupServiceClient::new(secured.named("me"));
    let (deleted, ()) = tokio::join!(groups.delete_groups(request), async {
        secured.server.process.prints("destructive call").await;
        secured.regrant(&grant("cert:me", "describe", &topic)).await;
        session.close().await;
    });
    let result = deleted.unwrap().into_inner().results.remove(0);
    assert_eq!(result.problem.unwrap().reason, "ACCESS_DENIED");
    assert_eq!(kafka.offsets(&topic).await, [0]);
}

//! What the server refuses to start with, and `--read-only`.

use tonic::Code;

use super::pki::Folder;
use crate::support::{v1::position::At, *};

/// `check` reads the settings as `serve` does, and listens on nothing.
async fn mistakes(flags: &[&str]) -> String {
    let nowhere = format!("127.0.0.1:{}", free_port());
    let process = Process::start(
        topicwire()
            .args(["check", "--bootstrap-server", &nowhere])
            .args(flags),
    );
    process.prints("topicwire: ").await;
    process.stderr()
}

#[tokio::test]
async fn unsafe_settings_need_a_flag_that_says_so() {
    let files = Folder::new();
    let tokens = files.write("tokens.toml", "version = 1");
    for (flags, waiver) in [
        (["--listen", "0.0.0.0:1"], "--allow-anonymous"),
        (["--tokens", &tokens], "--behind-tls-proxy"),
    ] {
        assert!(mistakes(&flags).await.contains(waiver));
        assert!(
            mistakes(&[&flags[..], &[waiver]].concat())
                .await
                .contains("the settings are valid")
        );
    }
}

#[tokio::test]
async fn one_start_reports_the_mistakes_of_every_file() {
    let files = Folder::new();
    let flags = [
        [
            "--kafka-config",
            &files.write("client.properties", "a.b=1\nlinger.ms=soon"),
        ],
        [
            "--access-policy",
            &files.write("policy.toml", "version = 1\n[[grants]]"),
        ],
        [
            "--tokens",
            &files.write(
                "tokens.toml",
                "version = 1\n[[token]]\nname = 'a'\nsha256 = tw_s3cret",
            ),
        ],
        ["--tls-cert", &files.write("cert.pem", "s3cret")],
        ["--tls-key", &files.path("absent.pem")],
        [
            "--jwks",
            &files.write(
                "jwks.json",
                r#"{"keys": [{"kty": "oct", "k": "s3cret00"}]}"#,
            ),
        ],
        ["--lag-groups", "("],
        ["-X", "s3cret"],
    ];
    let (succeeded, process) =
        Process::run(topicwire().arg("serve").args(flags.as_flattened()), b"").await;
    let printed = process.stderr();
    for words in [
        "client.properties:2: linger.ms",
        "policy.toml:2: grants: unknown key",
        "tokens.toml:4:",
        "cert.pem: it holds no",
        "absent.pem: No such file",
        "jwks.json: it has no",
        "--jwt-issuer",
        "--lag-groups",
        "-X number 1",
    ] {
        assert!(printed.contains(words), "{words}: {printed}");
    }
    assert!(!succeeded && !printed.contains("s3cret"), "{printed}");
}

#[tokio::test]
async fn read_only_writes_nothing_to_kafka() {
    let kafka = Kafka::shared().await;
    let topic = unique("topic");
    let group = unique("kept");
    kafka.create(&topic, 1).await;
    kafka.fill(&topic, [0], 3).await;
    kafka.commit(&group, &topic, 1, "").await;
    let server = Server::with(kafka, &["--read-only", "--sweep", &format!("{group}=1s")]).await;
    let mut reset = resetting(&group);
    let mut deletion = deleting(ids(&[&group]));
    reset.position = at(At::Latest(true));
    let forget = v1::DeleteOffsetsRequest {
        group_id: group.clone(),
        topics: Some(names(&[&topic])),
        dry_run: false,
    };
    let mut refusals = vec![
        refused(server.produce(&topic, vec![v1::NewRecord::default()]).await),
        refused(server.reset(reset).await),
        refused(server.delete(deletion.clone()).await),
        refused(server.groups().delete_offsets(forget).await),
    ];
    let manual = of_topic(&topic).with(|open| open.set_ack_mode(v1::AckMode::Manual));
    for open in [
        of_topic(&topic).in_group(&group),
        of_partitions(&topic, &[0]).in_group(&group),
        of_topic(&topic).broadcast(&group),
        manual.with_dead_letters(1, "dead"),
    ] {
        refusals.push(refused(Err::<(), _>(server.refusal(open).await)));
    }
    assert_eq!(
        refusals,
        vec![(Code::FailedPrecondition, "READ_ONLY".to_owned()); 8]
    );

    deletion.dry_run = true;
    assert_eq!(
        server.delete(deletion).await.unwrap()[0].0,
        Outcome::WouldDelete
    );
    server
        .worker(of_topic(&topic).at_earliest())
        .await
        .receives(3)
        .await;
    assert_eq!(server.lag(&group).await.total_lag, Some(2));
    server.process.prints("would sweep a group").await;
    assert_eq!(kafka.read(&topic).await.len(), 3);
    assert_eq!(
        (kafka.offsets(&group).await, kafka.groups(&group).await),
        (vec![1], vec![group])
    );
}

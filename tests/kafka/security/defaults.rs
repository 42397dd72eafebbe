//! What the server refuses to start with, and `--read-only`.

use tonic::Code;

use super::{
    issuer::SigningKey,
    pki::{Folder, Holder},
};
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
    let authority = Holder::authority();
    let ca = files.write("ca.pem", authority.pem());
    let bundle = files.write("server.pem", authority.issue("server").bundle());
    let jwks = files.write("jwks.json", SigningKey::new().jwks());
    let policy = files.write("policy.toml", "version = 1");
    let tls = format!("--tls-cert={bundle} --tls-key={bundle}");
    for (flags, waiver) in [
        ("--listen=0.0.0.0:1".into(), "--allow-anonymous"),
        (
            format!("--tokens={tokens} --access-policy={policy}"),
            "--behind-tls-proxy",
        ),
        (format!("{tls} --tokens={tokens}"), "--allow-all"),
        (
            format!("{tls} --tokens={tokens} --allow-anonymous"),
            "--allow-all",
        ),
        (format!("{tls} --tls-client-ca={ca}"), "--allow-all"),
        (
            format!("{tls} --jwks={jwks} --jwt-issuer=i --jwt-audience=a"),
            "--allow-all",
        ),
    ] {
        let flags = Vec::from_iter(flags.split(' '));
        let printed = mistakes(&flags).await;
        assert!(printed.contains(waiver), "{flags:?}: {printed}");
        assert!(
            mistakes(&[&flags[..], &[waiver]].concat())
                .await
                .contains("the settings are valid")
        );
    }
    let both = mistakes(&["--access-policy", &policy, "--allow-all"]).await;
    assert!(both.contains("contradict"), "{both}");
}

#[tokio::test]
async fn authentication_without_a_policy_serves_only_with_allow_all() {
    let kafka = Kafka::shared().await;
    let files = Folder::new();
    let tokens = files.path("tokens.toml");
    let (_, minted) =
        Process::run(topicwire().args(["token", "ops", "--add-to", &tokens]), b"").await;
    let flags = ["--tokens", &tokens, "--behind-tls-proxy"];
    let mut serve = topicwire();
    serve.args([
        "serve",
        "--listen=127.0.0.1:0",
        "--metrics-listen=127.0.0.1:0",
    ]);
    let mut refused = Process::start(
        serve
            .args(["--bootstrap-server", &kafka.address])
            .args(flags),
    );
    eventually("it ends or listens", async || {
        !refused.is_running() || refused.stderr().contains("listening")
    })
    .await;
    assert!(!refused.is_running() && !refused.exit().await.success());
    assert!(
        refused
            .stderr()
            .contains("set --access-policy, or else --allow-all")
    );

    let server = Server::with(kafka, &[&flags[..], &["--allow-all"]].concat()).await;
    let mut ask = server.cli("can-i administer group any");
    Process::output(&mut ask).await.unwrap_err();
    Process::output(ask.env("TOPICWIRE_TOKEN", &minted.stdout()[0]))
        .await
        .unwrap();
}

/// The CLI counts no address as its own machine's but 127.0.0.1 and ::1.
#[tokio::test]
async fn only_the_scheme_http_lets_the_cli_send_a_token_without_tls() {
    for (scheme, is_refused) in [("", true), ("grpcs://", true), ("http://", false)] {
        let address = format!("{scheme}127.0.0.2:{}", free_port());
        let mut whoami = topicwire();
        whoami.args(["whoami", "--token", "tw_a", "--server", &address]);
        let printed = Process::output(&mut whoami).await.unwrap_err();
        assert_eq!(printed.contains("without TLS"), is_refused, "{printed}");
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

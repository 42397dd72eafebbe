//! Every RPC against every kind of caller.

use futures_util::{StreamExt, stream};
use prost::Message;
use serde_json::json;
use tonic::{Code, Status, client::Grpc, transport::Channel};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_prost::ProstCodec;

use super::{
    guarded::{EVERYTHING, SecuredServer, grant},
    issuer::{AUDIENCE, ISSUER, SigningKey, claims, part},
    pki::{Folder, Holder},
};
use crate::support::{v1::position::At, *};

/// Their rights to single groups and topics are tested in `operator::access`.
const OPERATOR_RPCS: [&str; 10] = [
    "AccessService/CheckAccess",
    "AccessService/GetCaller",
    "DeadLetterService/ListDeadLetters",
    "DeadLetterService/ReplayDeadLetters",
    "OperatorService/EndSession",
    "OperatorService/ExplainLag",
    "OperatorService/PauseGroup",
    "OperatorService/ResumeGroup",
    "OperatorService/SkipRecord",
    "OperatorService/UndoOffsets",
];

/// Sends one message, and waits for the first that comes back.
async fn call(
    channel: &Channel,
    token: Option<&str>,
    path: &str,
    message: impl Message + 'static,
) -> Result<(), Status> {
    let mut client = Grpc::new(channel.clone());
    client
        .ready()
        .await
        .map_err(|error| Status::from_error(error.into()))?;
    let path = format!("/topicwire.v1.{path}").parse().unwrap();
    let request = with_bearer(token, stream::iter([message]));
    let answers = client
        .streaming(request, path, ProstCodec::<_, ()>::default())
        .await?;
    answers.into_inner().next().await.unwrap()
}

/// Each RPC on one topic and one group, with how it ended.
async fn call_all(
    channel: &Channel,
    token: Option<&str>,
    topic: &str,
    group: &str,
) -> Vec<(&'static str, Result<(), Status>)> {
    let topics = Some(names(&[topic]));
    let groups = ids(&[group]);
    let group_id = group.to_owned();
    macro_rules! calls {
        ($($path:literal: $message:ident { $($field:ident: $value:expr),* }),* $(,)?) => {
            vec![$({
                let mut message = v1::$message::default();
                $(message.$field = $value.clone();)*
                ($path, call(channel, token, $path, message).await)
            }),*]
        };
    }
    let open = Some(Command::Open(of_topic(topic)));
    let earliest = at(At::Earliest(true));
    calls![
        "ConsumerService/Subscribe": SubscribeRequest { command: open },
        "ConsumerService/ListSessions": ListSessionsRequest { groups: groups },
        "ProducerService/Produce": ProduceRequest { encode: None, topic: topic.to_owned(), records: vec![v1::NewRecord::default()] },
        "TopicService/ListTopics": ListTopicsRequest { topics: topics },
        "TopicService/CreateTopic": CreateTopicRequest { topic: topic.to_owned(), if_not_exists: true },
        "TopicService/DescribeTopic": DescribeTopicRequest { topic: topic.to_owned() },
        "GroupService/ListTopicGroups": ListTopicGroupsRequest { topic: topic.to_owned() },
        "TopicService/WatchTopics": WatchTopicsRequest { topics: topics },
        "LagService/GetLag": GetLagRequest { groups: groups },
        "LagService/WatchLag": WatchLagRequest { groups: groups },
        "GroupService/ListGroups": ListGroupsRequest { groups: groups },
        "GroupService/DescribeGroup": DescribeGroupRequest { group_id: group_id },
        "GroupService/LocateGroup": LocateGroupRequest { group_id: group_id },
        "GroupService/WatchOffsetsLog": WatchOffsetsLogRequest { groups: groups, start: earliest },
        "GroupService/ResetOffsets": ResetOffsetsRequest { group_id: group_id, position: earliest },
        "GroupService/DeleteOffsets": DeleteOffsetsRequest { group_id: group_id, topics: topics },
        "GroupService/DeleteGroups": DeleteGroupsRequest { groups: groups },
    ]
}

async fn lists(channel: &Channel, token: Option<&str>) -> Result<(), Status> {
    call(
        channel,
        token,
        "TopicService/ListTopics",
        v1::ListTopicsRequest::default(),
    )
    .await
}

#[tokio::test]
async fn every_rpc_refuses_no_identity_a_wrong_one_and_too_few_rights() {
    let kafka = Kafka::shared().await;
    let name = unique("owned");
    let topic = format!("{name}-topic");
    let group = format!("{name}-group");
    kafka.create(&topic, 1).await;
    kafka.commit(&group, &topic, 0, "").await;
    let grants = [
        grant("token:ops", EVERYTHING, &name),
        grant("cert:elsewhere", EVERYTHING, "other"),
        grant("cert:viewer", "describe", &name),
    ];
    let secured = SecuredServer::start(kafka, &grants.concat()).await;

    let unknown = (Code::Unauthenticated, "NOT_AUTHENTICATED".to_owned());
    let denied = (Code::PermissionDenied, "ACCESS_DENIED".to_owned());
    let changes = |path: &str| {
        ["Subscribe", "Produce", "Reset", "Delete", "Create"]
            .iter()
            .any(|verb| path.contains(&format!("/{verb}")))
    };
    let mut denials = 0;
    for (who, channel, token, refusal) in [
        ("nobody", secured.nameless(), None, &unknown),
        (
            "a wrong token",
            secured.nameless(),
            Some("tw_guess"),
            &unknown,
        ),
        (
            "a wrong token beside a certificate",
            secured.named("viewer"),
            Some("tw_guess"),
            &unknown,
        ),
        ("no grant", secured.named("stranger"), None, &denied),
        ("other names", secured.named("elsewhere"), None, &denied),
        ("viewer", secured.named("viewer"), None, &denied),
    ] {
        let outcomes = call_all(&channel, token, &topic, &group).await;
        let no_topic = format!("{topic}-absent");
        let no_group = format!("{group}-absent");
        let absent = call_all(&channel, token, &no_topic, &no_group);
        let absent = if who == "viewer" {
            outcomes.clone()
        } else {
            absent.await
        };
        for ((path, outcome), (_, absent)) in outcomes.into_iter().zip(absent) {
            if who == "viewer" && !changes(path) {
                outcome.unwrap_or_else(|status| panic!("{path}: {status}"));
                continue;
            }
            let words = |outcome: &Result<(), Status>| {
                outcome
                    .as_ref()
                    .unwrap_err()
                    .message()
                    .replace("-absent", "")
            };
            assert_eq!(words(&outcome), words(&absent), "{who}: {path}");
            assert_eq!(&refused(outcome), refusal, "{who}: {path}");
            denials += if who == "viewer" { 1 } else { 2 };
        }
    }
    for path in OPERATOR_RPCS {
        for token in [None, Some("tw_guess")] {
            assert_eq!(
                refused(call(&secured.nameless(), token, path, ()).await),
                unknown,
                "{path}"
            );
            denials += 1;
        }
        if !path.starts_with("AccessService") {
            assert_eq!(
                refused(call(&secured.named("stranger"), None, path, ()).await),
                denied,
                "{path}"
            );
            denials += 1;
        }
    }
    assert!(kafka.read(&topic).await.is_empty());
    assert_eq!(kafka.offsets(&group).await, [0]);

    let outcomes = call_all(&secured.nameless(), Some(&secured.token), &topic, &group).await;
    let protos = std::fs::read_dir(repository().join("proto/topicwire/v1")).unwrap();
    let protos = protos.map(|path| std::fs::read_to_string(path.unwrap().path()).unwrap());
    assert_eq!(
        outcomes.len() + OPERATOR_RPCS.len(),
        protos
            .map(|text| text.matches("\n  rpc ").count())
            .sum::<usize>()
    );
    for (path, outcome) in outcomes {
        outcome.unwrap_or_else(|status| panic!("{path}: {status}"));
    }
    kafka.forgets(&group).await;

    secured
        .server
        .process
        .prints("method=\"DeleteGroups\" request=")
        .await;
    let log = secured.server.process.stderr();
    let count = |parts: &[&str]| {
        log.lines()
            .filter(|line| parts.iter().all(|needle| line.contains(needle)))
            .count()
    };
    assert_eq!(count(&[" denied ", "peer=\"127.0.0.1:"]), denials);
    assert_eq!(
        count(&[" denied ", "caller=\"cert:viewer\"", "may not produce"]),
        1
    );
    assert_eq!(
        count(&["destructive call", "caller=\"token:ops\"", &group]),
        3
    );
    assert!(!log.contains(&secured.token) && !log.contains("tw_guess"));
    HealthClient::new(secured.nameless())
        .check(HealthCheckRequest::default())
        .await
        .unwrap();
}

#[tokio::test]
async fn only_a_scope_is_split_into_roles() {
    let kafka = Kafka::shared().await;
    let files = Folder::new();
    let key = SigningKey::new();
    let policy = format!("version = 1\n{}", grant("role:admin", "describe", "x"));
    for (claim, is_admin) in [("role", false), ("scope", true), ("scp", true)] {
        let flags = [
            ["--jwks", &files.write("jwks.json", key.jwks())],
            ["--jwt-issuer", ISSUER],
            ["--jwt-audience", AUDIENCE],
            ["--jwt-roles-claim", claim],
            ["--access-policy", &files.write("policy.toml", &policy)],
        ];
        let server = Server::with(
            kafka,
            &[flags.as_flattened(), &["--behind-tls-proxy"]].concat(),
        )
        .await;
        let mut claims = claims("someone", 600);
        claims[claim] = "wiki admin".into();
        let listed = lists(&server.channel(), Some(&key.sign(&claims))).await;
        assert_eq!(listed.is_ok(), is_admin, "{claim}");
    }
}

#[tokio::test]
async fn only_a_sound_jwt_or_certificate_is_believed() {
    let grants = grant("jwt:app", "describe", "x")
        + &grant("role:staff", "describe", "x")
        + &grant("cert:app", "describe", "x");
    let secured = SecuredServer::start(Kafka::shared().await, &grants).await;
    let channel = secured.nameless();
    let good = claims("app", 600);
    let with = |name: &str, value| {
        let mut claims = good.clone();
        claims[name] = value;
        claims
            .as_object_mut()
            .unwrap()
            .retain(|_, value| !value.is_null());
        secured.key.sign(&claims)
    };
    let mut of_staff = claims("someone", 600);
    of_staff["realm"] = json!({"roles": ["guest", "staff"]});
    for token in [
        secured.key.sign(&good),
        secured.key.sign(&of_staff),
        with("aud", json!(["other", "topicwire"])),
    ] {
        lists(&channel, Some(&token)).await.unwrap();
    }
    let swapped = with("sub", json!("guest"))
        .split('.')
        .enumerate()
        .map(|(at, piece)| if at == 1 { part(&good) } else { piece.into() })
        .collect::<Vec<_>>();
    for (token, words) in [
        (secured.key.sign(&claims("app", -1)), "expired"),
        (secured.key.sign(&claims("app", -3600)), "expired"),
        (with("exp", json!(null)), "`exp`"),
        (with("nbf", json!(u32::MAX)), "not valid yet"),
        (with("aud", json!("other")), "another audience"),
        (with("aud", json!(null)), "`aud`"),
        (with("iss", json!("https://other.test")), "another issuer"),
        (with("sub", json!(null)), "`sub`"),
        (
            format!("{}.{}.", part(&json!({"alg": "none"})), part(&good)),
            "algorithm is \"none\"",
        ),
        ("not.a.jwt".into(), "signed JWT"),
        (swapped.join("."), "signature is wrong"),
        (secured.key.forge(&good), "algorithm is \"HS256\""),
        (
            SigningKey::new().sign(&good),
            "not signed by a key of the issuer",
        ),
    ] {
        let status = lists(&channel, Some(&token)).await.unwrap_err();
        assert!(
            status.code() == Code::Unauthenticated && status.message().contains(words),
            "{words}: {status}"
        );
    }
    lists(&secured.named("app"), None).await.unwrap();
    lists(
        &secured.channel(&secured.authority, Some(&Holder::authority().issue("app"))),
        None,
    )
    .await
    .unwrap_err();
    secured.server.process.prints("TLS handshake failed").await;

    let rotated = SigningKey::new();
    secured.provider.state.lock().unwrap().key = rotated.clone();
    eventually("the new key is fetched", async || {
        lists(&channel, Some(&rotated.sign(&good))).await.is_ok()
    })
    .await;
    lists(&channel, Some(&secured.key.sign(&good)))
        .await
        .unwrap_err();
}

#[tokio::test]
async fn the_cli_speaks_all_three() {
    let kafka = Kafka::shared().await;
    let topic = unique("topic");
    kafka.create(&topic, 1).await;
    let grants = grant("token:ops", "produce", &topic)
        + &grant("jwt:app", "consume", &topic)
        + &grant("cert:app", "describe", &topic);
    let secured = SecuredServer::start(kafka, &grants).await;
    let run = async |words: String| {
        let mut command = secured.server.cli(&words);
        command
            .env("TOPICWIRE_TLS_CA", secured.files.path("ca.pem"))
            .env("TOPICWIRE_TOKEN", &secured.token);
        if words.contains("--client-cert") {
            command.env_remove("TOPICWIRE_TOKEN");
        }
        let (succeeded, process) = Process::run(&mut command, b"hello\n").await;
        (succeeded, process.stdout().concat() + &process.stderr())
    };
    assert!(run(format!("produce --topic {topic}")).await.0);
    let consume = format!("consume --topic {topic} --from earliest --limit 1");
    let (succeeded, printed) = run(consume.clone()).await;
    assert!(
        !succeeded && printed.contains("token:ops may not consume"),
        "{printed}"
    );
    let jwt = secured
        .files
        .write("jwt", secured.key.sign(&claims("app", 600)) + "\r\n");
    let (succeeded, printed) = run(format!("{consume} --token-file {jwt}")).await;
    assert!(succeeded && printed.contains("hello"), "{printed}");
    let bundle = secured
        .files
        .write("app.pem", secured.authority.issue("app").bundle());
    assert!(
        run(format!("topics list --client-cert {bundle}"))
            .await
            .1
            .contains(&topic)
    );
    assert!(!run("lag --help".into()).await.1.contains(&secured.token));
}

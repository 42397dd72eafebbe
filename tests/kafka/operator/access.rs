//! The rights of operators' commands, what peers believe, and debugging access.

use super::{runbook::GuardedFleet, says};
use crate::{security::guarded::grant, support::*};

pub fn on_topic(caller: &str, allow: &str, topic: &str) -> String {
    format!("[[grant]]\ncallers = [{caller:?}]\nallow = [{allow:?}]\ntopics = [{topic:?}]\n")
}

#[tokio::test]
async fn changes_need_a_right_and_a_writable_instance_and_give_no_way_to_read() {
    let kafka = Kafka::shared().await;
    let group = unique("guarded");
    let [topic, dead, retries] =
        ["orders", "dead", "retries"].map(|name| format!("{group}-{name}"));
    let own = unique("own");
    for name in [&topic, &dead, &retries, &own] {
        kafka.create(name, 1).await;
    }
    kafka.fill(&topic, [0], 1).await;
    let grants = [
        grant("token:billing", "consume produce administer", &group),
        grant("token:viewer", "describe", &group),
        grant("token:stranger", "administer", "elsewhere"),
        grant("token:oncall", "administer", &group),
        on_topic("token:oncall", "produce", &own),
        on_topic("token:oncall", "consume", &dead),
    ];
    let fleet = GuardedFleet::start(
        kafka,
        &["billing", "viewer", "stranger", "oncall"],
        &grants.concat(),
        &["--read-only"],
    )
    .await;
    let [owner, read_only] = &fleet.servers;
    let open = of_topic(&topic)
        .in_group(&group)
        .at_earliest()
        .with_dead_letters(5, &dead)
        .with_retry_topic(&retries);
    let session = Session::with_bearer(owner.channel(), &fleet.token("billing"), open)
        .ready()
        .await;
    let id = session.receives(1).await.opened().session_id.clone();
    session.commit().await;
    let run = async |server: &Server, name, words: &str| {
        fleet
            .run(&server.address, name, &format!("topicwire {words}"))
            .await
    };

    let skip = format!("groups skip {group} --topic {topic} --partition 0 --offset 0");
    let end = format!("sessions end {id}");
    let changes = [
        skip.clone(),
        end.clone(),
        format!("groups pause {group}"),
        format!("groups resume {group}"),
        format!("dead-letters replay {group}"),
        format!("groups undo {group}"),
    ];
    for words in &changes {
        let words = format!("{words} --execute");
        says(
            run(owner, "viewer", &words).await.unwrap_err(),
            &["ACCESS_DENIED"],
        );
        says(
            run(read_only, "billing", &words).await.unwrap_err(),
            &["READ_ONLY"],
        );
    }
    for words in &changes[..5] {
        run(read_only, "billing", words).await.unwrap();
    }
    // The peer judges the first caller, and not the instance that passes the call on.
    says(
        run(read_only, "viewer", &end).await.unwrap_err(),
        &["token:viewer may not administer", "ACCESS_DENIED"],
    );
    says(
        run(read_only, "stranger", &end).await.unwrap_err(),
        &["SESSION_NOT_FOUND"],
    );
    assert!(
        !run(read_only, "stranger", "sessions")
            .await
            .unwrap()
            .contains(&id)
    );
    for flag in ["--dead-letter".into(), format!("--dead-letter-topic {own}")] {
        says(
            run(owner, "oncall", &format!("{skip} {flag} --execute"))
                .await
                .unwrap_err(),
            &["may not consume"],
        );
    }

    for token in [
        None,
        Some(fleet.token("billing")),
        Some("0123456789abcdef".repeat(2)),
    ] {
        let mut grpcurl = tool("grpcurl");
        grpcurl.args(
            token
                .iter()
                .flat_map(|token| ["-H".into(), format!("authorization: Bearer {token}")]),
        );
        grpcurl.current_dir(repository()).args([
            "-plaintext",
            "-import-path",
            "proto",
            "-import-path",
            "src/grpc/fleet",
            "-proto",
            "peer.proto",
        ]);
        grpcurl.args([&owner.address, "topicwire.peer.PeerService/ListSessions"]);
        says(
            Process::output(&mut grpcurl).await.unwrap_err(),
            &["only instances may call this"],
        );
    }
    let history = session.history();
    assert!(history.end.is_none() && !history.has(|event| matches!(event, Event::Notice(_))));
    run(owner, "oncall", &format!("{skip} --execute"))
        .await
        .unwrap();
    owner
        .process
        .prints(r#"destructive call caller="token:oncall""#)
        .await;
}

#[tokio::test]
async fn a_caller_sees_its_own_grants_a_failed_reload_and_the_end_of_its_token() {
    let kafka = Kafka::shared().await;
    let grants = grant("token:secret-team", "consume", "hidden")
        + &grant("token:ops", "consume", "shop")
        + &grant("token:opps", "consume", "shop");
    let fleet = GuardedFleet::start(kafka, &["ops", "secret-team", "list"], &grants, &[]).await;
    let run = async |name, words: &str| {
        fleet
            .run(
                &fleet.servers[0].address,
                name,
                &format!("topicwire {words}"),
            )
            .await
    };
    let me = run("ops", "whoami").await.unwrap();
    assert!(
        !me.contains("hidden") && !me.contains("secret-team"),
        "{me}"
    );
    says(me, &["token:ops", "never", "/shop.*/"]);
    says(
        run("ops", "can-i describe group shop-1").await.unwrap(),
        &["yes\n", "\n7 "],
    );
    says(
        run("ops", "can-i produce topic shop-1; echo $?")
            .await
            .unwrap(),
        &["no\n3"],
    );
    says(run("list", "whoami").await.unwrap(), &["no grant applies"]);

    let [tokens, policy] = ["tokens.toml", "policy.toml"].map(|name| fleet.files.path(name));
    let check = format!(
        "check --bootstrap-server {} --tokens {tokens} --access-policy {policy} --behind-tls-proxy --topic t --group g",
        kafka.address
    );
    says(
        run("ops", &check).await.unwrap(),
        &[
            "line 12 names token:opps, which matches no token",
            "no grant names token:list",
        ],
    );
    fleet.files.write(
        "policy.toml",
        format!("version = 1\n{grants}mistake-of-secret-team"),
    );
    eventually("it tells of the reload", async || {
        let printed = run("ops", "can-i consume topic shop-1").await.unwrap();
        assert!(!printed.contains("secret-team"));
        printed.contains("reload of the policy file failed")
    })
    .await;

    fleet.files.write(
        "tokens.toml",
        format!("# Ours.\n{}", std::fs::read_to_string(&tokens).unwrap()),
    );
    run(
        "ops",
        &format!(
            "token brief --add-to {tokens} --expires-in 1s > {}",
            fleet.files.path("brief")
        ),
    )
    .await
    .unwrap();
    let is_refused = async |name, reason| {
        run(name, "whoami")
            .await
            .is_err_and(|printed| printed.contains(reason))
    };
    eventually("it has expired", async || {
        is_refused("brief", "CREDENTIALS_EXPIRED").await
    })
    .await;
    let revoke = format!("token revoke ops --tokens {tokens}");
    says(run("ops", &revoke).await.unwrap(), &["nothing was changed"]);
    says(
        run("ops", &format!("token list --tokens {tokens}"))
            .await
            .unwrap(),
        &["\nops ", "(expired)"],
    );
    run("ops", &format!("{revoke} --execute")).await.unwrap();
    eventually("it is revoked", async || {
        is_refused("ops", "NOT_AUTHENTICATED").await
    })
    .await;
    run("secret-team", "whoami").await.unwrap();
    assert!(
        std::fs::read_to_string(&tokens)
            .unwrap()
            .starts_with("# Ours.\nversion = 1")
    );
}

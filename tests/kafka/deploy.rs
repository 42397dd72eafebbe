//! The chart and the compose file, rendered, and the real binary started with what they say.

use yaml_rust2::{Yaml, YamlLoader};

use crate::{
    security::pki::{Folder, Holder},
    support::*,
};

async fn render(program: &str, words: &str) -> Result<Vec<Yaml>, String> {
    let (succeeded, process) = Process::run(
        tool(program)
            .args(words.split(' '))
            .current_dir(repository()),
        b"",
    )
    .await;
    match succeeded {
        true => Ok(YamlLoader::load_from_str(&process.stdout().join("\n")).unwrap()),
        false => Err(process.stderr()),
    }
}

fn texts(list: &Yaml) -> Vec<String> {
    list.as_vec()
        .unwrap()
        .iter()
        .map(|item| item.as_str().unwrap().to_owned())
        .collect()
}

/// Checks the arguments as they are, and then serves with them on loopback.
async fn start(arguments: &[String]) -> Server {
    assert_eq!(arguments[0], "serve");
    assert!(
        Process::run(
            topicwire()
                .args(["check", "--group", "any", "--topic", "any"])
                .args(&arguments[1..]),
            b""
        )
        .await
        .0
    );
    let flags = arguments[1..]
        .iter()
        .map(String::as_str)
        .filter(|argument| !argument.contains("listen=0.0.0.0:"));
    let server = Server::serving(&Vec::from_iter(flags)).await;
    server.ready().await;
    server
}

#[tokio::test]
async fn the_chart_starts_a_guarded_server_from_its_secrets() {
    let objects = render(
        "helm",
        "template one deploy/helm -f deploy/helm/ci/secured-values.yaml",
    )
    .await
    .unwrap();
    let object = |kind| of_kind(&objects, kind);
    let pod = &object("Deployment")["spec"]["template"]["spec"];
    let container = &pod["containers"][0];
    assert!(pod["terminationGracePeriodSeconds"].as_i64() >= Some(5 + 45 + 10));
    assert_eq!(
        object("PodDisruptionBudget")["spec"]["selector"],
        object("Deployment")["spec"]["selector"]
    );
    assert_eq!(
        object("ServiceMonitor")["spec"]["endpoints"][0]["port"],
        object("Service")["spec"]["ports"][1]["name"]
    );

    let kafka = Kafka::shared().await;
    let files = Folder::new();
    let authority = Holder::authority();
    for mount in container["volumeMounts"].as_vec().unwrap() {
        std::fs::create_dir(
            files.path(
                mount["mountPath"]
                    .as_str()
                    .unwrap()
                    .strip_prefix("/etc/topicwire/")
                    .unwrap(),
            ),
        )
        .unwrap();
    }
    let holder = authority.issue("one-topicwire.default.svc");
    files.write(
        "kafka/client.properties",
        format!("bootstrap.servers={}", kafka.address),
    );
    files.write("tls/tls.crt", holder.pem());
    files.write("tls/tls.key", holder.key_pem());
    for (name, text) in object("ConfigMap")["data"].as_hash().unwrap() {
        files.write(
            &format!("policy/{}", name.as_str().unwrap()),
            text.as_str().unwrap(),
        );
    }
    let secret = &object("Secret")["data"]["peer-secret"];
    files.write(
        "peers/peer-secret",
        unbase64(&secret.as_str().into()).unwrap(),
    );
    files.write("tls/ca.crt", authority.pem());
    let ca = files.write("client-ca/ca.crt", authority.pem());
    let (_, minted) = Process::run(
        topicwire().args([
            "token",
            "ops",
            "--add-to",
            &files.path("tokens/tokens.toml"),
        ]),
        b"",
    )
    .await;
    let headless = objects
        .iter()
        .find(|object| object["spec"]["clusterIP"].as_str() == Some("None"))
        .unwrap();
    assert_eq!(
        headless["spec"]["selector"],
        object("Deployment")["spec"]["selector"]["matchLabels"]
    );
    let peers = format!(
        "{}.default.svc:50051",
        headless["metadata"]["name"].as_str().unwrap()
    );
    let with_peer = |peer: &str| {
        let arguments = texts(&container["args"]).into_iter();
        Vec::from_iter(arguments.map(|argument| {
            argument
                .replace("/etc/topicwire/", &files.path(""))
                .replace(&peers, peer)
        }))
    };
    let peer = start(&with_peer(&format!("127.0.0.1:{}", free_port()))).await;
    let server = start(&with_peer(&peer.address)).await;
    for (instance, is_whole) in [(&server, true), (&peer, false)] {
        let mut sessions = instance.cli(&format!("sessions --tls-ca {ca}"));
        let printed = Process::output(sessions.env("TOPICWIRE_TOKEN", &minted.stdout()[0]))
            .await
            .unwrap();
        assert_eq!(printed.contains("incomplete"), !is_whole, "{printed}");
    }
    for probe in ["livenessProbe", "readinessProbe"] {
        assert_eq!(
            server
                .probe(container[probe]["httpGet"]["path"].as_str().unwrap())
                .await,
            200
        );
    }
    let mut list = server.cli(&format!("topics list --tls-ca {ca}"));
    assert!(!Process::run(&mut list, b"").await.0);
    assert!(
        Process::run(list.env("TOPICWIRE_TOKEN", &minted.stdout()[0]), b"")
            .await
            .0
    );
}

async fn chart(values: &str) -> Result<Vec<Yaml>, String> {
    let required = "image.repository=a,kafka.bootstrapServer=k:1";
    render(
        "helm",
        &format!("template one deploy/helm --set {required},{values}"),
    )
    .await
}

fn of_kind<'a>(objects: &'a [Yaml], kind: &str) -> &'a Yaml {
    let is_it = |object: &&Yaml| object["kind"].as_str() == Some(kind);
    objects.iter().rfind(is_it).unwrap()
}

fn container(objects: &[Yaml]) -> &Yaml {
    &of_kind(objects, "Deployment")["spec"]["template"]["spec"]["containers"][0]
}

#[tokio::test]
async fn the_chart_renders_no_unguarded_server_unless_told_to() {
    for (values, words) in [
        ("replicas=1", "callers must be known"),
        ("auth.serviceAccounts.enabled=true", "auth.allowAll"),
        ("auth.tokensSecret=a", "auth.allowAll"),
        ("auth.jwt.jwksUrl=a", "auth.allowAll"),
        ("tls.clientCaSecret=a", "auth.allowAll"),
        (
            "auth.tokensSecret=a,auth.policy=b,auth.allowAll=true",
            "contradict",
        ),
        (
            "auth.allowAnonymous=true,serviceMonitor.enabled=true",
            "metricsFrom",
        ),
        (
            "auth.allowAnonymous=true,resources.requests.memory=null",
            "memoryBudgetMiB",
        ),
    ] {
        let refusal = chart(values).await.expect_err(values);
        assert!(refusal.contains(words), "{values}: {refusal}");
    }
    for (values, allows_all) in [
        ("auth.allowAll=true", true),
        ("auth.policy=a", false),
        ("extraArgs={--access-policy=/a}", false),
    ] {
        let objects = chart(&format!("auth.tokensSecret=a,{values}"))
            .await
            .unwrap();
        let arguments = texts(&container(&objects)["args"]);
        assert_eq!(arguments.contains(&"--allow-all".into()), allows_all);
    }
}

/// The server's default budget is half of its limit.
#[tokio::test]
async fn the_charts_memory_limit_is_its_request_unless_one_is_given() {
    for (values, request, limit) in [
        ("replicas=1", "512Mi", "512Mi"),
        (
            "resources.requests.memory=2Gi,resources.limits.cpu=2",
            "2Gi",
            "2Gi",
        ),
        ("resources.limits.memory=1Gi", "512Mi", "1Gi"),
        ("memoryBudgetMiB=100", "200Mi", "200Mi"),
    ] {
        let objects = chart(&format!("auth.allowAnonymous=true,{values}"))
            .await
            .unwrap();
        let memory = |side: &str| container(&objects)["resources"][side]["memory"].as_str();
        assert_eq!(
            (memory("requests"), memory("limits")),
            (Some(request), Some(limit))
        );
    }
}

#[tokio::test]
async fn the_chart_opens_metrics_only_to_those_named_and_grpc_always_to_peers() {
    // The `from` of each rule that opens the port. A rule without one admits everyone.
    let sources = async |values: &str, port: i64| {
        let objects = chart(&format!("auth.allowAnonymous=true,{values}"))
            .await
            .unwrap();
        let policy = &of_kind(&objects, "NetworkPolicy")["spec"];
        assert_eq!(
            policy["podSelector"],
            of_kind(&objects, "Deployment")["spec"]["selector"]
        );
        let covers = |ports: &Yaml| {
            let first = ports["port"].as_i64().unwrap();
            (first..=ports["endPort"].as_i64().unwrap_or(first)).contains(&port)
        };
        let rules = policy["ingress"].as_vec().unwrap().iter();
        let open = rules.filter(|rule| rule["ports"].as_vec().unwrap().iter().any(covers));
        let name = |peer: &Yaml| {
            let labels = peer["podSelector"]["matchLabels"].as_hash().unwrap();
            labels.values().next().unwrap().as_str().unwrap().to_owned()
        };
        Vec::from_iter(open.map(|rule| match rule["from"].as_vec() {
            Some(peers) => Vec::from_iter(peers.iter().map(name)).join(" "),
            None => "everyone".into(),
        }))
    };
    let named = "networkPolicy.metricsFrom[0].podSelector.matchLabels.app=prometheus,\
                 networkPolicy.grpcFrom[0].podSelector.matchLabels.app=worker";
    for (values, port, expected) in [
        ("replicas=1", 9464, &[][..]),
        ("replicas=1", 50051, &["everyone"]),
        ("tls.behindProxy=true", 9464, &[]),
        ("tls.behindProxy=true", 15008, &["everyone"]),
        (named, 9464, &["prometheus"]),
        (named, 50051, &["topicwire worker"]),
    ] {
        assert_eq!(sources(values, port).await, expected, "{values}: {port}");
    }
}

#[tokio::test]
async fn the_compose_file_starts_a_server_and_mounts_what_exists() {
    let services = &render("docker-compose", "-f deploy/compose.yaml config")
        .await
        .unwrap()[0]["services"];
    let kafka = Kafka::shared().await;
    start(&Vec::from_iter(
        texts(&services["topicwire"]["command"])
            .iter()
            .map(|argument| argument.replace("kafka:19092", &kafka.address)),
    ))
    .await;
    for service in services.as_hash().unwrap().values() {
        let each = |key: &str| service[key].as_vec().into_iter().flatten();
        assert!(
            each("volumes")
                .all(|volume| std::fs::exists(volume["source"].as_str().unwrap()).unwrap())
        );
        assert!(each("ports").all(|port| port["host_ip"].as_str() == Some("127.0.0.1")));
    }
}

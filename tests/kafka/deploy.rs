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
    let object = |kind| {
        objects
            .iter()
            .rfind(|object| object["kind"].as_str() == Some(kind))
            .unwrap()
    };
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

    let unguarded = render(
        "helm",
        "template one deploy/helm --set image.repository=a,kafka.bootstrapServer=k:1",
    );
    assert!(
        unguarded
            .await
            .unwrap_err()
            .contains("callers must be known")
    );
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

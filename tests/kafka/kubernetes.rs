//! The chart on a real API server, and that server's service accounts as callers.

use std::fs::read_to_string;

use serde_json::{Value, json};

use crate::{
    security::{
        issuer::SigningKey,
        pki::{Folder, Holder},
    },
    support::*,
};

const NAMESPACE: &str = "shop";

/// It has no controllers and no nodes, so nothing that it stores ever runs.
struct ApiServer {
    url: String,
    files: Folder,
    _processes: [Process; 2],
}

impl ApiServer {
    async fn start() -> Self {
        let (files, authority) = (Folder::new(), Holder::authority());
        let [client, peer] = [(); 2].map(|()| format!("http://127.0.0.1:{}", free_port()));
        let flags = format!(
            "--data-dir={} --listen-client-urls={client} --advertise-client-urls={client} --listen-peer-urls={peer}",
            files.path("etcd")
        );
        let etcd = Process::start(tool("etcd").args(flags.split(' ')));
        let port = free_port();
        let bundle = files.write("server.pem", authority.issue("apiserver").bundle());
        let key = files.write("accounts.pem", SigningKey::new().pem());
        let flags = format!(
            "--etcd-servers={client} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port} \
             --endpoint-reconciler-type=none --tls-cert-file={bundle} --tls-private-key-file={bundle} \
             --authorization-mode=RBAC --token-auth-file={} --service-cluster-ip-range=10.0.0.0/24,fd00::/108 \
             --service-account-issuer=https://kubernetes.default.svc.cluster.local \
             --service-account-key-file={key} --service-account-signing-key-file={key}",
            files.write("tokens.csv", "admin-token,admin,1,system:masters")
        );
        let api = Process::start(tool("kube-apiserver").args(flags.split(' ')));
        let url = format!("https://127.0.0.1:{port}");
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": files.write("ca.crt", authority.pem())}}],
            "users": [{"name": "test", "user": {"token": "admin-token"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": NAMESPACE}}],
        });
        files.write("kubeconfig", config.to_string());
        let server = Self {
            url,
            files,
            _processes: [etcd, api],
        };
        eventually("it is ready", async || {
            server.run("kubectl get --raw /readyz", "").await.is_ok()
        })
        .await;
        for command in [
            "kubectl create namespace shop",
            "kubectl label namespace shop pod-security.kubernetes.io/enforce=restricted pod-security.kubernetes.io/warn=restricted",
            "kubectl create serviceaccount default",
            "kubectl create -f .local/definitions",
            "kubectl wait --for=condition=Established --timeout=80s -f .local/definitions",
        ] {
            server.run(command, "").await.unwrap();
        }
        server
    }

    /// Returns its standard output, or its standard error if it fails.
    async fn run(&self, words: &str, input: &str) -> Result<String, String> {
        let (program, arguments) = words.split_once(' ').unwrap();
        let mut command = tool(program);
        command.args(arguments.split(' ')).current_dir(repository());
        command
            .env("KUBECONFIG", self.files.path("kubeconfig"))
            .env("HOME", self.files.path(""));
        let (succeeded, process) = Process::run(&mut command, input.as_bytes()).await;
        succeeded
            .then(|| process.stdout().join("\n"))
            .ok_or(process.stderr())
    }

    async fn apply(&self, manifests: &str) -> Result<String, String> {
        self.run(
            "kubectl apply --validate=strict --warnings-as-errors -f -",
            manifests,
        )
        .await
    }

    async fn get(&self, name: &str) -> Value {
        serde_json::from_str(
            &self
                .run(&format!("kubectl get {name} -o json"), "")
                .await
                .unwrap(),
        )
        .unwrap()
    }
}

#[tokio::test]
async fn an_api_server_takes_the_chart_and_its_service_accounts_are_callers() {
    let api = ApiServer::start().await;
    for name in ["secured", "cluster"] {
        let chart = format!("{name} deploy/helm -f deploy/helm/ci/{name}-values.yaml");
        let manifests = api
            .run(&format!("helm template {chart}"), "")
            .await
            .unwrap();
        api.apply(&manifests).await.unwrap();
        // The level is enforced on pods alone, and no controller makes them here.
        let spec =
            &api.get(&format!("deployment/{name}-topicwire")).await["spec"]["template"]["spec"];
        let pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
        api.apply(&pod.to_string()).await.unwrap();
        assert_eq!(
            spec["securityContext"]["runAsUser"].is_null(),
            name == "secured"
        );
        for (right, wrong, words) in [
            ("enableServiceLinks", "enableServiceLink", "unknown field"),
            (
                "allowPrivilegeEscalation: false",
                "allowPrivilegeEscalation: true",
                "restricted",
            ),
        ] {
            let dry_run =
                "kubectl apply --dry-run=server --validate=strict --warnings-as-errors -f -";
            let refusal = api
                .run(dry_run, &manifests.replace(right, wrong))
                .await
                .unwrap_err();
            assert!(refusal.contains(words), "{refusal}");
        }
    }
    api.apply(&read_to_string(repository().join("deploy/keda/scaled-object.yaml")).unwrap())
        .await
        .unwrap();
    keeps_its_peer_secret_across_an_upgrade(&api).await;

    let stored = async |name: &str| api.get(&name.replace('/', "/cluster-topicwire")).await;
    assert_eq!(
        stored("service/").await["spec"]["ipFamilies"],
        json!(["IPv4", "IPv6"])
    );
    let rules = stored("prometheusrule/").await["spec"].to_string();
    assert_eq!(
        rules.matches(r#""expr""#).count(),
        include_str!("../../deploy/prometheus/alerts.yml")
            .matches("expr:")
            .count()
    );
    assert_eq!(
        stored("configmap/-grafana").await["data"]["topicwire.json"],
        include_str!("../../deploy/grafana/topicwire.json")
    );
    let container = &stored("deployment/").await["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(container["resources"]["limits"]["memory"], "600Mi");
    let policy = stored("configmap/").await["data"]["policy.toml"].clone();
    serves_service_accounts(&api, &container["args"], policy.as_str().unwrap()).await;
}

async fn keeps_its_peer_secret_across_an_upgrade(api: &ApiServer) {
    let mut secrets = Vec::new();
    for replicas in [2, 3] {
        let chart = "live deploy/helm -f deploy/helm/ci/cluster-values.yaml";
        api.run(
            &format!("helm upgrade --install {chart} --set replicas={replicas}"),
            "",
        )
        .await
        .unwrap();
        secrets.push(api.get("secret/live-topicwire-peers").await["data"]["peer-secret"].take());
    }
    assert!(secrets[0].is_string() && secrets[0] == secrets[1]);
}

/// Starts the binary with the pod's arguments, and with the files that a kubelet would mount.
async fn serves_service_accounts(api: &ApiServer, arguments: &Value, policy: &str) {
    let token = async |words| {
        api.run(&format!("kubectl create token {words}"), "")
            .await
            .unwrap()
    };
    api.run("kubectl create serviceaccount billing", "")
        .await
        .unwrap();
    api.files.write("token", token("default").await);
    api.files.write("policy.toml", policy);
    api.files.write("peer-secret", "s".repeat(40));
    let kafka = Kafka::shared().await;
    let mut flags = Vec::from_iter(arguments.as_array().unwrap()[1..].iter().map(|flag| {
        let flag = flag
            .as_str()
            .unwrap()
            .replace("https://kubernetes.default.svc/", &format!("{}/", api.url));
        match flag.split_once("/etc/topicwire/") {
            Some((name, path)) => {
                format!("{name}{}", api.files.path(path.split_once('/').unwrap().1))
            }
            None => flag.replace("kafka:9092", &kafka.address),
        }
    }));
    assert!(
        flags.contains(&"--listen=[::]:50051".into())
            && flags.contains(&"--memory-budget=300MiB".into())
    );
    flags.retain(|flag| !flag.contains("listen=") && !flag.starts_with("--peer="));
    let server = Server::serving(&Vec::from_iter(flags.iter().map(String::as_str))).await;
    server.ready().await;
    let call =
        async |words, token| Process::output(server.cli(words).env("TOPICWIRE_TOKEN", token)).await;
    let billing = token("billing --audience topicwire").await;
    assert!(
        call("whoami", billing.clone())
            .await
            .unwrap()
            .contains("jwt:system:serviceaccount:shop:billing")
    );
    call("can-i describe topic orders", billing).await.unwrap();
    call(
        "can-i describe topic orders",
        token("default --audience topicwire").await,
    )
    .await
    .unwrap_err();
    assert!(
        call("whoami", token("billing").await)
            .await
            .unwrap_err()
            .contains("another audience")
    );
}

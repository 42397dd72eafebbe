//! One broker with every mechanism, and an authorizer that allows nothing unasked.

use serde_json::json;
use tokio::sync::OnceCell;

use super::{
    issuer::{AUDIENCE, ISSUER, SigningKey},
    pki::{Folder, Holder},
};
use crate::support::*;

/// With what a JAAS entry has to escape.
pub const PASSWORD: &str = r#"pa ss="w0rd;"#;
pub const PLAIN_PASSWORD: &str = "plain-s3cret";
/// The password of Event Hubs' user.
pub const CONNECTION_STRING: &str =
    "Endpoint=sb://shop.example/;SharedAccessKeyName=listen;SharedAccessKey=s3cret/+=";

pub struct Secured {
    pub kafka: Kafka,
    pub authority: Holder,
    pub key: SigningKey,
    /// Where a client certificate is required.
    pub mtls: String,
    pub sasl: String,
    /// Where MSK's tokens are taken.
    pub iam: String,
    /// Where the broker's certificate is from `intermediate`.
    pub delegated: String,
    pub intermediate: Holder,
    /// A name that the broker's certificate has only as a wildcard that OpenSSL does not take.
    pub wildcard: String,
    /// Where SCRAM is spoken without TLS.
    pub clear: String,
    pub ca_file: String,
    _files: Folder,
}

impl Secured {
    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<Secured> = OnceCell::const_new();
        SHARED.get_or_init(Self::start).await
    }

    async fn start() -> Self {
        let files = Folder::new();
        let authority = Holder::authority();
        let intermediate = authority.intermediate();
        let chain = intermediate.issue("broker").bundle() + &intermediate.pem();
        let key = SigningKey::new();
        let ca_file = files.write("ca.pem", authority.pem());
        let jwks = format!("file://{}", files.write("jwks.json", key.jwks()));
        let security = "org.apache.kafka.common.security";
        let scram = format!("sasl.jaas.config={security}.scram.ScramLoginModule required;");
        let settings = [
            AUTHORIZER[0],
            "super.users=User:ANONYMOUS;User:$ConnectionString;User:APIKEY;User:iam",
            "ssl.keystore.type=PEM",
            &format!(
                "ssl.keystore.location={}",
                files.write("broker.pem", authority.issue("broker").bundle())
            ),
            "ssl.truststore.type=PEM",
            &format!("ssl.truststore.location={ca_file}"),
            "ssl.principal.mapping.rules=RULE:^CN=(.*)$/$1/",
            "listener.name.mtls.ssl.client.auth=required",
            "sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
            // So that a connection lasts no longer than its token.
            "listener.name.sasl.oauthbearer.connections.max.reauth.ms=600000",
            &format!(
                "listener.name.sasl.plain.sasl.jaas.config={security}.plain.PlainLoginModule required user_plain=\"{PLAIN_PASSWORD}\" \
                 user_APIKEY=\"{PLAIN_PASSWORD}\" user_$ConnectionString=\"{CONNECTION_STRING}\";"
            ),
            &format!("listener.name.sasl.scram-sha-256.{scram}"),
            &format!("listener.name.sasl.scram-sha-512.{scram}"),
            &format!(
                "listener.name.sasl.oauthbearer.sasl.jaas.config={security}.oauthbearer.OAuthBearerLoginModule required;"
            ),
            &format!(
                "listener.name.sasl.oauthbearer.sasl.server.callback.handler.class={security}.oauthbearer.OAuthBearerValidatorCallbackHandler"
            ),
            &format!("sasl.oauthbearer.jwks.endpoint.url={jwks}"),
            &format!("sasl.oauthbearer.expected.audience={AUDIENCE}"),
            &format!("sasl.oauthbearer.expected.issuer={ISSUER}"),
            "sasl.oauthbearer.clock.skew.seconds=1",
            &format!(
                "listener.name.delegated.ssl.keystore.location={}",
                files.write("chain.pem", chain)
            ),
            &format!(
                "listener.name.wildcard.ssl.keystore.location={}",
                files.write("wildcard.pem", authority.issue("0*f.0.0.1").bundle())
            ),
            "listener.name.clear.sasl.enabled.mechanisms=SCRAM-SHA-256",
            &format!("listener.name.clear.scram-sha-256.{scram}"),
            "listener.name.iam.sasl.enabled.mechanisms=OAUTHBEARER",
            "listener.name.iam.oauthbearer.connections.max.reauth.ms=600000",
            "listener.name.iam.oauthbearer.sasl.server.callback.handler.class=IamValidator",
            &format!(
                "listener.name.iam.oauthbearer.sasl.jaas.config={security}.oauthbearer.OAuthBearerLoginModule required;"
            ),
        ];
        let mut kafka = Kafka::stopped(&settings).await;
        let [mtls, sasl, iam, delegated, clear, bound] =
            [(); 6].map(|()| format!("127.0.0.1:{}", free_port()));
        let node = &mut kafka.nodes[0];
        node.listen("MTLS", "SSL", &mtls, &mtls);
        node.listen("SASL", "SASL_SSL", &sasl, &sasl);
        node.listen("IAM", "SASL_SSL", &iam, &iam);
        node.listen("DELEGATED", "SSL", &delegated, &delegated);
        node.listen("CLEAR", "SASL_PLAINTEXT", &clear, &clear);
        // The resolver reads this as the loopback address, and TLS takes it for a host name.
        let wildcard = bound.replace("127.", "0x7f.");
        node.listen("WILDCARD", "SSL", &bound, &wildcard);
        node.java_options += &format!(" -Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={jwks}");
        kafka.resume().await;
        Self {
            kafka,
            authority,
            key,
            mtls,
            sasl,
            iam,
            delegated,
            intermediate,
            wildcard,
            clear,
            ca_file,
            _files: files,
        }
    }

    /// A name that ends with a star is a prefix.
    pub async fn allow(&self, user: &str, operation: &str, kind: &str, name: &str) {
        let request = json!({"op": "allow", "user": user, "operation": operation, "type": kind, "name": name});
        self.kafka.ask(request).await;
    }

    /// The ACLs that the manual lists, on the names that begin with the user's.
    pub async fn allow_as_documented(&self, user: &str) {
        let manual = include_str!("../../../docs/kafka.md");
        let rows = manual
            .split_once("## ACLs")
            .unwrap()
            .1
            .lines()
            .filter(|line| line.starts_with("| "));
        let mut count = 0;
        for row in rows.skip(1) {
            let [_, _, operation, resource, _] = Vec::from_iter(row.split('|').map(str::trim))[..]
            else {
                panic!("{row}");
            };
            let (kind, name) = match resource {
                "the cluster" => ("cluster", "kafka-cluster".to_owned()),
                "`__consumer_offsets`" => ("topic", "__consumer_offsets".to_owned()),
                "topics" => ("topic", format!("{user}*")),
                "topics that begin with `__topicwire.`" => ("topic", "__topicwire.*".to_owned()),
                "groups" | "groups, by prefix" => ("group", format!("{user}*")),
                "transactional ids, by prefix" => ("transactional_id", "topicwire-*".to_owned()),
                _ => panic!("{row}"),
            };
            // The docs name operations as `kafka-acls` does, and the admin client as its enum does.
            let operation = operation.replace("Configs", "_Configs");
            self.allow(user, &operation, kind, &name).await;
            count += 1;
        }
        assert!(count > 5);
    }

    pub async fn set_password(&self, user: &str, mechanism: &str, password: &str) {
        let request =
            json!({"op": "scram", "user": user, "mechanism": mechanism, "password": password});
        self.kafka.ask(request).await;
    }

    /// A Java file, up to its mechanism.
    pub fn sasl_file(&self, mechanism: &str) -> String {
        let Self { sasl, ca_file, .. } = self;
        format!(
            "bootstrap.servers={sasl}\nsecurity.protocol=SASL_SSL\nssl.truststore.type=PEM\n\
             ssl.truststore.location={ca_file}\nsasl.mechanism={mechanism}\n"
        )
    }

    /// A Java file for mTLS, with the keys inside it on continued lines.
    pub fn mtls_file(&self, client: &Holder) -> String {
        let inline = |pem: String| pem.trim().replace('\n', " \\\n  ");
        let [ca, chain, key] = [self.authority.pem(), client.pem(), client.key_pem()].map(inline);
        format!(
            "bootstrap.servers={}\nsecurity.protocol=SSL\nssl.truststore.certificates={ca}\n\
             ssl.keystore.type=PEM\nssl.keystore.certificate.chain={chain}\nssl.keystore.key={key}\n",
            self.mtls
        )
    }
}

pub fn jaas(module: &str, user: &str, password: &str) -> String {
    let password = password.replace('"', r#"\\""#);
    format!(
        "sasl.jaas.config=org.apache.kafka.common.security.{module} required \\\n  username=\"{user}\" \\\n  password=\"{password}\";\n"
    )
}

/// It logs all that it can, so that a test can look for secrets.
pub async fn serve_from(files: &Folder, properties: &str) -> Server {
    serve_in(&[], files, properties).await
}

/// No test may ask a real metadata address.
fn offline<'a>(variables: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
    [
        &[
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("HOME", "/nonexistent"),
        ],
        variables,
    ]
    .concat()
}

pub async fn serve_in(variables: &[(&str, &str)], files: &Folder, properties: &str) -> Server {
    let file = files.write("client.properties", properties);
    Server::serving_in(
        &offline(variables),
        &[
            "--kafka-config",
            &file,
            "--log",
            "debug,ureq=trace,reqsign=trace",
            "-X",
            "debug=security,conf",
        ],
    )
    .await
}

/// `topicwire check`: its exit code, and all that it prints.
pub async fn check(properties: &str, flags: &[&str]) -> (i32, String) {
    check_in(&[], properties, flags).await
}

pub async fn check_in(
    variables: &[(&str, &str)],
    properties: &str,
    flags: &[&str],
) -> (i32, String) {
    let files = Folder::new();
    let file = files.write("client.properties", properties);
    let mut process = Process::start(
        topicwire()
            .envs(offline(variables))
            .args(["check", "--kafka-config", &file])
            .args(flags),
    );
    let code = process.exit().await.code().unwrap();
    (
        code,
        format!("{}\n{}", process.stderr(), process.stdout().join("\n")),
    )
}

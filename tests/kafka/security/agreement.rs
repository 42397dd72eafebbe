//! One table of settings, given to Java's clients and to `topicwire check`.

use futures_util::{StreamExt, stream};
use jsonwebtoken::{DecodingKey, jwk::JwkSet};
use openssl::{bn::BigNumContext, ec::PointConversionForm};
use serde_json::json;

use super::{
    cluster::{PLAIN_PASSWORD, Secured, check, jaas},
    issuer::{AUDIENCE, CLIENT_SECRET, Provider, SPACED_SECRET, SigningKey, claims},
    pki::{Folder, KEY_PASSWORD, STORE_PASSWORD},
};

const BOTH_TAKE: &[&str] = &[
    "max.poll.interval.ms=30000",
    "max.poll.interval.ms=1000",
    "max.poll.interval.ms=2147483647",
    "max.poll.interval.ms=30000\nsession.timeout.ms=45000",
    "heartbeat.interval.ms=15000",
    "reconnect.backoff.ms=5000",
    "reconnect.backoff.ms=500\nreconnect.backoff.max.ms=50",
    "retry.backoff.ms=0",
    "retry.backoff.ms=5000",
    "fetch.max.bytes=524288",
    "fetch.max.bytes=2147483647\nmax.partition.fetch.bytes=2147483647",
    "fetch.max.wait.ms=20000\nfetch.min.bytes=0",
    "connections.max.idle.ms=-1",
    "metadata.max.age.ms=9223372036854",
    "socket.connection.setup.timeout.ms=999",
    "request.required.acks=-1",
    "acks=1",
    "acks=0\nenable.idempotence=false\nretries=0\nmax.in.flight.requests.per.connection=10",
    "batch.size=0\nbuffer.memory=1048576\ncompression.type=zstd\ncompression.zstd.level=19",
    "linger.ms=60000",
    "request.timeout.ms=1200000\ndefault.api.timeout.ms=1200000\ndelivery.timeout.ms=2147483647",
    "send.buffer.bytes=-1\nreceive.buffer.bytes=-1",
    "# Saved in C:\\users\\ops\\\nclient.id=a",
    "group.id=theirs\nenable.auto.commit=true\nauto.commit.interval.ms=0\nauto.offset.reset=by_duration:PT1H",
    "group.protocol=consumer\ngroup.instance.id=a\nisolation.level=read_uncommitted\nallow.auto.create.topics=true",
    "partition.assignment.strategy=org.apache.kafka.clients.consumer.StickyAssignor",
    "partitioner.class=org.apache.kafka.clients.producer.RoundRobinPartitioner\ninterceptor.classes=",
    "group.id=connect\nkey.converter=a.B\nconfig.storage.topic=c\nconsumer.max.poll.records=1\nplugin.path=/opt",
    "client.rack=\nclient.dns.lookup=use_all_dns_ips\nmetadata.recovery.strategy=none",
    "ssl.enabled.protocols=TLSv1.2,TLSv1.3\nssl.endpoint.identification.algorithm=HTTPS\nsasl.kerberos.service.name=kafka",
    "ssl.cipher.suites=TLS_AES_256_GCM_SHA384",
];
const BOTH_REFUSE: &[&str] = &[
    "linger.ms=soon",
    "linger.ms=-1",
    "fetch.min.bytes=-1",
    "check.crcs=perhaps",
    "compression.type=brotli",
    "security.protocol=TLS",
    "bootstrap.servers=broker",
    "client.id=\\u12",
    "sasl.jaas.config=PlainLoginModule",
    "sasl.mechanism=SCRAM-SHA-1",
];

#[tokio::test]
async fn java_and_check_agree() {
    let secured = Secured::shared().await;
    let files = Folder::new();
    let plain =
        secured.sasl_file("PLAIN") + &jaas("plain.PlainLoginModule", "plain", PLAIN_PASSWORD);
    let mut table = Vec::from_iter(
        BOTH_TAKE
            .iter()
            .map(|lines| (format!("{plain}{lines}"), true)),
    );
    table.extend(
        BOTH_REFUSE
            .iter()
            .map(|lines| (format!("{plain}{lines}"), false)),
    );
    table.extend(stores(secured, &files, &plain));
    let provider = Provider::start(&secured.authority, secured.key.clone(), "app", 600);
    let (rows, allowed) = oauth(secured, &files, &provider);
    table.extend(rows);

    let judge = async |(number, (file, is_taken)): (usize, &(String, bool))| {
        let path = files.write(&format!("{number}.properties"), file);
        let java = secured
            .kafka
            .ask(json!({"op": "connect", "file": path, "allowed": allowed}));
        let (java, (code, printed)) =
            tokio::join!(java, check(file, &["--topic", "a", "--group", "a"]));
        let agree = [java == "ok", code != 1] == [*is_taken; 2] && !printed.contains("s3cret");
        (!agree).then(|| {
            format!(
                "{}\nJava: {java}\ncheck: {printed}",
                file.replace(&plain, "")
            )
        })
    };
    let verdicts = stream::iter(table.iter().enumerate())
        .map(judge)
        .buffered(4);
    let differences = Vec::from_iter(verdicts.collect::<Vec<_>>().await.into_iter().flatten());
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
}

fn stores(secured: &Secured, files: &Folder, plain: &str) -> Vec<(String, bool)> {
    let mut rows = Vec::new();
    for kind in ["JKS", "JCEKS", "PKCS12"] {
        let store = format!(
            "ssl.truststore.type={kind}\nssl.truststore.location={}",
            files.keytool(kind, &secured.authority)
        );
        for (password, is_taken) in [(STORE_PASSWORD, true), ("wrong-s3cret", false)] {
            rows.push((
                format!("{plain}{store}\nssl.truststore.password={password}"),
                is_taken,
            ));
        }
        // Only PKCS#12 encrypts its certificates.
        rows.extend((kind != "PKCS12").then(|| (format!("{plain}{store}"), true)));
    }
    let keystore = files.jks_keystore(&secured.authority.issue("app"));
    for (password, is_taken) in [(KEY_PASSWORD, true), (STORE_PASSWORD, false)] {
        let mtls = format!(
            "bootstrap.servers={}\nsecurity.protocol=SSL\nssl.keystore.location={keystore}",
            secured.mtls
        );
        rows.push((
            format!(
                "{plain}{mtls}\nssl.keystore.password={STORE_PASSWORD}\nssl.key.password={password}"
            ),
            is_taken,
        ));
    }
    let secrets = files.write("secrets", format!("password={PLAIN_PASSWORD}"));
    let provider = "config.providers=file\nconfig.providers.file.class=org.apache.kafka.common.config.provider.FileConfigProvider";
    for (key, is_taken) in [("password", true), ("absent", false)] {
        let entry = jaas(
            "plain.PlainLoginModule",
            "plain",
            &format!("${{file:{secrets}:{key}}}"),
        );
        rows.push((format!("{plain}{entry}{provider}"), is_taken));
    }
    rows
}

/// Also returns the URLs and files that Java must be allowed to use.
fn oauth(secured: &Secured, files: &Folder, provider: &Provider) -> (Vec<(String, bool)>, String) {
    let (rsa, elliptic) = (SigningKey::new(), secured.authority.issue("app"));
    let keys: JwkSet = serde_json::from_str(&rsa.jwks()).unwrap();
    let point = elliptic.key.ec_key().unwrap();
    let point = (point.public_key()).to_bytes(
        point.group(),
        PointConversionForm::UNCOMPRESSED,
        &mut BigNumContext::new().unwrap(),
    );
    provider.state.lock().unwrap().client_keys = vec![
        DecodingKey::from_jwk(&keys.keys[0]).unwrap(),
        DecodingKey::from_ec_der(&point.unwrap()),
    ];
    let url = provider.url("token");
    let token = format!(
        "file:{}",
        files.write("token", secured.key.sign(&claims("app", 600)))
    );
    let assertion = files.write("assertion", rsa.sign(&claims("app", 600)));
    let [rsa, elliptic, stranger] = [
        ("rsa", rsa.pem()),
        ("ec", elliptic.key_pem().into()),
        ("stranger", SigningKey::new().pem()),
    ]
    .map(|(name, pem)| files.write(name, pem));
    let template = files.write(
        "template",
        json!({"header": {"kid": "1"}, "payload": {"sub": "app"}}).to_string(),
    );
    let package = "org.apache.kafka.common.security.oauthbearer";
    let signed = |key| {
        format!(
            "assertion.private.key.file={key} assertion.claim.iss=app assertion.claim.aud={AUDIENCE} assertion.claim.jti.include=true"
        )
    };
    let bearer = format!("jwt.retriever.class={package}.JwtBearerJwtRetriever");
    let secret = |secret: &str| {
        format!(
            "client.credentials.client.id=app client.credentials.client.secret={}",
            secret.replace(' ', "\\u0020")
        )
    };
    let rows = [
        (secret(CLIENT_SECRET), true),
        (secret(SPACED_SECRET), false),
        (secret(SPACED_SECRET) + " header.urlencode=true", true),
        (format!("token.endpoint.url={token}"), true),
        (format!("assertion.file={assertion}"), true),
        (format!("{bearer} assertion.file={assertion}"), true),
        (format!("{} assertion.claim.sub=app", signed(&rsa)), true),
        (
            format!(
                "{bearer} {} assertion.template.file={template}",
                signed(&rsa)
            ),
            true,
        ),
        (
            format!(
                "{bearer} {} assertion.claim.sub=app assertion.algorithm=ES256",
                signed(&elliptic)
            ),
            true,
        ),
        (
            format!("{bearer} {} assertion.claim.sub=app", signed(&stranger)),
            false,
        ),
    ];
    let common = secured.sasl_file("OAUTHBEARER")
        + &format!(
            "sasl.login.callback.handler.class={package}.OAuthBearerLoginCallbackHandler\n\
             sasl.jaas.config={package}.OAuthBearerLoginModule required ssl.truststore.type=PEM ssl.truststore.location=\"{}\";\n\
             sasl.oauthbearer.token.endpoint.url={url}",
            secured.ca_file
        );
    let file = |settings: String| {
        common.clone() + &format!(" {settings}").replace(' ', "\nsasl.oauthbearer.")
    };
    let rows = rows.map(|(settings, is_taken)| (file(settings), is_taken));
    (
        rows.into(),
        [url, token, assertion, rsa, elliptic, stranger, template].join(","),
    )
}

use std::{collections::BTreeMap, io::Write};

use rdkafka::ClientConfig;

use super::*;
use crate::files::{ConfigErrors, Files};

const SCRAM: &str = r#"# A file for Java's tools
bootstrap.servers = a:1, b:2
security.protocol=sasl_ssl
sasl.mechanism: SCRAM-SHA-512
sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \
    username='zoë' \
    password="p=a\\"s s;\u00e9";
ssl.endpoint.identification.algorithm=
fetch.max.wait.ms=7
send.buffer.bytes=-1
acks=all
key.serializer=org.apache.kafka.common.serialization.StringSerializer
"#;

fn load(file: impl AsRef<[u8]>, flags: &[&str]) -> Result<Arc<KafkaConfig>, ConfigErrors> {
    let mut saved = tempfile::NamedTempFile::new().unwrap();
    saved.write_all(file.as_ref()).unwrap();
    let sources = Sources {
        schema_registry: None,
        bootstrap: None,
        file: Some(saved.path().into()),
        flags: flags.iter().map(ToString::to_string).collect(),
    };
    KafkaConfig::load(&sources, &mut Files::default())
}

fn errors(file: &str, flags: &[&str]) -> ConfigErrors {
    load(file, flags).err().unwrap()
}

#[test]
fn every_codec_and_mechanism_is_compiled_in() {
    let config = ClientConfig::new().create_native_config().unwrap();
    let features = config.get("builtin.features").unwrap();
    for feature in [
        "gzip",
        "snappy",
        "lz4",
        "zstd",
        "ssl",
        "sasl_scram",
        "sasl_oauthbearer",
    ] {
        assert!(features.split(',').any(|f| f == feature), "{features}");
    }
}

#[test]
fn a_java_file_translates_alike_however_it_was_saved() {
    let expected = [
        ("fetch.wait.max.ms", "7"),
        ("sasl.mechanism", "SCRAM-SHA-512"),
        ("sasl.password", "p=a\"s s;é"),
        ("sasl.username", "zoë"),
        ("security.protocol", "SASL_SSL"),
        ("socket.send.buffer.bytes", "0"),
        ("ssl.endpoint.identification.algorithm", "none"),
    ];
    let expected = BTreeMap::from(expected.map(|(k, v)| (k.to_owned(), v.to_owned())));
    let windows = format!("\u{feff}{}", SCRAM.replace('\n', "\r\n"));
    let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    for file in [SCRAM.as_bytes(), windows.as_bytes(), &utf16] {
        let kafka_config = load(file, &[]).unwrap();
        assert_eq!(
            (&*kafka_config.bootstrap, &kafka_config.overrides),
            ("a:1,b:2", &expected)
        );
        let [ignored] = &kafka_config.ignored[..] else {
            panic!("{:?}", kafka_config.ignored);
        };
        assert!(
            ignored.contains(":12: key.serializer is ignored"),
            "{ignored}"
        );
    }
}

#[test]
fn librdkafkas_passwords_keep_their_backslashes() {
    let file = "security.protocol=SASL_PLAINTEXT\nsasl.mechanisms=PLAIN\nsasl.username=a\nsasl.password=x\\ty";
    assert_eq!(load(file, &[]).unwrap().overrides["sasl.password"], r"x\ty");
    assert!(errors(&format!("{file}\\\n"), &[])[0].contains("ends with a backslash"));
}

#[test]
fn flags_win_over_the_file_under_any_name() {
    let flags = [
        "sasl.password=other",
        "fetch.wait.max.ms=9\nqueue.buffering.max.ms=3",
    ];
    let kafka_config = load(SCRAM, &flags).unwrap();
    assert_eq!(kafka_config.overrides["sasl.password"], "other");
    assert_eq!(kafka_config.overrides["fetch.wait.max.ms"], "9");
    assert_eq!(
        kafka_config
            .producer(super::Batching::Single)
            .get("linger.ms"),
        Some("3")
    );
}

#[test]
fn all_mistakes_are_reported_together_and_hold_no_secret() {
    let file = "enable.auto.commit=true\nlinger.ms=soon\nssl.truststore.location=/missing\n\
                sasl.jaas.config=Module password=\"hunter2\nhunter2\n";
    let flags = [
        "topic.auto.offset.reset=latest",
        "no.such.key=hunter2",
        "hunter2",
    ];
    let all = errors(file, &flags);
    for location in [
        ":1: enable.auto.commit: cannot be set",
        ":2: linger.ms: ",
        ":3: ssl.truststore.location: /missing",
        ":4: sasl.jaas.config: expected",
        "-X topic.auto.offset.reset: cannot be set",
        "-X no.such.key: ",
        "-X number 3: expected KEY=VALUE",
    ] {
        assert!(
            all.iter().any(|error| error.contains(location)),
            "{location}: {all:?}"
        );
    }
    assert!(!all.concat().contains("hunter2"), "{all:?}");
    assert!(!load("hunter2\n", &[]).unwrap().ignored[0].contains("hunter2"));
}

#[test]
fn what_is_not_supported_is_named() {
    let iam = "sasl.client.callback.handler.class=software.amazon.msk.auth.iam.IAMOAuthBearerLoginCallbackHandler";
    for (more, words) in [
        ("", "Kerberos, which is not supported"),
        ("sasl.mechanism=GSSAPI", "Kerberos is not supported"),
        ("sasl.mechanism=AWS_MSK_IAM", "MSK IAM is not supported"),
        (
            &format!("sasl.mechanism=OAUTHBEARER\n{iam}"),
            "MSK IAM is not supported",
        ),
        (
            "sasl.mechanism=OAUTHBEARER",
            "needs sasl.oauthbearer.token.endpoint.url",
        ),
        ("sasl.mechanism=PLAIN", "needs a username"),
    ] {
        let all = errors(&format!("security.protocol=SASL_SSL\n{more}"), &[]);
        assert!(all.len() == 1 && all[0].contains(words), "{more}: {all:?}");
    }
}

#[test]
fn values_that_clash_are_found_at_the_start() {
    for (line, other) in [
        ("max.poll.interval.ms=1000", "session.timeout.ms"),
        ("retries=0", "enable.idempotence"),
    ] {
        let all = errors(line, &[]);
        assert!(all[0].contains(other), "{all:?}");
    }
}

#[test]
fn a_reload_cannot_move_to_another_cluster() {
    let first = load("bootstrap.servers=a:1", &[]).unwrap();
    let settings = Settings::new(first.clone(), false);
    settings
        .replace(load("bootstrap.servers=b:1", &[]).unwrap())
        .unwrap_err();
    assert!(!first.is_replaced());
    settings
        .replace(load("bootstrap.servers=a:1", &[]).unwrap())
        .unwrap();
    assert!(first.is_replaced());
}

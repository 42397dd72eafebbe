use std::{collections::BTreeMap, io::Write, time::Duration};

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
    let no_escape = load(format!("# C:\\users\r{file}\\user \r"), &[]).unwrap();
    assert_eq!(no_escape.overrides["sasl.password"], r"x\ty\user");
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
    let file = "check.crcs=perhaps\nlinger.ms=soon\nssl.truststore.location=/missing\n\
                sasl.jaas.config=Module password=\"hunter2\nhunter2\n";
    let flags = [
        "topic.auto.offset.reset=latest",
        "no.such.key=hunter2",
        "hunter2",
    ];
    let all = errors(file, &flags);
    for location in [
        ":1: check.crcs: ",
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
    let oauth = |more| format!("sasl.mechanism=OAUTHBEARER\n{more}");
    for (more, words) in [
        ("", "Kerberos, which is not supported"),
        ("sasl.mechanism=GSSAPI", "Kerberos is not supported"),
        (
            &oauth(
                "sasl.login.callback.handler.class=com.google.cloud.hosted.kafka.auth.GcpLoginCallbackHandler",
            ),
            "GcpLoginCallbackHandler is not supported",
        ),
        (
            &oauth("sasl.jaas.config=OAuthBearerLoginModule required oauth.refresh.token=\"a\";"),
            "oauth.refresh.token is not supported",
        ),
        (
            &oauth("sasl.oauthbearer.metadata.authentication.type=azure_imds"),
            "azure_imds is not supported",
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
fn our_defaults_adapt_to_the_files_values() {
    // The session timeout, the heartbeat interval and the rebalance timeout.
    for (file, millis) in [
        ("max.poll.interval.ms=30000", [10_000, 500, 70_000]),
        ("max.poll.interval.ms=2147483647", [10_000, 500, 86_400_000]),
        ("session.timeout.ms=600000", [600_000, 500, 600_000]),
        ("heartbeat.interval.ms=15000", [45_000, 15_000, 300_000]),
        ("session.timeout.ms=900", [900, 300, 300_000]),
    ] {
        let member = load(file, &[]).unwrap().member(Duration::from_secs(10));
        let times = [
            member.session_timeout,
            member.heartbeat_interval,
            member.rebalance_timeout,
        ];
        assert_eq!(times, millis.map(Duration::from_millis), "{file}");
    }
    for (file, key, value) in [
        (
            "reconnect.backoff.ms=5000",
            "reconnect.backoff.max.ms",
            "5000",
        ),
        ("reconnect.backoff.max.ms=50", "reconnect.backoff.ms", "50"),
    ] {
        let producer = load(file, &[]).unwrap().producer(Batching::Single);
        assert_eq!(producer.get(key), Some(value), "{file}");
    }
}

#[test]
fn many_members_send_heartbeats_less_often_but_never_too_seldom() {
    let member = load("", &[]).unwrap().member(Duration::ZERO);
    let millis =
        [1, 2000, 10_000, 1 << 40].map(|count| member.heartbeat_interval_among(count).as_millis());
    assert_eq!(millis, [500, 500, 2500, 3333]);
    let errors = errors("session.timeout.ms=6000\nheartbeat.interval.ms=6000", &[]);
    assert!(
        errors[0].contains("must be below session.timeout.ms"),
        "{errors:?}"
    );
}

#[test]
fn another_programs_keys_are_named_and_weaken_nothing() {
    let file = "acks=0\nenable.idempotence=false\nretries=0\nmax.in.flight=9\ntransactional.id=a\n\
                isolation.level=read_uncommitted\ntopic.blacklist=.*\nconsumer.fetch.min.bytes=9";
    let config = load(file, &[]).unwrap();
    assert_eq!(
        config.ignored.len(),
        file.lines().count(),
        "{:?}",
        config.ignored
    );
    assert_eq!(
        Vec::from_iter(config.overrides.keys()),
        ["security.protocol"]
    );
}

#[test]
fn ignored_security_settings_never_lead_to_plaintext() {
    for file in [
        "KAFKA_SECURITY_PROTOCOL=\"SASL_SSL\"",
        "kafka.security.protocol=ssl",
        "consumer.security.protocol=SASL_SSL",
        "spring:\n  kafka:\n    security:\n      protocol: SASL_SSL",
        "sasl.jaas.config=PlainLoginModule required username=a password=b;",
        "bootstrap.servers=SASL_SSL://a:1",
    ] {
        assert!(
            errors(file, &[])[0].contains("would connect in plaintext"),
            "{file}"
        );
        load(file, &["security.protocol=PLAINTEXT"]).unwrap();
    }
}

#[test]
fn springs_settings_are_used_or_refused_as_springs() {
    let file = "spring.kafka.bootstrapServers=a:1\nspring.kafka.security.protocol=SASL_SSL\n\
                spring.kafka.properties[sasl.mechanism]=PLAIN\nspring.kafka.consumer.group-id=theirs\n\
                spring.kafka.properties.sasl.jaas.config=PlainLoginModule required username='a' password='b';";
    let config = load(file, &[]).unwrap();
    assert_eq!(
        (&*config.bootstrap, &*config.overrides["sasl.password"]),
        ("a:1", "b")
    );
    assert!(config.ignored[0].contains(":4: spring.kafka.consumer.group-id is ignored"));
    for line in [
        "spring.kafka.ssl.bundle=ours",
        "spring.kafka.consumer.security.protocol=SSL",
        "spring.kafka.bootstrap-servers=${BROKERS:a:1}",
        "spring.kafka.ssl.trust-store-location=classpath:trust.jks",
    ] {
        assert!(errors(line, &[])[0].contains("Spring"), "{line}");
    }
}

#[test]
fn providers_resolve_only_when_they_are_on_and_say_where_they_looked() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().display();
    std::fs::write(folder.path().join("secrets"), "id = from-file\n").unwrap();
    std::fs::write(folder.path().join("id"), "from-folder\n").unwrap();
    let with = |value: &str| {
        let package = "org.apache.kafka.common.config.provider";
        format!(
            "config.providers=env, file,dir,vault\nconfig.providers.env.class={package}.EnvVarConfigProvider\n\
             config.providers.env.param.allowlist.pattern=CARGO_.*\n\
             config.providers.file.class={package}.FileConfigProvider\nconfig.providers.file.param.allowed.paths={root}\n\
             config.providers.dir.class={package}.DirectoryConfigProvider\n\
             config.providers.vault.class=example.VaultProvider\nclient.id={value}"
        )
    };
    let all = format!("${{env:CARGO_PKG_NAME}}/${{file:{root}/secrets:id}}/${{dir:{root}:id}}");
    assert_eq!(
        load(with(&all), &[]).unwrap().overrides["client.id"],
        "topicwire/from-file/from-folder"
    );
    for (value, words) in [
        ("${env:CARGO_ABSENT}", "no variable CARGO_ABSENT"),
        ("${env:PATH}", "allowlist of the provider env lacks PATH"),
        (
            &format!("${{file:{root}/secrets:other}}"),
            "secrets has no key other",
        ),
        (
            &format!("${{file:{root}/../secrets:id}}"),
            "outside the allowed paths",
        ),
        ("${vault:kafka:id}", "VaultProvider is not supported"),
    ] {
        assert!(errors(&with(value), &[])[0].contains(words), "{value}");
    }
    let off = load("client.id=${env:PATH}", &[]).unwrap();
    assert!(
        off.overrides["client.id"] == "${env:PATH}" && off.ignored[0].contains("does not list env")
    );
}

#[test]
fn a_jks_store_that_is_cut_short_or_lies_about_its_counts_is_refused() {
    let header = b"\xfe\xed\xfe\xed\0\0\0\x02\xff\xff\xff\xff";
    let key_entry = b"\0\0\0\x01\0\x01a\0\0\0\0\0\0\0\0\0\0\0\x01k\xff\xff\xff\xff";
    let store = [&header[..], key_entry, &[0xff; 20]].concat();
    assert!((4..=store.len()).all(|length| jks::read(&store[..length]).is_none()));
}

#[test]
fn a_reload_cannot_move_to_another_cluster() {
    let first = load("bootstrap.servers=a:1", &[]).unwrap();
    let settings = Settings::new(first.clone(), false, None);
    settings
        .replace(load("bootstrap.servers=b:1", &[]).unwrap())
        .unwrap_err();
    assert!(!first.is_replaced());
    settings
        .replace(load("bootstrap.servers=a:1", &[]).unwrap())
        .unwrap();
    assert!(first.is_replaced());
}

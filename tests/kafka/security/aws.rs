//! MSK IAM, against credential endpoints on loopback and AWS's own signer.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    Router,
    http::{HeaderMap, StatusCode, Uri},
    routing::{any, get},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use itertools::Itertools;
use jiff::Timestamp;
use serde_json::json;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::{
    cluster::{Secured, check_in, serve_in},
    mechanisms::does_everything,
    pki::Folder,
};
use crate::support::*;

const SECRET: &str = "aws/s3cret+key";
const REGION: (&str, &str) = ("AWS_REGION", "eu-west-1");
const ROLE: &str = "arn:aws:iam::123456789012:role/consumer";

/// A container's credential endpoint, and STS. Its keys are named after `id`.
struct Aws {
    url: String,
    issued: Arc<AtomicUsize>,
    _task: AbortOnDropHandle<()>,
}

impl Aws {
    async fn start(id: &str, seconds: i64) -> Self {
        let issued = Arc::<AtomicUsize>::default();
        let (count, key) = (issued.clone(), id.to_owned());
        let container = async move |headers: HeaderMap| {
            if headers
                .get("authorization")
                .is_none_or(|token| token != "pod-s3cret")
            {
                return Err(StatusCode::UNAUTHORIZED);
            }
            count.fetch_add(1, Relaxed);
            let expires = Timestamp::from_second(Timestamp::now().as_second() + seconds).unwrap();
            let token = format!("until-{}-s3cret", expires.as_millisecond());
            Ok(json!({"AccessKeyId": key, "SecretAccessKey": SECRET, "Token": token, "Expiration": expires.to_string()}).to_string())
        };
        let key = id.to_owned();
        let sts = async move |uri: Uri, body: String| {
            let form = format!("{}&{body}", uri.query().unwrap_or_default());
            let form = HashMap::<_, _>::from_iter(form_urlencoded::parse(form.as_bytes()));
            assert_eq!(form["RoleArn"], ROLE);
            let (action, expires) = (
                &form["Action"],
                Timestamp::now() + Duration::from_secs(3600),
            );
            format!(
                "<{action}Response><{action}Result><Credentials><AccessKeyId>{key}{action}</AccessKeyId>\
                 <SecretAccessKey>{SECRET}</SecretAccessKey><SessionToken>s3cret</SessionToken>\
                 <Expiration>{expires:.0}</Expiration></Credentials></{action}Result></{action}Response>"
            )
        };
        let routes = Router::new()
            .route("/container", get(container))
            .route("/", any(sts));
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        Self {
            url: format!("http://{}", socket.local_addr().unwrap()),
            issued,
            _task: AbortOnDropHandle::new(tokio::spawn(async {
                axum::serve(socket, routes).await.unwrap()
            })),
        }
    }
}

/// In the form of AWS's own mechanism.
fn file(secured: &Secured, options: &str) -> String {
    let package = "software.amazon.msk.auth.iam";
    format!(
        "bootstrap.servers={}\nsecurity.protocol=SASL_SSL\nssl.truststore.location={}\nsasl.mechanism=AWS_MSK_IAM\n\
         sasl.jaas.config={package}.IAMLoginModule required {options};\n\
         sasl.client.callback.handler.class={package}.IAMClientCallbackHandler\n",
        secured.iam, secured.ca_file
    )
}

fn url_in(token: &str) -> String {
    String::from_utf8(URL_SAFE_NO_PAD.decode(token).unwrap()).unwrap()
}

/// Those that the broker has seen from this access key.
fn urls_of(secured: &Secured, key: &str) -> Vec<String> {
    let log = secured.kafka.nodes[0].log();
    let urls = log
        .lines()
        .filter_map(|line| line.strip_prefix("IAM token "))
        .map(url_in);
    urls.filter(|url| url.contains(&format!("Credential={key}%2F")))
        .unique()
        .collect()
}

#[tokio::test]
async fn the_token_is_that_of_awss_signer_but_for_the_user_agent() {
    let secured = Secured::shared().await;
    for session in ["", "a/session+token=="] {
        let key = unique("AKID");
        let variables = [
            REGION,
            ("AWS_ACCESS_KEY_ID", &key),
            ("AWS_SECRET_ACCESS_KEY", SECRET),
            ("AWS_SESSION_TOKEN", session),
        ];
        let variables = &variables[..4 - usize::from(session.is_empty())];
        let (code, printed) = check_in(variables, &file(secured, ""), &[]).await;
        assert_eq!(code, 0, "{printed}");
        let ours = urls_of(secured, &key).remove(0);
        let time = &ours.split_once("X-Amz-Date=").unwrap().1[..16];
        let mut signer = bash(
            r#"make -s -C tests/python && tests/python/.venv/bin/python -B tests/python/msk_signer.py "$@""#,
        );
        signer
            .envs(variables.iter().copied())
            .env("AWS_EC2_METADATA_DISABLED", "true");
        let (succeeded, signer) = Process::run(signer.args([REGION.1, time]), b"").await;
        assert!(succeeded);
        let theirs = url_in(&signer.stdout()[0]);
        let [ours, theirs] = [&ours, &theirs].map(|url| url.split_once("&User-Agent=").unwrap().0);
        assert_eq!(ours, theirs);
    }
}

#[tokio::test]
async fn it_is_renewed_during_a_session_with_no_rebalance() {
    let secured = Secured::shared().await;
    let (files, key) = (Folder::new(), unique("AKID"));
    let aws = Aws::start(&key, 8).await;
    let variables = [
        REGION,
        (
            "AWS_CONTAINER_CREDENTIALS_FULL_URI",
            &format!("{}/container", aws.url),
        ),
        (
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
            &files.write("pod-token", "pod-s3cret"),
        ),
    ];
    let handler = "software.amazon.msk.auth.iam.IAMOAuthBearerLoginCallbackHandler";
    let file = file(secured, "")
        + &format!(
            "sasl.mechanism=OAUTHBEARER\nsasl.login.callback.handler.class={handler}\nsasl.client.callback.handler.class={handler}\n\
             sasl.jaas.config=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required;"
        );
    let server = serve_in(&variables, &files, &file).await;
    let topic = unique("iam");
    secured.kafka.create(&topic, 1).await;
    let worker = server.worker(of_topic(&topic).in_group(&topic)).await;
    let count = aws.issued.load(Relaxed);
    let shown = does_everything(secured, &server, "iam").await;
    eventually("every token so far has expired", async || {
        aws.issued.load(Relaxed) >= count + 3
    })
    .await;
    server
        .produce(&topic, vec![v1::NewRecord::default()])
        .await
        .unwrap();
    let history = worker.receives(1).await;
    assert_eq!(
        (history.assigned().len(), history.revocations()),
        (1, vec![])
    );
    worker.close().await;
    assert_eq!(secured.kafka.offsets(&topic).await, [1]);
    let urls = urls_of(secured, &key);
    assert!(urls.len() >= 3 && !shown.contains("s3cret"));
    assert!(
        !urls
            .iter()
            .any(|url| shown.contains(&URL_SAFE_NO_PAD.encode(url)))
    );
}

#[tokio::test]
async fn each_link_of_the_chain_gives_credentials() {
    let secured = Secured::shared().await;
    let (files, key) = (Folder::new(), unique("AKID"));
    let aws = Aws::start(&key, 3600).await;
    let printed =
        json!({"Version": 1, "AccessKeyId": format!("{key}Process"), "SecretAccessKey": SECRET});
    let config = format!(
        "[profile tool]\ncredential_process = /bin/cat {}",
        files.write("printed", printed.to_string())
    );
    let profiles = format!(
        "[default]\naws_access_key_id = {key}Default\naws_secret_access_key = {SECRET}\n\
         [named]\naws_access_key_id = {key}Named\naws_secret_access_key = {SECRET}"
    );
    let common = [
        REGION,
        ("AWS_ENDPOINT_URL_STS", &aws.url),
        ("AWS_CONFIG_FILE", &files.write("config", config)),
        (
            "AWS_SHARED_CREDENTIALS_FILE",
            &files.write("credentials", profiles),
        ),
    ];
    let web_identity = [
        ("AWS_ROLE_ARN", ROLE),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", &files.write("jwt", "a.b.c")),
    ];
    for (suffix, variables, options) in [
        ("Default", &[][..], ""),
        ("Named", &web_identity, "awsProfileName=\"named\""),
        ("Process", &[("AWS_PROFILE", "tool")], ""),
        ("AssumeRoleWithWebIdentity", &web_identity, ""),
        (
            "AssumeRole",
            &[],
            &format!("awsRoleArn=\"{ROLE}\" awsStsRegion=\"eu-west-1\""),
        ),
    ] {
        let (code, printed) =
            check_in(&[&common, variables].concat(), &file(secured, options), &[]).await;
        assert!(
            code == 0 && !urls_of(secured, &format!("{key}{suffix}")).is_empty(),
            "{suffix}: {printed}"
        );
    }
}

#[tokio::test]
async fn missing_and_expired_credentials_say_where_it_looked() {
    let secured = Secured::shared().await;
    let aws = Aws::start("AKID", -60).await;
    let url = format!("{}/container", aws.url);
    let container = |token| {
        vec![
            REGION,
            ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &*url),
            ("AWS_CONTAINER_AUTHORIZATION_TOKEN", token),
        ]
    };
    let cases = [
        (vec![], "set AWS_REGION"),
        (
            vec![REGION],
            "no AWS credentials are in AWS_ACCESS_KEY_ID, AWS_WEB_IDENTITY_TOKEN_FILE, the profile \"default\"",
        ),
        (container("wrong-s3cret"), "the container's endpoint fails"),
        (
            container("pod-s3cret"),
            "the AWS credentials of the container's endpoint expired at",
        ),
    ];
    let checks = cases.iter().map(async |(variables, words)| {
        let (code, printed) = check_in(variables, &file(secured, ""), &[]).await;
        assert!(
            code == 1 && printed.contains(words) && !printed.contains("s3cret"),
            "{words}: {printed}"
        );
    });
    futures_util::future::join_all(checks).await;
}

//! Gets OAUTHBEARER tokens: one at a time, for every connection.

mod assertion;
mod endpoint;
mod msk;
mod presign;

use std::{
    collections::HashMap,
    io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        mpsc::{RecvTimeoutError, SyncSender, sync_channel},
    },
    time::Duration,
};

pub use assertion::Signer;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
pub use endpoint::{Assertion, Endpoint, Grant};
use jiff::Timestamp;
pub use msk::{MskIam, Role};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::ffi::{Token, TokenRegistry};
use crate::{backoff::Backoff, files::Files};

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(10);
/// Another program may replace a token's file at any time.
const FILE_INTERVAL: Duration = Duration::from_secs(30);
/// For a token that does not say how long it lasts.
const ASSUMED_SECONDS: i64 = 300;
const LONGEST_SECONDS: i64 = 30 * 24 * 3600;
/// librdkafka needs one. Brokers take the principal from the token.
const PRINCIPAL: &str = "topicwire";

#[derive(Clone)]
pub enum TokenSource {
    /// With SASL extensions: keys and values, in turn.
    OAuth(OAuth, Vec<String>),
    MskIam(MskIam),
}

#[derive(Clone)]
pub enum OAuth {
    Given(Secret),
    Endpoint(Box<Endpoint>),
}

/// A token or an assertion that another program has made.
#[derive(Clone)]
pub enum Secret {
    Text(String),
    /// It is read each time.
    File(PathBuf),
}

/// Its thread ends when it is dropped.
pub struct Tokens {
    pub registry: Arc<TokenRegistry>,
    failure: Arc<Mutex<Option<String>>>,
    _keep_going: SyncSender<()>,
}

impl Tokens {
    pub fn start(source: TokenSource) -> io::Result<Self> {
        let (keep_going, stop) = sync_channel(0);
        let tokens = Self {
            registry: Arc::default(),
            failure: Arc::default(),
            _keep_going: keep_going,
        };
        let registry = tokens.registry.clone();
        let failure = tokens.failure.clone();
        let refresh = async move || {
            let mut backoff = Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
            loop {
                let outcome = source.fetch().await.and_then(|(token, life)| {
                    (registry.distribute(token).map(|()| life)).map_err(|error| error.message)
                });
                let before = std::mem::replace(&mut *failure.lock(), outcome.clone().err());
                let pause = match outcome {
                    // librdkafka authenticates again at nine tenths of a token's life.
                    Ok(life) => {
                        backoff.reset();
                        source.renews_after(life)
                    }
                    Err(cause) => {
                        if before.as_ref() != Some(&cause) {
                            tracing::warn!(cause, "no new OAuth token for Kafka");
                        }
                        backoff.next_delay()
                    }
                };
                if stop.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
            }
        };
        crate::background::spawn_thread("kafka-oauth", refresh)?;
        Ok(tokens)
    }

    /// Why the last attempt gave no token, if it failed.
    pub fn failure(&self) -> Option<String> {
        self.failure.lock().clone()
    }
}

/// The unsigned token that a broker in development takes. `options` are those of librdkafka's
/// `sasl.oauthbearer.config`.
pub fn unsecured_token(options: &str) -> Token {
    let options = HashMap::<_, _>::from_iter(
        options
            .split(' ')
            .filter_map(|option| option.split_once('=')),
    );
    let option = |key, default| options.get(key).copied().unwrap_or(default);
    let now = Timestamp::now().as_second();
    let expires = now.saturating_add(option("lifeSeconds", "").parse().unwrap_or(3600));
    let mut claims = json!({"iat": now, "exp": expires});
    claims[option("principalClaimName", "sub")] = option("principal", "").into();
    if let Some(scope) = options.get("scope") {
        claims[option("scopeClaimName", "scope")] = scope.split(',').collect();
    }
    let [header, claims] =
        [json!({"alg": "none"}), claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string()));
    let extensions = options
        .iter()
        .filter_map(|(key, &value)| Some([key.strip_prefix("extension_")?, value]));
    Token {
        value: format!("{header}.{claims}."),
        expires_ms: expires.saturating_mul(1000),
        principal: option("principal", "").into(),
        extensions: extensions.flatten().map(Into::into).collect(),
    }
}

impl TokenSource {
    /// Returns a token, and how long it lasts. It blocks.
    async fn fetch(&self) -> Result<(Token, Duration), String> {
        let ((value, life), extensions) = match self {
            Self::OAuth(oauth, extensions) => (oauth.fetch()?, extensions.clone()),
            Self::MskIam(iam) => (iam.fetch().await?, Vec::new()),
        };
        let token = Token {
            value,
            expires_ms: Timestamp::now().as_millisecond() + life.as_millis() as i64,
            principal: PRINCIPAL.into(),
            extensions,
        };
        Ok((token, life))
    }

    fn renews_after(&self, life: Duration) -> Duration {
        match self {
            Self::OAuth(OAuth::Given(_), _) => (life * 2 / 3).min(FILE_INTERVAL),
            _ => life * 2 / 3,
        }
    }
}

impl OAuth {
    /// Returns a token, and how long it lasts. It blocks.
    pub(super) fn fetch(&self) -> Result<(String, Duration), String> {
        let (value, stated) = match self {
            Self::Given(secret) => (secret.read()?, None),
            Self::Endpoint(endpoint) => endpoint.fetch()?,
        };
        let claims =
            jsonwebtoken::dangerous::insecure_decode_claims::<Value>(&value).unwrap_or_default();
        let claimed = (claims["exp"].as_i64())
            .map(|expires| expires.saturating_sub(Timestamp::now().as_second()));
        let seconds = stated
            .into_iter()
            .chain(claimed)
            .min()
            .unwrap_or(ASSUMED_SECONDS);
        match self {
            _ if seconds > 0 => Ok((
                value,
                Duration::from_secs(seconds.min(LONGEST_SECONDS).unsigned_abs()),
            )),
            Self::Given(Secret::File(path)) => {
                Err(format!("the token in {} has expired", path.display()))
            }
            Self::Given(Secret::Text(_)) => Err("the token in sasl.jaas.config has expired".into()),
            Self::Endpoint(_) => {
                Err("the token endpoint sent an expired token; compare the clocks".into())
            }
        }
    }
}

impl Secret {
    pub fn file(path: impl AsRef<Path>) -> Self {
        Self::File(path.as_ref().into())
    }

    fn read(&self) -> Result<String, String> {
        match self {
            Self::Text(text) => Ok(text.clone()),
            Self::File(path) => match Files::default().text(path)?.trim() {
                "" => Err(format!("{} is empty", path.display())),
                text => Ok(text.to_owned()),
            },
        }
    }
}

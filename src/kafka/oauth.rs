//! Fetches OAuth tokens with client credentials: one at a time, for every connection.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc,
        mpsc::{RecvTimeoutError, SyncSender, sync_channel},
    },
    time::Duration,
};

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use ureq::Agent;

use super::ffi::{Token, TokenRegistry};
use crate::{backoff::Backoff, web};

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(10);
/// For a token that does not say how long it lasts.
const ASSUMED_SECONDS: i64 = 300;
const LONGEST_SECONDS: i64 = 30 * 24 * 3600;

#[derive(Clone)]
pub struct Client {
    pub url: String,
    pub id: String,
    pub secret: String,
    pub scope: Option<String>,
    pub audience: Option<String>,
    /// Keys and values, in turn.
    pub extensions: Vec<String>,
    /// PEM.
    pub authorities: String,
}

/// Its thread ends when it is dropped.
pub struct Tokens {
    pub registry: Arc<TokenRegistry>,
    failure: Arc<Mutex<Option<String>>>,
    _keep_going: SyncSender<()>,
}

impl Tokens {
    pub fn start(client: Client) -> io::Result<Self> {
        let (keep_going, stop) = sync_channel(0);
        let tokens = Self {
            registry: Arc::default(),
            failure: Arc::default(),
            _keep_going: keep_going,
        };
        let registry = tokens.registry.clone();
        let failure = tokens.failure.clone();
        let refresh = async move || {
            let agent = web::client(&client.authorities);
            let mut backoff = Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
            loop {
                let outcome = client.fetch(&agent).and_then(|(token, life)| {
                    registry
                        .distribute(token)
                        .map(|()| life)
                        .map_err(|error| error.message)
                });
                let before = std::mem::replace(&mut *failure.lock(), outcome.clone().err());
                let pause = match outcome {
                    // librdkafka authenticates again at nine tenths of a token's life.
                    Ok(life) => {
                        backoff.reset();
                        life * 2 / 3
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

impl Client {
    pub(super) fn fetch(&self, agent: &Agent) -> Result<(Token, Duration), String> {
        let form = [
            ("grant_type", Some("client_credentials")),
            ("scope", self.scope.as_deref()),
            ("audience", self.audience.as_deref()),
        ];
        let basic = STANDARD.encode(format!("{}:{}", self.id, self.secret));
        let unreachable = |error| format!("the token endpoint: {}", web::explain(error));
        let mut response = (agent.post(&self.url))
            .header("authorization", format!("Basic {basic}"))
            .header("accept", "application/json")
            .send_form(
                form.into_iter()
                    .filter_map(|(key, value)| Some((key, value?))),
            )
            .map_err(unreachable)?;
        // The body of a refusal is left out, since some endpoints repeat the request in it.
        match response.status().as_u16() {
            200 => {}
            status @ (400 | 401 | 403) => {
                return Err(format!(
                    "the token endpoint refused the client id, secret or scope (HTTP {status})"
                ));
            }
            status => return Err(format!("the token endpoint answered HTTP {status}")),
        }
        let body = response.body_mut().read_to_vec().map_err(unreachable)?;
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let value =
            (body["access_token"].as_str()).ok_or("the token endpoint sent no access_token")?;
        let now = Timestamp::now();
        let stated = &body["expires_in"];
        let stated = stated.as_i64().or_else(|| stated.as_str()?.parse().ok());
        let claims =
            jsonwebtoken::dangerous::insecure_decode_claims::<Value>(value).unwrap_or_default();
        let claimed = claims["exp"]
            .as_i64()
            .map(|expires| expires.saturating_sub(now.as_second()));
        let seconds = stated
            .into_iter()
            .chain(claimed)
            .min()
            .unwrap_or(ASSUMED_SECONDS);
        if seconds <= 0 {
            return Err("the token endpoint sent an expired token; compare the clocks".into());
        }
        let seconds = seconds.min(LONGEST_SECONDS);
        let token = Token {
            value: value.to_owned(),
            expires_ms: now.as_millisecond() + seconds * 1000,
            principal: self.id.clone(),
            extensions: self.extensions.clone(),
        };
        Ok((token, Duration::from_secs(seconds.unsigned_abs())))
    }
}

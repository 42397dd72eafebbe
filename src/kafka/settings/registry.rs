//! How to reach a schema registry, from the keys that Confluent's serializers read.

use std::{sync::OnceLock, time::Instant};

use base64::{Engine, engine::general_purpose::STANDARD};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use ureq::{Agent, http::Uri, tls::ClientCert};

use super::{
    properties::{Property, RawProperties},
    stores,
};
use crate::{
    files::Files,
    kafka::oauth::{Endpoint, Grant, OAuth},
    web,
};

const PREFIX: &str = "schema.registry.";

pub struct RegistryConfig {
    /// Without credentials, and without a slash at the end.
    pub urls: Vec<String>,
    fixed_headers: Vec<(&'static str, String)>,
    oauth: Option<OAuth>,
    /// With when to fetch the next.
    token: Mutex<Option<(String, Instant)>>,
    /// PEM.
    authorities: String,
    identity: Option<ClientCert>,
    agent: OnceLock<Agent>,
}

impl RegistryConfig {
    pub fn agent(&self) -> &Agent {
        (self.agent).get_or_init(|| web::client_as(&self.authorities, self.identity.clone()))
    }

    /// It blocks while it fetches a token.
    pub fn headers(&self) -> Result<Vec<(&'static str, String)>, String> {
        let mut headers = self.fixed_headers.clone();
        if let Some(client) = &self.oauth {
            let mut known = self.token.lock();
            let current = known
                .take()
                .filter(|(_, renew_at)| Instant::now() < *renew_at);
            let fetch = || {
                let (token, life) = client.fetch()?;
                Ok::<_, String>((token, Instant::now() + life * 2 / 3))
            };
            let (token, _) = known.insert(current.map_or_else(fetch, Ok)?);
            headers.push(("authorization", format!("Bearer {token}")));
        }
        Ok(headers)
    }
}

/// Takes the registry's keys, even where no registry is named.
pub fn split_off(properties: &mut RawProperties) -> RawProperties {
    properties.split_off(PREFIX, &["basic.auth.", "bearer.auth."])
}

/// `flag` is `--schema-registry`, and `kafka_oauth` how the brokers' tokens are fetched.
pub fn translate(
    flag: Option<&str>,
    kafka_oauth: Option<&OAuth>,
    properties: &mut RawProperties,
    mut own: RawProperties,
    files: &mut Files,
) -> Option<RegistryConfig> {
    let config = read(flag, kafka_oauth, properties, &mut own, files);
    for property in own.take_rest().into_values() {
        let why = match config {
            Some(_) => "the schema registry's client has no such setting, or does not need it",
            None => "no schema registry is in use",
        };
        own.ignore(&property, why);
    }
    properties.errors.append(&mut own.errors);
    properties.ignored.append(&mut own.ignored);
    config
}

fn read(
    flag: Option<&str>,
    kafka_oauth: Option<&OAuth>,
    kafka: &RawProperties,
    own: &mut RawProperties,
    files: &mut Files,
) -> Option<RegistryConfig> {
    let (urls, url_user) = match (flag, own.take_set("url")) {
        (Some(flag), in_file) => {
            in_file.inspect(|property| own.ignore(property, "--schema-registry is set"));
            let refuse = |why| own.errors.push(format!("--schema-registry: {why}"));
            urls(flag).map_err(refuse).ok()?
        }
        (None, property) => {
            let property = property?;
            (urls(&property.value).map_err(|why| own.refuse(&property, why))).ok()?
        }
    };
    stores::translate(own, files);
    let authorities = own.translated.remove("ssl.ca.pem").unwrap_or_default();
    let mut fixed_headers = vec![("accept", "application/json".to_owned())];
    for (key, header) in [
        ("bearer.auth.logical.cluster", "target-sr-cluster"),
        ("bearer.auth.identity.pool.id", "confluent-identity-pool-id"),
    ] {
        fixed_headers.extend(own.take_set(key).map(|property| (header, property.value)));
    }
    let mut oauth = None;
    let source = own.take_set("bearer.auth.credentials.source");
    let authorization = match source.as_ref().map(|source| (source, &*source.value)) {
        None => {
            let token = own.take_set("bearer.auth.token");
            let bearer = token.map(|token| format!("Bearer {}", token.value));
            bearer.or_else(|| basic(kafka, own, url_user))
        }
        Some((source, "STATIC_TOKEN")) => {
            needed(own, source, "bearer.auth.token").map(|token| format!("Bearer {token}"))
        }
        Some((source, "OAUTHBEARER")) => {
            oauth = oauth_client(own, source, &authorities);
            None
        }
        Some((_, "SASL_OAUTHBEARER_INHERIT")) if kafka_oauth.is_some() => {
            oauth = kafka_oauth.cloned();
            None
        }
        Some((source, _)) => {
            let why = "expected STATIC_TOKEN, OAUTHBEARER or, where Kafka is reached with OAuth, \
                       SASL_OAUTHBEARER_INHERIT";
            own.refuse(source, why);
            None
        }
    };
    fixed_headers.extend(authorization.map(|value| ("authorization", value)));
    Some(RegistryConfig {
        identity: identity(own),
        urls,
        fixed_headers,
        oauth,
        token: Mutex::default(),
        authorities,
        agent: OnceLock::new(),
    })
}

/// Also returns the `USER:PASSWORD` that one of them had.
fn urls(list: &str) -> Result<(Vec<String>, Option<String>), &'static str> {
    let mut user = None;
    let mut tidy = |text: &str| {
        let url = text.trim().parse::<Uri>().ok()?;
        let scheme = (url.scheme_str()).filter(|scheme| matches!(*scheme, "http" | "https"))?;
        let mut host = url.authority()?.as_str();
        if let Some((given, rest)) = host.rsplit_once('@') {
            user = Some(percent_decode_str(given).decode_utf8_lossy().into_owned());
            host = rest;
        }
        Some(format!(
            "{scheme}://{host}{}",
            url.path().trim_end_matches('/')
        ))
    };
    let urls = list.split(',').map(&mut tidy).collect::<Option<_>>();
    Ok((
        urls.ok_or("expected an https or http URL, or several separated by commas")?,
        user,
    ))
}

fn needed(own: &mut RawProperties, source: &Property, key: &str) -> Option<String> {
    let property = own.take_set(key);
    if property.is_none() {
        own.refuse(source, format!("it needs {key}"));
    }
    Some(property?.value)
}

fn basic(
    kafka: &RawProperties,
    own: &mut RawProperties,
    url_user: Option<String>,
) -> Option<String> {
    let key = "basic.auth.user.info";
    let user = match own.take_set("basic.auth.credentials.source") {
        None => own
            .take_set(key)
            .map(|property| property.value)
            .or(url_user),
        Some(source) => match &*source.value {
            "URL" => url_user,
            "USER_INFO" => needed(own, &source, key),
            "SASL_INHERIT" if kafka.translated.contains_key("sasl.password") => {
                let part = |key| kafka.translated.get(key);
                Some(format!(
                    "{}:{}",
                    part("sasl.username")?,
                    part("sasl.password")?
                ))
            }
            _ => {
                let why = "expected URL, USER_INFO or, where Kafka is reached with a password, \
                           SASL_INHERIT";
                own.refuse(&source, why);
                None
            }
        },
    };
    Some(format!("Basic {}", STANDARD.encode(user?)))
}

fn oauth_client(own: &mut RawProperties, source: &Property, authorities: &str) -> Option<OAuth> {
    let [url, id, secret] = ["issuer.endpoint.url", "client.id", "client.secret"]
        .map(|key| needed(own, source, &format!("bearer.auth.{key}")));
    Some(OAuth::Endpoint(Box::new(Endpoint {
        scope: own.take_set("bearer.auth.scope").map(|scope| scope.value),
        url: url?,
        grant: Grant::ClientSecret {
            id: id?,
            secret: secret?,
        },
        audience: None,
        authorities: authorities.to_owned(),
    })))
}

fn identity(own: &mut RawProperties) -> Option<ClientCert> {
    let password = own
        .take_set("ssl.key.password")
        .map(|property| property.value);
    let chain = own.translated.remove("ssl.certificate.pem")?;
    let key = own.translated.remove("ssl.key.pem").unwrap_or_default();
    let refuse = |why| own.errors.push(format!("{PREFIX}ssl.keystore: {why}"));
    (web::identity(&chain, &key, &password.unwrap_or_default()).map_err(refuse)).ok()
}

//! Reads OAUTHBEARER's settings, as Kafka's, Strimzi's and librdkafka's clients name them.

use std::path::Path;

use jsonwebtoken::{Algorithm, EncodingKey};
use openssl::pkey::PKey;
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

use super::{
    jaas::{Jaas, simple_name},
    properties::{Property, RawProperties},
    stores,
};
use crate::{
    files::Files,
    kafka::oauth::{Assertion, Endpoint, Grant, OAuth, Secret, Signer, TokenSource},
};

const PREFIX: &str = "sasl.oauthbearer.";
const UNSECURED: &str = "enable.sasl.oauthbearer.unsecure.jwt";
const HANDLERS: [&str; 2] = [
    "OAuthBearerLoginCallbackHandler",
    "JaasClientOauthLoginCallbackHandler",
];

struct OauthProperties<'a> {
    properties: &'a mut RawProperties,
    files: &'a mut Files,
    jaas: &'a mut Jaas,
}

/// Returns no source for the unsigned tokens of a broker in development.
pub fn translate(
    properties: &mut RawProperties,
    files: &mut Files,
    jaas: &mut Jaas,
) -> Result<Option<TokenSource>, String> {
    if let Some(principal) = jaas.take(&["unsecuredLoginStringClaim_sub"]) {
        properties.set(UNSECURED, "true");
        properties.set("sasl.oauthbearer.config", format!("principal={principal}"));
        return Ok(None);
    } else if properties.value(UNSECURED) == Some("true") {
        return Ok(None);
    }
    let mut reader = OauthProperties {
        properties,
        files,
        jaas,
    };
    let oauth = reader.oauth()?;
    let listed = reader.take("extensions", &[]).unwrap_or_default();
    let listed = listed.split(',').filter_map(|pair| pair.split_once('='));
    let options = jaas.take_under(&["extension_", "oauth.sasl.extension."]);
    let pairs = listed.chain(options.iter().map(|(key, value)| (&**key, &**value)));
    let extensions = pairs.flat_map(|(key, value)| [key, value]);
    Ok(Some(TokenSource::OAuth(
        oauth,
        extensions.map(|text| text.trim().into()).collect(),
    )))
}

impl OauthProperties<'_> {
    /// From a setting of its own, or else from a JAAS option.
    fn take(&mut self, key: &str, options: &[&str]) -> Option<String> {
        let option = self.jaas.take(options);
        let property = self.properties.take_set(&format!("{PREFIX}{key}"));
        property.map(|property| property.value).or(option)
    }

    fn is_on(&mut self, key: &str) -> bool {
        (self.take(key, &[])).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    /// Strimzi's option, or the file that it names.
    fn given(&mut self, option: &str) -> Option<Secret> {
        let file = self
            .jaas
            .take(&[&format!("{option}.location")])
            .map(Secret::file);
        file.or(self.jaas.take(&[option]).map(Secret::Text))
    }

    fn oauth(&mut self) -> Result<OAuth, String> {
        let handler = self
            .properties
            .take_set("sasl.login.callback.handler.class");
        self.take("method", &[]);
        if let Some(token) = self.given("oauth.access.token") {
            return Ok(OAuth::Given(token));
        }
        for option in [
            "oauth.refresh.token",
            "oauth.refresh.token.location",
            "oauth.password.grant.username",
        ] {
            if self.jaas.options.contains_key(option) {
                return Err(format!("the grant of {option} is not supported"));
            }
        }
        if let Some(kind) =
            (self.take("metadata.authentication.type", &[])).filter(|kind| kind != "none")
        {
            return Err(format!(
                "the metadata authentication {kind} is not supported"
            ));
        }
        let Some(url) = self.take("token.endpoint.url", &["oauth.token.endpoint.uri"]) else {
            return Err(
                match handler.as_ref().map(|handler| simple_name(&handler.value)) {
                    Some(name) if !HANDLERS.contains(&name) => format!(
                        "the login handler {name} is not supported; set {PREFIX}token.endpoint.url to \
                     a token endpoint, or to a file: URL of a token that another program renews"
                    ),
                    _ => format!(
                        "it needs {PREFIX}token.endpoint.url, or the same in sasl.jaas.config"
                    ),
                },
            );
        };
        let retriever = self.take("jwt.retriever.class", &[]);
        let grant_type = self.take("grant.type", &[]);
        let is_jwt_bearer = match (retriever.as_deref().map(simple_name), grant_type.as_deref()) {
            (Some("JwtBearerJwtRetriever"), _) | (_, Some(Grant::JWT_BEARER)) => true,
            (_, Some(other)) if other != "client_credentials" => {
                return Err(format!("the grant type {other} is not supported"));
            }
            (
                None
                | Some("DefaultJwtRetriever" | "ClientCredentialsJwtRetriever" | "FileJwtRetriever"),
                _,
            ) => false,
            (Some(other), _) => return Err(format!("the retriever {other} is not supported")),
        };
        if let Some(path) = url.strip_prefix("file://").or(url.strip_prefix("file:")) {
            return Ok(OAuth::Given(Secret::file(
                &*percent_decode_str(path).decode_utf8_lossy(),
            )));
        } else if !url.starts_with("https://") && !url.starts_with("http://") {
            return Err("the token endpoint must be an https, http or file URL".into());
        }
        Ok(OAuth::Endpoint(Box::new(Endpoint {
            url,
            grant: self.grant(is_jwt_bearer)?,
            scope: self.take("scope", &["scope", "oauth.scope"]),
            audience: self.jaas.take(&["oauth.audience"]),
            authorities: self.authorities(),
        })))
    }

    fn grant(&mut self, is_jwt_bearer: bool) -> Result<Grant, String> {
        let id = self.take("client.id", &["clientId", "oauth.client.id"]);
        let secret = self.take("client.secret", &["clientSecret", "oauth.client.secret"]);
        let is_encoded = self.is_on("header.urlencode");
        let needs = |key| format!("it needs {PREFIX}{key}, or the same in sasl.jaas.config");
        match (self.assertion()?, is_jwt_bearer) {
            (Some(assertion), true) => Ok(Grant::JwtBearer(assertion)),
            (Some(assertion), false) => Ok(Grant::ClientAssertion { id, assertion }),
            (None, true) => Err(format!(
                "jwt-bearer needs {PREFIX}assertion.file or {PREFIX}assertion.private.key.file"
            )),
            (None, false) => {
                let encode = |text: String| match is_encoded {
                    true => form_urlencoded::byte_serialize(text.as_bytes()).collect(),
                    false => text,
                };
                Ok(Grant::ClientSecret {
                    id: encode(id.ok_or_else(|| needs("client.id"))?),
                    secret: encode(secret.ok_or_else(|| needs("client.secret"))?),
                })
            }
        }
    }

    fn assertion(&mut self) -> Result<Option<Assertion>, String> {
        let file = self.take("assertion.file", &[]).map(Secret::file);
        if let Some(given) = file.or(self.given("oauth.client.assertion")) {
            return Ok(Some(Assertion::Given(given)));
        }
        let pem = match self.take("assertion.private.key.file", &[]) {
            Some(path) => Some(self.files.text(Path::new(&path))?),
            None => self.take("assertion.private.key.pem", &[]),
        };
        pem.map(|pem| self.signer(&pem).map(Assertion::Signed))
            .transpose()
    }

    fn signer(&mut self, pem: &str) -> Result<Signer, String> {
        let passphrase = self
            .take("assertion.private.key.passphrase", &[])
            .unwrap_or_default();
        let key = PKey::private_key_from_pem_passphrase(pem.as_bytes(), passphrase.as_bytes())
            .map_err(|_| format!("the assertion has no private key, or {PREFIX}assertion.private.key.passphrase does not open it"))?;
        let name = (self.take("assertion.algorithm", &[]))
            .map_or("RS256".into(), |name| name.to_uppercase());
        let (algorithm, key) = match &*name {
            "RS256" => (
                Algorithm::RS256,
                (key.rsa().and_then(|rsa| rsa.private_key_to_der()))
                    .map(|der| EncodingKey::from_rsa_der(&der)),
            ),
            "ES256" => (
                Algorithm::ES256,
                (key.ec_key().and(key.private_key_to_pkcs8()))
                    .map(|der| EncodingKey::from_ec_der(&der)),
            ),
            _ => {
                return Err(format!(
                    "{PREFIX}assertion.algorithm must be RS256 or ES256"
                ));
            }
        };
        let mut claims = Map::new();
        for claim in ["aud", "iss", "sub"] {
            let value = self.take(&format!("assertion.claim.{claim}"), &[]);
            claims.extend(value.map(|value| (claim.into(), value.into())));
        }
        let mut header = Map::new();
        if let Some(path) = (self.take("assertion.template.file", &[]))
            .or(self.take("assertion.jwt.template.file", &[]))
        {
            let template = serde_json::from_str::<Value>(&self.files.text(Path::new(&path))?);
            let template = template.map_err(|error| format!("{path} is not JSON: {error}"))?;
            let part = |name: &str| template[name].as_object().cloned().unwrap_or_default();
            header = part("header");
            claims.extend(part("payload"));
        }
        let mut seconds = |claim: &str, default| {
            let key = format!("assertion.claim.{claim}.seconds");
            (self.take(&key, &[])).map_or(Ok(default), |text| {
                text.parse()
                    .map_err(|_| format!("{PREFIX}{key} is not a number"))
            })
        };
        Ok(Signer {
            seconds_before: seconds("nbf", 60)?,
            seconds_after: seconds("exp", 300)?,
            has_unique_id: self.is_on("assertion.claim.jti.include"),
            key: key.map_err(|_| format!("the assertion's key is not one for {name}"))?,
            algorithm,
            header,
            claims,
        })
    }

    /// Beside the system's, the token endpoint may have the brokers' CAs, or its own.
    fn authorities(&mut self) -> String {
        let properties = &mut *self.properties;
        let mut all = Vec::from_iter(properties.translated.get("ssl.ca.pem").cloned());
        all.extend(
            properties
                .take("https.ca.pem")
                .map(|property| property.value),
        );
        let is_file = |property: &Property| property.value != "probe";
        if let Some(property) = properties.take_set("https.ca.location").filter(is_file) {
            match self.files.text(Path::new(&property.value)) {
                Ok(text) => all.push(text),
                Err(why) => properties.refuse(&property, why),
            }
        }
        let mut own = RawProperties::default();
        for (name, value) in self
            .jaas
            .take_under(&["oauth.ssl.truststore.", "ssl.truststore."])
        {
            own.add(
                &format!("ssl.truststore.{name}"),
                &value,
                Some("sasl.jaas.config".into()),
            );
        }
        stores::translate(&mut own, self.files);
        all.extend(own.translated.remove("ssl.ca.pem"));
        properties.errors.append(&mut own.errors);
        all.join("\n")
    }
}

//! Asks an OAuth token endpoint for a token (RFC 6749 and RFC 7523).

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value;

use super::{Secret, Signer};
use crate::web;

#[derive(Clone)]
pub struct Endpoint {
    pub url: String,
    pub grant: Grant,
    pub scope: Option<String>,
    pub audience: Option<String>,
    /// PEM.
    pub authorities: String,
}

#[derive(Clone)]
pub enum Grant {
    /// Each as it goes into the header.
    ClientSecret {
        id: String,
        secret: String,
    },
    ClientAssertion {
        id: Option<String>,
        assertion: Assertion,
    },
    JwtBearer(Assertion),
}

#[derive(Clone)]
pub enum Assertion {
    Given(Secret),
    Signed(Signer),
}

impl Assertion {
    fn make(&self) -> Result<String, String> {
        match self {
            Self::Given(secret) => secret.read(),
            Self::Signed(signer) => signer.sign(),
        }
    }
}

impl Endpoint {
    /// Returns the token, and the seconds that the endpoint gives it.
    pub(super) fn fetch(&self) -> Result<(String, Option<i64>), String> {
        let mut request =
            (web::client(&self.authorities).post(&self.url)).header("accept", "application/json");
        let mut form = vec![
            ("scope", self.scope.clone()),
            ("audience", self.audience.clone()),
        ];
        let (grant, proof) = match &self.grant {
            Grant::ClientSecret { id, secret } => {
                let basic = STANDARD.encode(format!("{id}:{secret}"));
                request = request.header("authorization", format!("Basic {basic}"));
                ("client_credentials", "secret")
            }
            Grant::ClientAssertion { id, assertion } => {
                let kind = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";
                form.extend([
                    ("client_id", id.clone()),
                    ("client_assertion_type", Some(kind.into())),
                    ("client_assertion", Some(assertion.make()?)),
                ]);
                ("client_credentials", "assertion")
            }
            Grant::JwtBearer(assertion) => {
                form.push(("assertion", Some(assertion.make()?)));
                (Grant::JWT_BEARER, "assertion")
            }
        };
        let form = form
            .into_iter()
            .filter_map(|(key, value)| Some((key, value?)));
        let unreachable = |error| format!("the token endpoint: {}", web::explain(error));
        let response = request.send_form([("grant_type", grant.into())].into_iter().chain(form));
        let mut response = response.map_err(unreachable)?;
        // The body of a refusal is left out, since some endpoints repeat the request in it.
        match response.status().as_u16() {
            200 => {}
            status @ (400 | 401 | 403) => {
                return Err(format!(
                    "the token endpoint refused the client id, {proof} or scope (HTTP {status})"
                ));
            }
            status => return Err(format!("the token endpoint answered HTTP {status}")),
        }
        let body = response.body_mut().read_to_vec().map_err(unreachable)?;
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let token = body["access_token"].as_str().or(body["id_token"].as_str());
        let token = token.ok_or("the token endpoint sent no access_token")?;
        let stated = &body["expires_in"];
        Ok((
            token.into(),
            stated.as_i64().or_else(|| stated.as_str()?.parse().ok()),
        ))
    }
}

impl Grant {
    pub const JWT_BEARER: &str = "urn:ietf:params:oauth:grant-type:jwt-bearer";
}

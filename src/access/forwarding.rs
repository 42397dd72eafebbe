//! Passes a caller's identity between instances, as a short-lived JWT under their shared secret.
//!
//! The secret itself never travels, and each JWT is good for one method of the peer service alone.

use std::path::Path;

use jiff::Timestamp;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation, decode, encode};
use serde::{Deserialize, Serialize};

use super::Identity;
use crate::files::{ConfigErrors, Files};

const MIN_SECRET_BYTES: usize = 32;
/// Allows for clocks that differ.
const LIFETIME_SECONDS: i64 = 60;

/// The first signs, and any is accepted, so that one can be replaced without a gap.
pub struct PeerSecrets(Vec<String>);

#[derive(Serialize, Deserialize)]
struct Claims {
    principals: Vec<String>,
    address: String,
    aud: String,
    exp: i64,
}

impl PeerSecrets {
    pub fn load(files: &mut Files, path: &Path) -> Result<Self, ConfigErrors> {
        let text = files
            .text(path)
            .map_err(|error| vec![format!("--peer-secret {error}")])?;
        let lines = text.lines().map(str::trim);
        let secrets = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
        let secrets = Vec::from_iter(secrets.map(str::to_owned));
        if secrets.iter().map(String::len).min() < Some(MIN_SECRET_BYTES) {
            return Err(vec![format!(
                "--peer-secret {}: expected one secret on each line, of at least \
                 {MIN_SECRET_BYTES} characters; `openssl rand -hex 32` makes one",
                path.display()
            )]);
        }
        Ok(Self(secrets))
    }

    pub(super) fn sign(
        &self,
        identity: &Identity,
        address: String,
        method: &str,
    ) -> Option<String> {
        let claims = Claims {
            principals: identity.principals.clone(),
            address,
            aud: method.to_owned(),
            exp: Timestamp::now().as_second() + LIFETIME_SECONDS,
        };
        let key = EncodingKey::from_secret(self.0.first()?.as_bytes()).ok()?;
        encode(&Header::new(Algorithm::HS256), &claims, &key).ok()
    }

    /// Also returns the address that the caller has at the first instance.
    pub(super) fn verify(&self, token: &str, method: &str) -> Option<(Identity, String)> {
        let mut validation = Validation::new(Algorithm::HS256);
        validation.set_audience(&[method]);
        validation.leeway = 0;
        let verify = |secret: &String| {
            decode::<Claims>(
                token,
                &DecodingKey::from_secret(secret.as_bytes()).ok()?,
                &validation,
            )
            .ok()
        };
        let Claims {
            principals,
            address,
            exp,
            ..
        } = self.0.iter().find_map(verify)?.claims;
        Some((
            Identity {
                principals,
                expires: Some(exp),
            },
            address,
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_identity_is_believed_only_under_a_known_secret_and_for_its_method() {
        crate::crypto::init();
        let secrets =
            |names: &[&str]| PeerSecrets(names.iter().map(|name| name.repeat(32)).collect());
        let identity = Identity {
            principals: vec!["jwt:a".into(), "role:b".into()],
            expires: None,
        };
        let token = secrets(&["a", "b"])
            .sign(&identity, "here".into(), "SkipRecord")
            .unwrap();
        let (believed, address) = secrets(&["c", "a"]).verify(&token, "SkipRecord").unwrap();
        assert_eq!(
            (believed.principals, &*address),
            (identity.principals, "here")
        );
        assert!(secrets(&["b"]).verify(&token, "SkipRecord").is_none());
        assert!(secrets(&["a"]).verify(&token, "EndSession").is_none());
    }
}

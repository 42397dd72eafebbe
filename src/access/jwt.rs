//! Checks JWTs against an issuer's published keys.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jsonwebtoken::{
    AlgorithmFamily, DecodingKey, Validation, decode, decode_header,
    errors::ErrorKind,
    jwk::{AlgorithmParameters, EllipticCurve, Jwk, PublicKeyUse},
};
use serde_json::Value;

use super::Identity;

const ALGORITHMS: [&str; 9] = [
    "RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "EdDSA",
];
/// The name comes from a caller who is not yet known, and goes into the log.
const SHOWN_ALGORITHM_BYTES: usize = 32;

#[derive(Clone)]
pub struct JwtConfig {
    pub issuer: String,
    pub audience: String,
    pub name_claim: String,
    pub roles_claim: Option<String>,
}

pub struct Issuer {
    jwt_config: JwtConfig,
    /// Each with its id.
    keys: Vec<(Option<String>, DecodingKey)>,
}

pub(super) enum Refusal {
    /// The issuer may have a key that is newer than ours.
    UnknownKey,
    Expired,
    Invalid(String),
}

impl Issuer {
    /// Passes over keys that are secret, for encryption, or of a kind that it does not know.
    pub fn new(jwt_config: JwtConfig, jwks: &str) -> Result<Self, String> {
        let mut set: Value =
            serde_json::from_str(jwks).map_err(|error| format!("not JSON: {error}"))?;
        let listed = set.get_mut("keys").and_then(Value::as_array_mut);
        let listed = listed.ok_or("not a JWKS: it has no list of `keys`")?;
        let usable = |key: Value| {
            let jwk: Jwk = serde_json::from_value(key).ok()?;
            let key = DecodingKey::from_jwk(&jwk).ok()?;
            let signs = jwk
                .common
                .public_key_use
                .is_none_or(|key_use| key_use == PublicKeyUse::Signature);
            let is_p521 = matches!(
                &jwk.algorithm,
                AlgorithmParameters::EllipticCurve(point) if point.curve == EllipticCurve::P521
            );
            (signs && !is_p521 && key.family() != AlgorithmFamily::Hmac)
                .then_some((jwk.common.key_id, key))
        };
        let keys = Vec::from_iter(listed.drain(..).filter_map(usable));
        if keys.is_empty() {
            return Err("it has no RSA, P-256, P-384 or Ed25519 key for signatures".into());
        }
        Ok(Self { jwt_config, keys })
    }

    pub(super) fn identify(&self, token: &str) -> Result<Identity, Refusal> {
        if let Some(name) = algorithm(token).filter(|name| !ALGORITHMS.contains(&&**name)) {
            let name = &name[..name.floor_char_boundary(SHOWN_ALGORITHM_BYTES)];
            return Err(Refusal::Invalid(format!(
                "the JWT's algorithm is {name:?}, and only these are accepted: {}",
                ALGORITHMS.join(", ")
            )));
        }
        let header = decode_header(token)
            .map_err(|_| Refusal::Invalid("the token is neither known nor a signed JWT".into()))?;
        let mut validation = Validation::new(header.alg);
        validation.set_issuer(&[&self.jwt_config.issuer]);
        validation.set_audience(&[&self.jwt_config.audience]);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.validate_nbf = true;
        let mut refusal = Refusal::UnknownKey;
        for (id, key) in &self.keys {
            let may_be_meant = header.kid.is_none() || id.is_none() || *id == header.kid;
            if may_be_meant && key.family() == header.alg.family() {
                match decode::<Value>(token, key, &validation) {
                    Ok(token) => return self.identity(&token.claims),
                    Err(error) => match explain(error.kind()) {
                        Some(final_word) => return Err(final_word),
                        None => refusal = Refusal::Invalid("the JWT's signature is wrong".into()),
                    },
                }
            }
        }
        Err(refusal)
    }

    fn identity(&self, claims: &Value) -> Result<Identity, Refusal> {
        let JwtConfig {
            name_claim,
            roles_claim,
            ..
        } = &self.jwt_config;
        let lacks = |name: &str| Refusal::Invalid(format!("the JWT has no `{name}` claim"));
        let name = claim(claims, name_claim)
            .and_then(Value::as_str)
            .filter(|name| !name.is_empty());
        let name = name.ok_or_else(|| lacks(name_claim))?;
        let roles = match roles_claim
            .as_ref()
            .and_then(|claim_name| claim(claims, claim_name))
        {
            Some(Value::Array(roles)) => roles.iter().filter_map(Value::as_str).collect(),
            Some(Value::String(scopes)) if roles_claim.as_deref().is_some_and(is_scope) => {
                scopes.split_whitespace().collect()
            }
            Some(Value::String(role)) => vec![role.as_str()],
            _ => Vec::new(),
        };
        let roles = roles.iter().map(|role| format!("role:{role}"));
        Ok(Identity {
            principals: [format!("jwt:{name}")].into_iter().chain(roles).collect(),
            expires: Some(claims["exp"].as_f64().ok_or_else(|| lacks("exp"))? as i64),
        })
    }
}

/// The library cannot read a header whose algorithm it lacks.
fn algorithm(token: &str) -> Option<String> {
    let header = URL_SAFE_NO_PAD.decode(token.split_once('.')?.0).ok()?;
    let header: Value = serde_json::from_slice(&header).ok()?;
    header.get("alg")?.as_str().map(str::to_owned)
}

/// Only OAuth's scopes are a list in one string. Any other role may have spaces in its name.
fn is_scope(claim: &str) -> bool {
    matches!(claim, "scope" | "scp")
}

/// By its whole name, or by a path such as `realm_access.roles`.
fn claim<'a>(claims: &'a Value, name: &str) -> Option<&'a Value> {
    claims.get(name).or_else(|| {
        name.split('.')
            .try_fold(claims, |parent, part| parent.get(part))
    })
}

/// Unset if the signature failed, so that another key may do.
fn explain(error: &ErrorKind) -> Option<Refusal> {
    Some(Refusal::Invalid(match error {
        ErrorKind::ExpiredSignature => return Some(Refusal::Expired),
        ErrorKind::InvalidIssuer => "the JWT is from another issuer".into(),
        ErrorKind::InvalidAudience => "the JWT is for another audience".into(),
        ErrorKind::ImmatureSignature => "the JWT is not valid yet".into(),
        ErrorKind::MissingRequiredClaim(name) | ErrorKind::InvalidClaimFormat(name) => {
            format!("the JWT has no valid `{name}` claim")
        }
        _ => return None,
    }))
}

//! Signs the JWT by which a client proves itself to a token endpoint.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::Timestamp;
use jsonwebtoken::{Algorithm, EncodingKey};
use serde_json::{Map, Value};

#[derive(Clone)]
pub struct Signer {
    pub algorithm: Algorithm,
    pub key: EncodingKey,
    pub header: Map<String, Value>,
    pub claims: Map<String, Value>,
    pub seconds_before: u32,
    pub seconds_after: u32,
    pub has_unique_id: bool,
}

impl Signer {
    pub(super) fn sign(&self) -> Result<String, String> {
        let now = Timestamp::now().as_second();
        let mut header = Value::Object(self.header.clone());
        header["alg"] = format!("{:?}", self.algorithm).into();
        header["typ"] = "JWT".into();
        let mut claims = Value::Object(self.claims.clone());
        claims["iat"] = now.into();
        claims["nbf"] = (now - i64::from(self.seconds_before)).into();
        claims["exp"] = (now + i64::from(self.seconds_after)).into();
        if self.has_unique_id {
            claims["jti"] = uuid::Builder::from_random_bytes(fastrand::u128(..).to_be_bytes())
                .into_uuid()
                .to_string()
                .into();
        }
        let message = [header, claims]
            .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()))
            .join(".");
        let signature = jsonwebtoken::crypto::sign(message.as_bytes(), &self.key, self.algorithm);
        let signature = signature
            .map_err(|_| format!("the assertion's key cannot sign with {:?}", self.algorithm))?;
        Ok(format!("{message}.{signature}"))
    }
}

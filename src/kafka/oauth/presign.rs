//! Has reqsign presign the URL that Amazon MSK takes as a token, with OpenSSL's hashes.

use std::{collections::HashMap, time::Duration};

use openssl::{hash::MessageDigest, pkey::PKey, sha, sign::Signer};
use reqsign_aws_v4::{Credential, EMPTY_STRING_SHA256, RequestSigner};
use reqsign_core::{Context, Error, Result, SignRequest, crypto::CryptoProvider};
use ureq::http::Request;

pub const TOKEN_LIFE: Duration = Duration::from_secs(900);
/// Kafka takes the parameters in any order. This order is the one that AWS's own signers use.
const PARAMETERS: [&str; 8] = [
    "Action",
    "X-Amz-Algorithm",
    "X-Amz-Credential",
    "X-Amz-Date",
    "X-Amz-Expires",
    "X-Amz-SignedHeaders",
    "X-Amz-Security-Token",
    "X-Amz-Signature",
];

pub async fn url(region: &str, mut credentials: Credential) -> anyhow::Result<String> {
    // reqsign refuses credentials that expire before the URL does. MSK accepts them, and the caller
    // renews the token before they expire.
    credentials.expires_in = None;
    let base = format!("https://kafka.{region}.amazonaws.com/");
    let request = Request::get(format!("{base}?Action=kafka-cluster%3AConnect"));
    let (mut request, ()) = request.body(())?.into_parts();
    let context = Context::new().with_crypto(Hashes::ForMsk);
    RequestSigner::new("kafka-cluster", region)
        .sign_request(&context, &mut request, Some(&credentials), Some(TOKEN_LIFE))
        .await?;
    let signed = request.uri.query().unwrap_or_default();
    let signed = HashMap::<_, _>::from_iter(form_urlencoded::parse(signed.as_bytes()));
    let ordered = PARAMETERS.map(|name| signed.get_key_value(name));
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(ordered.into_iter().flatten())
        .append_pair(
            "User-Agent",
            concat!("topicwire/", env!("CARGO_PKG_VERSION")),
        )
        .finish();
    Ok(format!("{base}?{query}"))
}

/// OpenSSL's hashes, in the form that reqsign calls them.
#[derive(Debug, PartialEq)]
pub enum Hashes {
    Plain,
    /// The last line of a SigV4 canonical request stands for the body. When reqsign presigns, it
    /// writes S3's `UNSIGNED-PAYLOAD` there, while MSK expects the hash of an empty body. reqsign's
    /// only setting for that line adds a signed header, which a token cannot carry. So this variant
    /// replaces the line when reqsign hashes the canonical request.
    ForMsk,
}

impl CryptoProvider for Hashes {
    fn sha1(&self, input: &[u8]) -> Result<[u8; 20]> {
        Ok(sha::sha1(input))
    }

    fn sha256(&self, input: &[u8]) -> Result<[u8; 32]> {
        Ok(match input.strip_suffix(b"UNSIGNED-PAYLOAD") {
            Some(head) if *self == Self::ForMsk => {
                sha::sha256(&[head, EMPTY_STRING_SHA256.as_bytes()].concat())
            }
            _ => sha::sha256(input),
        })
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> Result<[u8; 20]> {
        hmac(MessageDigest::sha1(), key, input)
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Result<[u8; 32]> {
        hmac(MessageDigest::sha256(), key, input)
    }
}

fn hmac<const N: usize>(digest: MessageDigest, key: &[u8], input: &[u8]) -> Result<[u8; N]> {
    let mut code = [0; N];
    PKey::hmac(key)
        .and_then(|key| Signer::new(digest, &key)?.sign_oneshot(&mut code, input))
        .map_err(|error| Error::unexpected(error.to_string()))?;
    Ok(code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_to_sts_is_hashed_as_it_is() {
        let request = b"POST\n/\n\nhost:sts\n\nhost\nUNSIGNED-PAYLOAD";
        assert_eq!(Hashes::Plain.sha256(request).unwrap(), sha::sha256(request));
        assert_ne!(
            Hashes::ForMsk.sha256(request).unwrap(),
            sha::sha256(request)
        );
    }
}

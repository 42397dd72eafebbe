//! Lets `jsonwebtoken` sign and verify with OpenSSL, which librdkafka needs anyway.
//!
//! OpenSSL does all the cryptography. This file converts keys and signatures between the formats
//! of JWTs (RFC 7518) and those of OpenSSL.

use anyhow::{Context, bail, ensure};
use jsonwebtoken::{
    Algorithm, AlgorithmFamily, DecodingKey, DecodingKeyKind, EncodingKey,
    crypto::{CryptoProvider, JwtSigner, JwtVerifier, KeyUtils},
    signature,
};
use openssl::{
    bn::{BigNum, BigNumContext},
    ec::{EcGroup, EcKey, EcPoint},
    ecdsa::EcdsaSig,
    hash::MessageDigest,
    memcmp,
    nid::Nid,
    pkey::{Id, PKey, Public},
    rsa::{Padding, Rsa},
    sign::{RsaPssSaltlen, Signer, Verifier},
};

pub static PROVIDER: CryptoProvider = CryptoProvider {
    signer_factory: |&algorithm, key| Ok(Box::new(Keyed(algorithm, key.clone()))),
    verifier_factory: |&algorithm, key| Ok(Box::new(Keyed(algorithm, key.clone()))),
    // These utilities are for publishing a JWK, and the server only reads JWKs.
    key_utils: KeyUtils::new_unimplemented(),
};

struct Keyed<Key>(Algorithm, Key);

impl JwtSigner for Keyed<EncodingKey> {
    fn algorithm(&self) -> Algorithm {
        self.0
    }
}

impl signature::Signer<Vec<u8>> for Keyed<EncodingKey> {
    fn try_sign(&self, message: &[u8]) -> Result<Vec<u8>, signature::Error> {
        sign(self.0, &self.1, message).map_err(signature::Error::from_source)
    }
}

impl JwtVerifier for Keyed<DecodingKey> {
    fn algorithm(&self) -> Algorithm {
        self.0
    }
}

impl signature::Verifier<Vec<u8>> for Keyed<DecodingKey> {
    fn verify(&self, message: &[u8], signature: &Vec<u8>) -> Result<(), signature::Error> {
        match is_valid(self.0, &self.1, message, signature) {
            Ok(true) => Ok(()),
            Ok(false) | Err(_) => Err(signature::Error::new()),
        }
    }
}

/// The server signs with HS256 for its peers, and with RS256 or ES256 for a token endpoint.
fn sign(algorithm: Algorithm, key: &EncodingKey, message: &[u8]) -> anyhow::Result<Vec<u8>> {
    ensure!(key.family() == algorithm.family());
    let private = match algorithm {
        Algorithm::HS256 => PKey::hmac(key.as_bytes())?,
        Algorithm::RS256 | Algorithm::ES256 => PKey::private_key_from_der(key.as_bytes())?,
        _ => bail!("the server does not sign with {algorithm:?}"),
    };
    let signature = Signer::new(MessageDigest::sha256(), &private)?.sign_oneshot_to_vec(message)?;
    if algorithm != Algorithm::ES256 {
        return Ok(signature);
    }
    let (curve, width) = curve(algorithm)?;
    ensure!(private.ec_key()?.group().curve_name() == Some(curve));
    let pair = EcdsaSig::from_der(&signature)?;
    let [r, s] = [pair.r(), pair.s()].map(|number| number.to_vec_padded(width.into()));
    Ok([r?, s?].concat())
}

fn is_valid(
    algorithm: Algorithm,
    key: &DecodingKey,
    message: &[u8],
    signature: &[u8],
) -> anyhow::Result<bool> {
    use Algorithm::*;

    // A token chooses its own algorithm, so it could otherwise have a public key used as a secret.
    ensure!(key.family() == algorithm.family());
    if key.family() == AlgorithmFamily::Hmac {
        let secret = EncodingKey::from_secret(key.try_get_as_bytes()?)?;
        let expected = sign(algorithm, &secret, message)?;
        return Ok(expected.len() == signature.len() && memcmp::eq(&expected, signature));
    }
    let public = public_key(algorithm, key)?;
    let mut verifier = match algorithm {
        RS256 | PS256 | ES256 => Verifier::new(MessageDigest::sha256(), &public)?,
        RS384 | PS384 | ES384 => Verifier::new(MessageDigest::sha384(), &public)?,
        RS512 | PS512 => Verifier::new(MessageDigest::sha512(), &public)?,
        EdDSA => Verifier::new_without_digest(&public)?,
        _ => bail!("the server does not verify {algorithm:?}"),
    };
    if matches!(algorithm, PS256 | PS384 | PS512) {
        verifier.set_rsa_padding(Padding::PKCS1_PSS)?;
        verifier.set_rsa_pss_saltlen(RsaPssSaltlen::DIGEST_LENGTH)?;
    }
    if key.family() == AlgorithmFamily::Ec {
        return Ok(verifier.verify_oneshot(&ecdsa_der(algorithm, signature)?, message)?);
    }
    Ok(verifier.verify_oneshot(signature, message)?)
}

fn public_key(algorithm: Algorithm, key: &DecodingKey) -> anyhow::Result<PKey<Public>> {
    Ok(match key.kind() {
        DecodingKeyKind::RsaModulusExponent { n, e } => {
            Rsa::from_public_components(BigNum::from_slice(n)?, BigNum::from_slice(e)?)?
                .try_into()?
        }
        DecodingKeyKind::SecretOrDer(bytes) if algorithm == Algorithm::EdDSA => {
            PKey::public_key_from_raw_bytes(bytes, Id::ED25519)?
        }
        DecodingKeyKind::SecretOrDer(bytes) => {
            let group = EcGroup::from_curve_name(curve(algorithm)?.0)?;
            let point = EcPoint::from_bytes(&group, bytes, &mut *BigNumContext::new()?)?;
            EcKey::from_public_key(&group, &point)?.try_into()?
        }
    })
}

/// A JWT has the two numbers of an ECDSA signature side by side, and OpenSSL wants them in DER.
fn ecdsa_der(algorithm: Algorithm, signature: &[u8]) -> anyhow::Result<Vec<u8>> {
    let width = usize::from(curve(algorithm)?.1);
    let halves = signature.split_at_checked(width);
    let (r, s) = (halves.filter(|(_, s)| s.len() == width)).context("the length is wrong")?;
    let pair = EcdsaSig::from_private_components(BigNum::from_slice(r)?, BigNum::from_slice(s)?)?;
    Ok(pair.to_der()?)
}

/// Returns an ECDSA algorithm's curve, and the bytes in each of its signature's two numbers.
fn curve(algorithm: Algorithm) -> anyhow::Result<(Nid, u8)> {
    match algorithm {
        Algorithm::ES256 => Ok((Nid::X9_62_PRIME256V1, 32)),
        Algorithm::ES384 => Ok((Nid::SECP384R1, 48)),
        _ => bail!("{algorithm:?} has no curve"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hs256_gives_the_result_of_rfc_4231_and_accepts_no_part_of_it() {
        let message = b"what do ya want for nothing?";
        let secret = EncodingKey::from_secret(b"Jefe").unwrap();
        let signature = sign(Algorithm::HS256, &secret, message).unwrap();
        let expected = "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843";
        assert_eq!(signature, BigNum::from_hex_str(expected).unwrap().to_vec());
        let secret = DecodingKey::from_secret(b"Jefe").unwrap();
        for length in [0, 31, 32] {
            let valid = is_valid(Algorithm::HS256, &secret, message, &signature[..length]);
            assert_eq!(valid.unwrap(), length == 32);
        }
    }

    #[test]
    fn a_public_key_is_never_used_as_a_secret() {
        let bytes = [7; 32];
        let secret = EncodingKey::from_secret(&bytes).unwrap();
        let signature = sign(Algorithm::HS256, &secret, b"claims").unwrap();
        let public = DecodingKey::from_ed_der(&bytes);
        assert!(is_valid(Algorithm::HS256, &public, b"claims", &signature).is_err());
    }

    #[test]
    fn es256_signs_only_with_a_key_on_its_curve() {
        for (curve, length) in [(Nid::X9_62_PRIME256V1, Some(64)), (Nid::SECP256K1, None)] {
            let key = EcKey::generate(&EcGroup::from_curve_name(curve).unwrap()).unwrap();
            let der = PKey::from_ec_key(key).unwrap().private_key_to_pkcs8();
            let signature = sign(
                Algorithm::ES256,
                &EncodingKey::from_ec_der(&der.unwrap()),
                b"",
            );
            assert_eq!(signature.ok().map(|bytes| bytes.len()), length);
        }
    }
}

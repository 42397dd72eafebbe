//! The manual's list of JWT algorithms, against tokens that OpenSSL signs.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use openssl::{
    bn::{BigNum, BigNumContext},
    ec::{EcGroup, EcKey},
    ecdsa::EcdsaSig,
    hash::MessageDigest,
    nid::Nid,
    pkey::{PKey, Private},
    rsa::{Padding, Rsa},
    sign::{RsaPssSaltlen, Signer},
};
use serde_json::{Value, json};

use super::{
    guarded::grant,
    issuer::{AUDIENCE, ISSUER, claims, part},
    pki::Folder,
};
use crate::support::*;

struct Key {
    private: PKey<Private>,
    jwk: Value,
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

impl Key {
    fn rsa() -> Self {
        let rsa = Rsa::generate(2048).unwrap();
        let [n, e] = [rsa.n(), rsa.e()].map(|number| encode(number.to_vec()));
        Self {
            jwk: json!({"kty": "RSA", "kid": "RSA", "n": n, "e": e}),
            private: rsa.try_into().unwrap(),
        }
    }

    fn on_curve(name: &str, curve: Nid) -> Self {
        let group = EcGroup::from_curve_name(curve).unwrap();
        let key = EcKey::generate(&group).unwrap();
        let [mut x, mut y] = [(); 2].map(|()| BigNum::new().unwrap());
        (key.public_key())
            .affine_coordinates(&group, &mut x, &mut y, &mut BigNumContext::new().unwrap())
            .unwrap();
        let width = group.degree().div_ceil(8) as i32;
        let [x, y] = [x, y].map(|number| encode(number.to_vec_padded(width).unwrap()));
        Self {
            jwk: json!({"kty": "EC", "kid": name, "crv": name, "x": x, "y": y}),
            private: key.try_into().unwrap(),
        }
    }

    fn ed25519() -> Self {
        let private = PKey::generate_ed25519().unwrap();
        let x = encode(private.raw_public_key().unwrap());
        Self {
            jwk: json!({"kty": "OKP", "kid": "Ed25519", "crv": "Ed25519", "x": x}),
            private,
        }
    }

    fn sign(&self, algorithm: &str) -> String {
        let header = json!({"alg": algorithm, "kid": self.jwk["kid"]});
        let signed = format!("{}.{}", part(&header), part(&claims("app", 600)));
        let mut signer = match MessageDigest::from_name(&format!("SHA{}", &algorithm[2..5])) {
            Some(digest) => Signer::new(digest, &self.private),
            None => Signer::new_without_digest(&self.private),
        }
        .unwrap();
        if algorithm.starts_with("PS") {
            signer.set_rsa_padding(Padding::PKCS1_PSS).unwrap();
            (signer.set_rsa_pss_saltlen(RsaPssSaltlen::DIGEST_LENGTH)).unwrap();
        }
        let mut signature = signer.sign_oneshot_to_vec(signed.as_bytes()).unwrap();
        if algorithm.starts_with("ES") {
            let pair = EcdsaSig::from_der(&signature).unwrap();
            let width = self.private.bits().div_ceil(8) as i32;
            signature = [pair.r(), pair.s()]
                .map(|number| number.to_vec_padded(width).unwrap())
                .concat();
        }
        format!("{signed}.{}", encode(signature))
    }
}

/// Returns the token with other claims, and with its signature cut short, padded and zeroed.
fn alterations(token: &str) -> [String; 4] {
    let (signed, signature) = token.rsplit_once('.').unwrap();
    let header = signed.split_once('.').unwrap().0;
    let bytes = URL_SAFE_NO_PAD.decode(signature).unwrap();
    let (first, second) = bytes.split_at(bytes.len() / 2);
    [
        format!("{header}.{}.{signature}", part(&claims("app", 6000))),
        format!("{signed}.{}", encode(first)),
        format!("{signed}.{}", encode([first, &[0], second].concat())),
        format!("{signed}.{}", encode(vec![0; bytes.len()])),
    ]
}

#[tokio::test]
async fn the_manual_lists_the_algorithms_that_work_and_a_refusal_names_any_other() {
    let keys = [
        (Key::rsa(), "RS256 RS384 RS512 PS256 PS384 PS512"),
        (Key::on_curve("P-256", Nid::X9_62_PRIME256V1), "ES256"),
        (Key::on_curve("P-384", Nid::SECP384R1), "ES384"),
        (Key::on_curve("P-521", Nid::SECP521R1), "ES512"),
        (Key::on_curve("secp256k1", Nid::SECP256K1), "ES256K"),
        (Key::ed25519(), "EdDSA Ed25519"),
    ];
    let files = Folder::new();
    let jwks = json!({"keys": Vec::from_iter(keys.iter().map(|(key, _)| &key.jwk))});
    let policy = format!("version = 1\n{}", grant("jwt:app", "describe", "x"));
    let flags = [
        ["--jwks", &files.write("jwks.json", jwks.to_string())],
        ["--jwt-issuer", ISSUER],
        ["--jwt-audience", AUDIENCE],
        ["--access-policy", &files.write("policy.toml", policy)],
    ];
    let flags = [flags.as_flattened(), &["--behind-tls-proxy"]].concat();
    let server = Server::with(Kafka::shared().await, &flags).await;
    let call = async |token: &str| {
        let request = with_bearer(Some(token), Default::default());
        server.topics().list_topics(request).await
    };
    let mut accepted = Vec::new();
    for (key, algorithms) in &keys {
        for algorithm in algorithms.split(' ') {
            let token = key.sign(algorithm);
            match call(&token).await {
                Ok(_) => {
                    accepted.push(algorithm);
                    for altered in alterations(&token) {
                        let status = call(&altered).await.unwrap_err();
                        let is_named = status.message().contains("signature is wrong");
                        assert!(is_named, "{algorithm}: {status}");
                    }
                }
                Err(status) => {
                    let named = format!("algorithm is {algorithm:?}");
                    assert!(status.message().contains(&named), "{algorithm}: {status}");
                }
            }
        }
    }
    let manual = std::fs::read_to_string(repository().join("docs/access.md")).unwrap();
    let list = format!("these algorithms:\n{}.", accepted.join(", "));
    assert!(manual.contains(&list), "the manual lacks: {list}");

    // An issuer whose every token would be refused is a mistake in the settings.
    let only_p521 = json!({"keys": [keys[3].0.jwk]});
    files.write("jwks.json", only_p521.to_string());
    server
        .process
        .prints("it has no RSA, P-256, P-384 or Ed25519 key")
        .await;
}

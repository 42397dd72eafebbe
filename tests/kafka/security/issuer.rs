//! An identity provider: it signs JWTs, publishes its keys, and has a token endpoint.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::Timestamp;
use jsonwebtoken::{Algorithm, DecodingKey, DecodingKeyKind, dangerous::insecure_decode};
use openssl::{
    hash::MessageDigest,
    pkey::{PKey, Private},
    rsa::Rsa,
    sign::Signer,
    ssl::{SslAcceptor, SslMethod},
};
use ring::signature::{
    ECDSA_P256_SHA256_FIXED, RSA_PKCS1_2048_8192_SHA256, RsaPublicKeyComponents, UnparsedPublicKey,
};
use serde_json::{Value, json};

use super::pki::Holder;
use crate::support::{base64, unique};

pub const ISSUER: &str = "https://issuer.test";
pub const AUDIENCE: &str = "topicwire";
pub const CLIENT_SECRET: &str = "client-s3cret";
/// Another secret of the client, which the provider takes only when it is URL-encoded.
pub const SPACED_SECRET: &str = "s3cret with+sign";

#[derive(Clone)]
pub struct SigningKey {
    id: String,
    key: PKey<Private>,
}

pub fn part(json: &Value) -> String {
    URL_SAFE_NO_PAD.encode(json.to_string())
}

pub fn claims(subject: &str, seconds: i64) -> Value {
    let now = Timestamp::now().as_second();
    json!({"iss": ISSUER, "aud": AUDIENCE, "sub": subject, "iat": now, "exp": now + seconds})
}

impl SigningKey {
    pub fn new() -> Self {
        Self {
            id: unique("key"),
            key: PKey::from_rsa(Rsa::generate(2048).unwrap()).unwrap(),
        }
    }

    pub fn jwks(&self) -> String {
        let rsa = self.key.rsa().unwrap();
        let [n, e] = [rsa.n(), rsa.e()].map(|number| URL_SAFE_NO_PAD.encode(number.to_vec()));
        json!({"keys": [{"kty": "RSA", "use": "sig", "alg": "RS256", "kid": self.id, "n": n, "e": e}]}).to_string()
    }

    pub fn pem(&self) -> Vec<u8> {
        self.key.private_key_to_pem_pkcs8().unwrap()
    }

    pub fn sign(&self, claims: &Value) -> String {
        self.sign_with("RS256", &self.key, claims)
    }

    /// Signed by anyone who has read the published keys.
    pub fn forge(&self, claims: &Value) -> String {
        let public = self.key.public_key_to_pem().unwrap();
        self.sign_with("HS256", &PKey::hmac(&public).unwrap(), claims)
    }

    fn sign_with(&self, algorithm: &str, key: &PKey<Private>, claims: &Value) -> String {
        let signed = format!(
            "{}.{}",
            part(&json!({"alg": algorithm, "kid": self.id})),
            part(claims)
        );
        let signature = Signer::new(MessageDigest::sha256(), key)
            .unwrap()
            .sign_oneshot_to_vec(signed.as_bytes());
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature.unwrap()))
    }
}

pub struct State {
    pub key: SigningKey,
    pub issued: Vec<String>,
    /// It takes assertions that one of these has signed.
    pub client_keys: Vec<DecodingKey>,
    is_closed: bool,
}

/// Serves `/jwks` and `/token` over TLS, until it is dropped.
pub struct Provider {
    address: String,
    pub state: Arc<Mutex<State>>,
}

impl Provider {
    /// It knows one client, whose tokens last `seconds`.
    pub fn start(authority: &Holder, key: SigningKey, client: &str, seconds: i64) -> Self {
        let holder = authority.issue("provider");
        let mut tls = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls()).unwrap();
        tls.set_private_key(&holder.key).unwrap();
        tls.set_certificate(&holder.certificate).unwrap();
        let tls = tls.build();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let provider = Self {
            address: listener.local_addr().unwrap().to_string(),
            state: Arc::new(Mutex::new(State {
                key,
                issued: Vec::new(),
                client_keys: Vec::new(),
                is_closed: false,
            })),
        };
        let state = provider.state.clone();
        let client = client.to_owned();
        std::thread::spawn(move || {
            for socket in listener
                .incoming()
                .take_while(|_| !state.lock().unwrap().is_closed)
            {
                let Ok(mut socket) = tls.accept(socket.unwrap()) else {
                    continue;
                };
                let (status, body) =
                    state
                        .lock()
                        .unwrap()
                        .answer(&read(&mut socket), &client, seconds);
                let length = body.len();
                write!(socket, "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}").ok();
            }
        });
        provider
    }

    pub fn url(&self, path: &str) -> String {
        format!("https://{}/{path}", self.address)
    }

    pub fn issued(&self) -> Vec<String> {
        self.state.lock().unwrap().issued.clone()
    }
}

impl State {
    /// The server signs with OpenSSL, so the signature is checked with another library.
    fn believes(&self, assertion: &str, client: &str) -> bool {
        let Ok(token) = insecure_decode::<Value>(assertion) else {
            return false;
        };
        let (message, signature) = assertion.rsplit_once('.').unwrap();
        let signature = URL_SAFE_NO_PAD.decode(signature).unwrap_or_default();
        let has_signed = |key: &DecodingKey| match (token.header.alg, key.kind()) {
            (Algorithm::RS256, DecodingKeyKind::RsaModulusExponent { n, e }) => {
                RsaPublicKeyComponents { n, e }
                    .verify(&RSA_PKCS1_2048_8192_SHA256, message.as_bytes(), &signature)
                    .is_ok()
            }
            (Algorithm::ES256, DecodingKeyKind::SecretOrDer(point)) => {
                UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, point)
                    .verify(message.as_bytes(), &signature)
                    .is_ok()
            }
            _ => false,
        };
        let claims = &token.claims;
        self.client_keys.iter().any(has_signed)
            && (claims["aud"] == AUDIENCE || claims["aud"] == json!([AUDIENCE]))
            && claims["sub"] == client
            && claims["exp"].as_u64() > Some(jsonwebtoken::get_current_timestamp())
    }

    fn answer(&mut self, request: &str, client: &str, seconds: i64) -> (&'static str, String) {
        let body = request.split_once("\r\n\r\n").map_or("", |(_, body)| body);
        let form = HashMap::<_, _>::from_iter(form_urlencoded::parse(body.as_bytes()));
        let field = |name| form.get(name).map_or("", |value| value);
        let has_secret =
            |secret| request.contains(&format!("Basic {}", base64(format!("{client}:{secret}"))));
        let is_known = match (field("grant_type"), field("client_assertion_type")) {
            ("client_credentials", "") => {
                has_secret(CLIENT_SECRET) || has_secret("s3cret+with%2Bsign")
            }
            ("client_credentials", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer") => {
                self.believes(field("client_assertion"), client)
            }
            ("urn:ietf:params:oauth:grant-type:jwt-bearer", "") => {
                self.believes(field("assertion"), client)
            }
            _ => false,
        };
        if request.starts_with("GET /jwks ") {
            ("200 OK", self.key.jwks())
        } else if is_known {
            self.issued.push(self.key.sign(&claims(client, seconds)));
            (
                "200 OK",
                json!({"access_token": self.issued.last(), "expires_in": seconds}).to_string(),
            )
        } else {
            (
                "401 Unauthorized",
                json!({"error": "invalid_client"}).to_string(),
            )
        }
    }
}

impl Drop for Provider {
    fn drop(&mut self) {
        self.state.lock().unwrap().is_closed = true;
        TcpStream::connect(&self.address).ok();
    }
}

fn read(socket: impl Read) -> String {
    let mut socket = BufReader::new(socket);
    let mut request = String::new();
    while socket
        .read_line(&mut request)
        .is_ok_and(|length| length > 2)
    {}
    let length = request.lines().find_map(|line| {
        line.to_lowercase()
            .strip_prefix("content-length: ")?
            .parse()
            .ok()
    });
    socket
        .take(length.unwrap_or(0))
        .read_to_string(&mut request)
        .ok();
    request
}

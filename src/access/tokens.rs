//! Static bearer tokens. Only their hashes are stored: see `docs/access.md`.

use std::{collections::HashMap, path::Path};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::Timestamp;
use openssl::{error::ErrorStack, rand::rand_bytes, sha::sha256};

use super::Identity;
use crate::files::{ConfigErrors, Files, table};

/// By hash.
pub struct Tokens(HashMap<String, Token>);

pub struct Token {
    pub name: String,
    pub expires: Option<Timestamp>,
}

impl Token {
    pub fn principal(&self) -> String {
        format!("token:{}", self.name)
    }

    pub fn has_expired(&self) -> bool {
        self.expires.is_some_and(|end| end <= Timestamp::now())
    }
}

impl Tokens {
    pub fn load(files: &mut Files, path: &Path) -> Result<Self, ConfigErrors> {
        let mut tokens = HashMap::<_, Token>::new();
        table::read(files, path, "token", |table| {
            let name = table.text("name").unwrap_or_default();
            let hash = table
                .text("sha256")
                .unwrap_or_default()
                .trim()
                .to_lowercase();
            if name.is_empty() {
                table.refuse("name", "required");
            }
            let expires = table.time("expires");
            if hash.len() != 64 || !hash.bytes().all(|byte| byte.is_ascii_hexdigit()) {
                return table.refuse("sha256", "expected the token's hash, as 64 hex digits");
            }
            match tokens.insert(
                hash,
                Token {
                    name: name.to_owned(),
                    expires,
                },
            ) {
                Some(other) if other.name != name => {
                    table.refuse("sha256", "another name has the same token")
                }
                Some(other) if other.expires != expires => {
                    table.refuse("expires", "the same token has another expiry above")
                }
                _ => {}
            }
        })?;
        Ok(Self(tokens))
    }

    /// Each with its hash.
    pub fn iter(&self) -> impl Iterator<Item = (&String, &Token)> {
        self.0.iter()
    }

    /// The lookup's timing can tell only of the hash, which does not lead to a token.
    pub(super) fn identify(&self, token: &str) -> Option<Identity> {
        let token = self.0.get(&hash(token))?;
        Some(Identity {
            principals: vec![token.principal()],
            expires: token.expires.map(Timestamp::as_second),
        })
    }
}

/// A new token, and its entry for the file. With 256 random bits it needs no slow hash.
pub fn mint(name: &str, expires: Option<Timestamp>) -> Result<(String, String), ErrorStack> {
    let mut random = [0; 32];
    rand_bytes(&mut random)?;
    let token = format!("tw_{}", URL_SAFE_NO_PAD.encode(random));
    let name = toml::Value::from(name);
    let hash = hash(&token);
    let expires = expires.map_or(String::new(), |time| format!("expires = {time:.0}\n"));
    Ok((
        token,
        format!("\n[[token]]\nname = {name}\nsha256 = \"{hash}\"\n{expires}"),
    ))
}

fn hash(token: &str) -> String {
    sha256(token.as_bytes())
        .map(|byte| format!("{byte:02x}"))
        .concat()
}

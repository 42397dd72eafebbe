//! Static bearer tokens. Only their hashes are stored: see `docs/access.md`.

use std::{collections::HashMap, path::Path};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use openssl::{error::ErrorStack, rand::rand_bytes, sha::sha256};

use super::Identity;
use crate::files::{ConfigErrors, Files, table};

/// Names by hash.
pub struct Tokens(HashMap<String, String>);

impl Tokens {
    pub fn load(files: &mut Files, path: &Path) -> Result<Self, ConfigErrors> {
        let mut names = HashMap::new();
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
            if hash.len() != 64 || !hash.bytes().all(|byte| byte.is_ascii_hexdigit()) {
                table.refuse("sha256", "expected the token's hash, as 64 hex digits");
            } else if names
                .insert(hash, name.to_owned())
                .is_some_and(|other_name| other_name != name)
            {
                table.refuse("sha256", "another name has the same token");
            }
        })?;
        Ok(Self(names))
    }

    /// The lookup's timing can tell only of the hash, which does not lead to a token.
    pub(super) fn identify(&self, token: &str) -> Option<Identity> {
        Some(Identity {
            principals: vec![format!("token:{}", self.0.get(&hash(token))?)],
            expires: None,
        })
    }
}

/// A new token, and its entry for the file. With 256 random bits it needs no slow hash.
pub fn mint(name: &str) -> Result<(String, String), ErrorStack> {
    let mut random = [0; 32];
    rand_bytes(&mut random)?;
    let token = format!("tw_{}", URL_SAFE_NO_PAD.encode(random));
    let name = toml::Value::from(name);
    let hash = hash(&token);
    Ok((
        token,
        format!("\n[[token]]\nname = {name}\nsha256 = \"{hash}\"\n"),
    ))
}

fn hash(token: &str) -> String {
    sha256(token.as_bytes())
        .map(|byte| format!("{byte:02x}"))
        .concat()
}

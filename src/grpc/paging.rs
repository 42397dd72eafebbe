//! Cuts a sorted list into pages. A token is the last key sent, so any instance can go on from it.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use prost::Message;

use super::fields;
use crate::model::{Problem, limits};

/// Leaves room for the rest of the response within a client's default 4 MiB.
const PAGE_BYTES: usize = 4 * limits::MIB - 64 * 1024;
const ITEM_FRAMING: usize = 6;
/// Makes a mistyped token an error rather than a wrong page.
const MARK: &str = "after:";

pub struct Paging {
    size: usize,
    after: Option<String>,
}

impl Paging {
    pub fn new(size: i32, token: &str) -> Result<Self, Problem> {
        let decode = || {
            let text = String::from_utf8(URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
            text.strip_prefix(MARK).map(str::to_owned)
        };
        let foreign = || Problem::invalid("page_token", "not a token from an earlier page");
        Ok(Self {
            size: match fields::not_negative("page_size", Some(size))? {
                0 => usize::MAX,
                size => size as usize,
            },
            after: (!token.is_empty())
                .then(|| decode().ok_or_else(foreign))
                .transpose()?,
        })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether the key is on this page or a later one.
    pub fn includes(&self, key: &str) -> bool {
        self.after.as_deref() < Some(key)
    }

    pub fn token_after(key: &str) -> String {
        URL_SAFE_NO_PAD.encode(format!("{MARK}{key}"))
    }

    /// One page of `items`, and the token for the next or an empty one.
    pub fn cut<T: Message>(
        &self,
        items: impl Iterator<Item = T>,
        key: impl Fn(&T) -> &str,
    ) -> (Vec<T>, String) {
        let mut page = Vec::<T>::new();
        let mut bytes = 0;
        for item in items.filter(|item| self.includes(key(item))) {
            bytes += item.encoded_len() + ITEM_FRAMING;
            if let Some(last) = page
                .last()
                .filter(|_| page.len() == self.size || bytes > PAGE_BYTES)
            {
                let token = Self::token_after(key(last));
                return (page, token);
            }
            page.push(item);
        }
        (page, String::new())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::v1;

    #[test]
    fn pages_of_unset_size_fit_in_4_mib_and_miss_nothing() {
        let topic = |number| v1::Topic {
            name: format!("{number:0>240}"),
            ..Default::default()
        };
        let all: Vec<_> = (0..40_000).map(topic).collect();
        let mut seen = Vec::new();
        let mut token = String::new();
        for _ in 0..3 {
            let paging = Paging::new(0, &token).unwrap();
            let (topics, next_page_token) = paging.cut(all.iter().cloned(), |t| &t.name);
            let response = v1::ListTopicsResponse {
                topics,
                next_page_token,
            };
            assert!(response.encoded_len() <= 4 * limits::MIB);
            seen.extend(response.topics);
            token = response.next_page_token;
        }
        assert_eq!(token, "");
        assert!(seen == all);
    }
}

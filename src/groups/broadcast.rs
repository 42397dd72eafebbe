//! The ids of broadcast groups. They are a stored format: see `docs/broadcast.md`.

use jiff::Timestamp;

pub const SUFFIX: &str = ".broadcast";

/// The prefix comes first, so that Kafka's prefix ACLs apply.
pub fn new_id(prefix: &str) -> String {
    let millis = Timestamp::now().as_millisecond();
    let random = fastrand::u64(..);
    format!("{prefix}-{millis:013}-{random:016x}{SUFFIX}")
}

/// Whether the whole id has the form that [`new_id`] gives.
pub fn is_generated(id: &str) -> bool {
    prefix_of(id).is_some()
}

/// Unset for an id that is not generated.
pub fn prefix_of(id: &str) -> Option<&str> {
    let is_hex = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    let (stem, random) = id.strip_suffix(SUFFIX)?.rsplit_once('-')?;
    let (prefix, millis) = stem.rsplit_once('-')?;
    let is_valid = !prefix.is_empty()
        && millis.len() == 13
        && millis.bytes().all(|byte| byte.is_ascii_digit())
        && random.len() == 16
        && random.bytes().all(is_hex);
    is_valid.then_some(prefix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_generated_form_counts() {
        assert!(is_generated(
            "cfgs-1696754926097-00c0ffee12345678.broadcast"
        ));
        assert!(is_generated(&new_id("a-b\n🚀")));
        for foreign in [
            "orders.broadcast",
            "cfgs-broadcast-1696754926097",
            "cfgs-1696754926097.broadcast",
            "-1696754926097-00c0ffee12345678.broadcast",
            "cfgs-1696754926-00c0ffee12345678.broadcast",
            "cfgs-1696754926097-00C0FFEE12345678.broadcast",
            "cfgs-1696754926097-00c0ffee12345678.broadcast2",
        ] {
            assert!(!is_generated(foreign), "{foreign}");
        }
    }
}

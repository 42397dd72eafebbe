//! Reads Java's JKS stores, and the certificates of JCEKS stores.
//!
//! The `jks` crate cannot read a store without its password, as Java does, and it reserves memory
//! by a file's own counts, so that a damaged one would abort the process.

use openssl::sha::sha1;

const MAGIC: [&[u8]; 2] = [b"\xfe\xed\xfe\xed", b"\xce\xce\xce\xce"];
const DIGEST_BYTES: usize = 20;
const KEY_ENTRY: usize = 1;
const CERTIFICATE_ENTRY: usize = 2;

/// In DER.
#[derive(Default)]
pub struct Contents {
    pub trusted: Vec<Vec<u8>>,
    /// The first private key, still encrypted, and its chain.
    pub identity: Option<(Vec<u8>, Vec<Vec<u8>>)>,
}

pub fn is_jks(bytes: &[u8]) -> bool {
    MAGIC.iter().any(|magic| bytes.starts_with(magic))
}

/// The password only guards the file against changes.
pub fn has_password(bytes: &[u8], password: &str) -> bool {
    let (body, digest) = bytes.split_at(bytes.len().saturating_sub(DIGEST_BYTES));
    sha1(&[&utf16(password), &b"Mighty Aphrodite"[..], body].concat()) == digest
}

/// Unset if it is damaged, or has a secret key.
pub fn read(mut input: &[u8]) -> Option<Contents> {
    let input = &mut input;
    let [_magic, version, count] = [number(input, 4)?, number(input, 4)?, number(input, 4)?];
    let certificate = |input: &mut &[u8]| {
        if version > 1 {
            sized(input, 2)?;
        }
        sized(input, 4).map(Vec::from)
    };
    let mut contents = Contents::default();
    for _ in 0..count {
        let kind = number(input, 4)?;
        let (_alias, _time) = (sized(input, 2)?, input.split_off(..8)?);
        match kind {
            CERTIFICATE_ENTRY => contents.trusted.push(certificate(input)?),
            KEY_ENTRY => {
                let key = sized(input, 4)?.to_vec();
                let chain = (0..number(input, 4)?)
                    .map(|_| certificate(input))
                    .collect::<Option<Vec<_>>>()?;
                contents.identity.get_or_insert((key, chain));
            }
            _ => return None,
        }
    }
    (input.len() == DIGEST_BYTES).then_some(contents)
}

/// Returns PKCS#8, unless the password is wrong or the key is a JCEKS store's.
pub fn decrypt(mut key: &[u8], password: &str) -> Option<Vec<u8>> {
    let mut fields = der(&mut key)?;
    let (_algorithm, sealed) = (der(&mut fields)?, der(&mut fields)?);
    let (salt, rest) = sealed.split_first_chunk::<DIGEST_BYTES>()?;
    let (encrypted, check) = rest.split_last_chunk::<DIGEST_BYTES>()?;
    let password = utf16(password);
    let digest = |bytes: &[u8]| sha1(&[&password, bytes].concat());
    let stream = std::iter::successors(Some(digest(salt)), |last| Some(digest(last))).flatten();
    let plain = Vec::from_iter(encrypted.iter().zip(stream).map(|(byte, mask)| byte ^ mask));
    (digest(&plain) == *check).then_some(plain)
}

fn utf16(password: &str) -> Vec<u8> {
    password.encode_utf16().flat_map(u16::to_be_bytes).collect()
}

fn number(input: &mut &[u8], width: usize) -> Option<usize> {
    let bytes = input.split_off(..width)?.iter();
    Some(bytes.fold(0, |number, &byte| number << 8 | usize::from(byte)))
}

fn sized<'a>(input: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length = number(input, width)?;
    input.split_off(..length)
}

/// The contents of the next DER element.
fn der<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    match number(input, 2)? & 0xff {
        length @ ..0x80 => input.split_off(..length),
        long => sized(input, long & 0x7f),
    }
}

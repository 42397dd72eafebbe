//! Makes OpenSSL take the brokers' certificates that Java takes:
//! - Each certificate of a truststore is an anchor of trust, and not only a root.
//! - A wildcard may stand for any part of a label, as in `kafka-*.example.com`.
//!
//! librdkafka has no setting for either, and the `rdkafka` crate gives no way to a producer's OpenSSL
//! context. So both are set on each certificate store as OpenSSL creates it. Only connections to
//! Kafka use OpenSSL.

use std::{
    ffi::{c_int, c_long, c_ulong, c_void},
    ptr,
    sync::LazyLock,
};

use itertools::Itertools;
use openssl::{
    error::ErrorStack,
    nid::Nid,
    ssl::NameType,
    x509::{
        X509Ref, X509StoreContext, X509StoreContextRef, X509VerifyResult, verify::X509VerifyFlags,
    },
};

const CRYPTO_EX_INDEX_X509_STORE: c_int = 4;
const X509_V_ERR_HOSTNAME_MISMATCH: c_int = 62;

type OnNew =
    unsafe extern "C" fn(*mut c_void, *mut c_void, *mut c_void, c_int, c_long, *mut c_void);
type OnVerify = extern "C" fn(c_int, &mut X509StoreContextRef) -> c_int;

unsafe extern "C" {
    fn CRYPTO_get_ex_new_index(
        class: c_int,
        number: c_long,
        pointer: *mut c_void,
        on_new: OnNew,
        on_copy: *const c_void,
        on_free: *const c_void,
    ) -> c_int;
    fn X509_STORE_set_flags(store: *mut c_void, flags: c_ulong) -> c_int;
    fn X509_STORE_set_verify_cb(store: *mut c_void, on_verify: OnVerify);
}

/// It applies to the stores that are created from now on.
pub fn verify_as_java_does() -> Result<(), ErrorStack> {
    static OUTCOME: LazyLock<Result<(), ErrorStack>> = LazyLock::new(|| {
        let (class, none) = (CRYPTO_EX_INDEX_X509_STORE, ptr::null_mut());
        // SAFETY: the callback has the type that OpenSSL expects, and the others may be null.
        let index = unsafe { CRYPTO_get_ex_new_index(class, 0, none, on_new_store, none, none) };
        (index >= 0).then_some(()).ok_or_else(ErrorStack::get)
    });
    OUTCOME.clone()
}

/// # Safety
/// `store` is a certificate store that has its parameters.
unsafe extern "C" fn on_new_store(
    store: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    _: c_int,
    _: c_long,
    _: *mut c_void,
) {
    // SAFETY: as required of the caller. A reference to the crate's context is OpenSSL's pointer.
    unsafe {
        X509_STORE_set_flags(store, X509VerifyFlags::PARTIAL_CHAIN.bits());
        X509_STORE_set_verify_cb(store, on_verify);
    }
}

/// It overrules only a mismatch of names. OpenSSL then goes on with its other checks.
extern "C" fn on_verify(is_valid: c_int, context: &mut X509StoreContextRef) -> c_int {
    let is_mismatch = is_valid == 0 && context.error().as_raw() == X509_V_ERR_HOSTNAME_MISMATCH;
    if is_mismatch && names_its_host(context) == Some(true) {
        context.set_error(X509VerifyResult::OK);
        return 1;
    }
    is_valid
}

fn names_its_host(context: &X509StoreContextRef) -> Option<bool> {
    let connection = context.ex_data(X509StoreContext::ssl_idx().ok()?)?;
    let host = connection.servername(NameType::HOST_NAME)?;
    let names = dns_names(context.current_cert()?);
    Some(names.iter().any(|name| matches(name, host)))
}

/// The common name counts only in a certificate that has no others.
fn dns_names(certificate: &X509Ref) -> Vec<String> {
    let alternatives = certificate.subject_alt_names().into_iter().flatten();
    let mut names =
        Vec::from_iter(alternatives.filter_map(|name| name.dnsname().map(String::from)));
    if names.is_empty() {
        let common = certificate.subject_name().entries_by_nid(Nid::COMMONNAME);
        let common = common.last().map(|name| name.data().as_slice());
        names.extend(common.map(|name| String::from_utf8_lossy(name).into()));
    }
    names
}

/// A wildcard stays within its label, and the last label has none.
fn matches(name: &str, host: &str) -> bool {
    let (name, host) = (name.to_ascii_lowercase(), host.to_ascii_lowercase());
    let labels = name.rsplit('.').zip_longest(host.rsplit('.'));
    labels.enumerate().all(|(from_end, labels)| {
        labels
            .both()
            .is_some_and(|(pattern, label)| match pattern.split_once('*') {
                Some((start, end)) if from_end > 0 => {
                    (label.strip_prefix(start)).is_some_and(|rest| rest.ends_with(end))
                }
                _ => pattern == label,
            })
    })
}

//! Finds callers and tokens that the settings name to no effect.

use itertools::Itertools;

use super::{ANONYMOUS, AuthConfig};

/// A sentence for each.
pub fn review(config: &AuthConfig) -> Vec<String> {
    let tokens = config.tokens.iter().flat_map(|tokens| tokens.iter());
    let tokens = Vec::from_iter(
        tokens
            .map(|(_, token)| token)
            .sorted_by_key(|token| &token.name),
    );
    let has_expired = tokens
        .iter()
        .map(|token| (token.principal(), token.has_expired()));
    let has_expired = has_expired.into_grouping_map().min();
    let takes_certificates = config.tls.as_ref().is_some_and(|tls| tls.clients.is_some());
    let fault = |caller: &String| match caller.split(':').next()? {
        "token" => match has_expired.get(caller) {
            None => Some("which matches no token"),
            Some(&has_expired) => has_expired.then_some("whose tokens have all expired"),
        },
        "cert" => (!takes_certificates).then_some("but there is no --tls-client-ca"),
        ANONYMOUS => (!config.allows_anonymous).then_some("but there is no --allow-anonymous"),
        _ => config.issuer.is_none().then_some("but there is no --jwks"),
    };
    let Some(policy) = &config.policy else {
        return Vec::new();
    };
    let unmatched = policy.callers().filter_map(|(line, caller)| {
        Some(format!(
            "the access policy's grant on line {line} names {caller}, {}",
            fault(caller)?
        ))
    });
    let principals = tokens.iter().map(|token| token.principal()).dedup();
    let unused = principals.filter(|principal| !policy.has_grant_for(principal));
    unmatched
        .chain(unused.map(|principal| format!("no grant names {principal}, so it may do nothing")))
        .collect()
}

//! Who is calling, and what they may touch. See `docs/access.md`.

mod authenticator;
mod caller;
mod credentials;
mod forwarding;
mod jwt;
mod peer;
mod policy;
mod review;
mod rights;
mod tls;
pub mod tokens;

pub use authenticator::Authenticator;
pub use caller::{Caller, rights_changed};
pub use credentials::{AuthConfig, Credentials};
pub use forwarding::PeerSecrets;
pub use jwt::{Issuer, JwtConfig};
pub use peer::{ClientCertificate, Peer};
pub use policy::Policy;
pub use review::review;
pub use rights::{Action, Grant, Kind};
pub use tls::{Tls, TlsFiles};
pub use tokens::Tokens;

/// The log target of denials and destructive calls. It is logged whatever the filter says.
pub const AUDIT: &str = "audit";

const ANONYMOUS: &str = "anonymous";

/// What credentials have proved.
#[derive(Debug)]
pub struct Identity {
    /// As a policy names it. The first is the one that logs show.
    principals: Vec<String>,
    /// In seconds since 1970.
    expires: Option<i64>,
}

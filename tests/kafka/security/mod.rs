//! Secured clusters, and known callers.

mod agreement;
mod algorithms;
mod aws;
mod browsers;
mod callers;
mod cluster;
mod confinement;
mod defaults;
pub mod guarded;
pub mod issuer;
mod mechanisms;
pub mod pki;
mod reloads;
mod rights;
mod vendors;

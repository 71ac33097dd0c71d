//! The network's guarantees, tested against the real kernel.
//!
//! Each test builds a small world of namespaces with no way out of it. See [`world`].

mod dns;
mod guest;
mod host_firewall;
mod isolation;
mod lifecycle;
mod names;
mod policy;
mod traffic;
mod world;

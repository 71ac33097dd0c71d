//! What the host needs in order to set headers in a guest's HTTPS requests.

use async_trait::async_trait;

use crate::Placeholder;

/// Gives the values of secrets, and certificates. Each error is a sentence for the sandbox's user, and the guest may
/// see it too.
#[async_trait]
pub trait Credentials: Send + Sync + std::fmt::Debug {
    /// The present value of the secret that `placeholder` stands for.
    async fn secret(&self, placeholder: &Placeholder) -> Result<String, String>;

    /// The certificate of the host's own authority, in PEM. Guests have to trust it.
    async fn authority(&self) -> Result<String, String>;

    /// A certificate for `hostname` from that authority, followed by its key, in PEM.
    async fn certificate(&self, hostname: &str) -> Result<String, String>;

    /// The authorities that a real server's certificate must be from, in PEM.
    async fn roots(&self) -> Result<String, String>;
}

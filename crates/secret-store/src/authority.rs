//! The certificate authority that guests with network rules trust.
//!
//! All nodes with the same key use the same authority, so a program in a guest goes on trusting its host after a move.
//! An authority is stored under the id of the key with which it was made. So a node that cannot open any of them, as after
//! its key was lost, makes its own, and disturbs no other node's.
//!
//! Certificates are valid from 1975 to 4096, since a guest may have set its clock to any date.

use jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use serde::{Deserialize, Serialize};
use snapshot_repo::Repository;

use crate::error::{Error, Result};
use crate::keys::{Keys, Sealed};

const LABEL: &str = "authority";

/// This is a stored format: fields are only ever added.
#[derive(Clone, Serialize, Deserialize)]
struct Stored {
    /// The certificate's common name.
    name: String,
    created_at: Timestamp,
    /// In PEM.
    certificate: String,
    /// The certificate's key, in PEM.
    sealed: Sealed,
}

pub(crate) struct Authority {
    /// In PEM.
    pub(crate) certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    /// Reads the oldest authority that `keys` can open, and first makes one if there is none.
    pub(crate) async fn load(repository: &Repository, keys: &Keys) -> Result<Self> {
        let authorities = repository.authorities::<Stored>();
        loop {
            let all = authorities.read_all().await?.into_iter().filter_map(|it| it.value);
            let opened = all.filter_map(|stored| Some((keys.open(LABEL, &stored.sealed)?, stored)));
            if let Some((key, stored)) = opened.min_by_key(|(_, stored)| stored.created_at) {
                let issuer = Issuer::new(parameters(&stored.name), KeyPair::from_pem(&key)?);
                return Ok(Self { certificate: stored.certificate, issuer });
            }
            let old = authorities.read(keys.id()).await?;
            match &old.value {
                Some(stored) if keys.open(LABEL, &stored.sealed).is_none() => {
                    return Err(Error::WrongKey("the certificate authority".into()));
                }
                Some(_made_by_another_node_meanwhile) => {}
                None => _ = authorities.replace(&old, Some(&generate(keys)?)).await?,
            }
        }
    }

    /// Returns a new certificate for `hostname`, followed by its key, in PEM.
    pub(crate) fn issue(&self, hostname: &str) -> Result<String> {
        let mut parameters = CertificateParams::new([hostname.to_owned()])?;
        parameters.distinguished_name = named("AgentENV relay");
        // Python's strict checks refuse a certificate that lacks these.
        parameters.use_authority_key_identifier_extension = true;
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate()?;
        Ok(parameters.signed_by(&key, &self.issuer)?.pem() + &key.serialize_pem())
    }
}

/// Seals with the first of `keys` each authority that another of them has sealed. If there are authorities and `keys` open
/// none of them, this returns their names.
pub(crate) async fn reseal(repository: &Repository, keys: &Keys) -> Result<Vec<String>> {
    let authorities = repository.authorities::<Stored>();
    let all = authorities.read_all().await?;
    let stored = all.iter().filter_map(|it| it.value.as_ref());
    if stored.clone().all(|it| keys.open(LABEL, &it.sealed).is_none()) {
        return Ok(stored.map(|it| format!("the certificate authority {:?}", it.name)).collect());
    }
    for old in &all {
        if let Some(stored) = &old.value
            && let Some(sealed) = keys.reseal(LABEL, &stored.sealed)
        {
            // This is refused only if another node has just done the same.
            authorities.replace(old, Some(&Stored { sealed, ..stored.clone() })).await?;
        }
    }
    Ok(Vec::new())
}

fn generate(keys: &Keys) -> Result<Stored> {
    let name = format!("AgentENV sandboxes {}", sandbox_model::random::id());
    let key = KeyPair::generate()?;
    let certificate = parameters(&name).self_signed(&key)?.pem();
    Ok(Stored {
        name,
        created_at: Timestamp::now(),
        certificate,
        sealed: keys.seal(LABEL, &key.serialize_pem()),
    })
}

fn parameters(name: &str) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = named(name);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    parameters
}

fn named(name: &str) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::CommonName, name);
    subject
}

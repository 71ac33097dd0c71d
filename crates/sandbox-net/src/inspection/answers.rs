//! Answers a relay's questions.
//!
//! A relay parses what a guest sends, and so is not trusted. Each answer is worked out anew from the guest's policy,
//! and gives the relay nothing that this policy does not.

use std::net::Ipv4Addr;

use egress_relay::protocol::{Connection, Header, Question, Verdict};
use serde_json::{Value, json};

use super::verdict::judge;
use crate::Credentials;
use crate::dns::Resolver;
use crate::egress::Egress;
use crate::firewall::BLOCKED;
use crate::policy::{Part, split};

/// An error is also reported to the guest's user.
pub(super) async fn answer(resolver: &Resolver, question: Question) -> Result<Value, String> {
    let egress = &resolver.egress;
    let answer = match question {
        Question::Verdict(connection) => verdict(egress, &connection).await.map(|it| json!(it)),
        Question::Addresses(connection) => {
            addresses(resolver, &connection).await.map(|it| json!(it))
        }
        Question::Fill(connection, name) => fill(egress, &connection, &name).await.map(Value::from),
        Question::Certificate(connection) => {
            certificate(egress, &connection).await.map(Value::from)
        }
        Question::Roots => async { credentials(egress)?.roots().await }.await.map(Value::from),
        Question::Report(reason) => {
            egress.notices.refuse(reason);
            Ok(Value::Null)
        }
    };
    answer.map_err(|reason| egress.notices.refuse(reason))
}

async fn verdict(egress: &Egress, connection: &Connection) -> Result<Verdict, String> {
    judge(egress, &*egress.policy().await, connection)
}

/// The guest's own choice of address stands if the policy allows that address, or if the guest was given it for this
/// hostname.
async fn addresses(resolver: &Resolver, connection: &Connection) -> Result<Vec<Ipv4Addr>, String> {
    let egress = &resolver.egress;
    verdict(egress, connection).await?;
    let chosen = *connection.address.ip();
    let hostname = connection.protocol.hostname().unwrap_or_default();
    if egress.policy().await.allows_address(chosen) || egress.has_answered(hostname, chosen) {
        return Ok(vec![chosen]);
    }
    let (blocked, reachable): (Vec<_>, _) =
        resolver.look_up(hostname).await.into_iter().partition(|it| egress.host.blocks(*it));
    match (reachable.is_empty(), blocked.first()) {
        (false, _) => Ok(reachable),
        (true, Some(address)) => {
            Err(format!("a connection to {hostname} ({address}) was refused: {BLOCKED}"))
        }
        (true, None) => {
            Err(format!("{hostname} cannot be reached: the name servers give it no address"))
        }
    }
}

async fn headers(egress: &Egress, connection: &Connection) -> Result<Vec<Header>, String> {
    match verdict(egress, connection).await? {
        Verdict::Http(headers) if !headers.is_empty() => Ok(headers),
        _ => Err(format!("the rule for {} has been removed", egress.describe(connection.address))),
    }
}

async fn fill(egress: &Egress, connection: &Connection, name: &str) -> Result<String, String> {
    let refuse = |why: &str| {
        format!("a request was not sent, because its header {name} cannot be filled: {why}")
    };
    let headers = headers(egress, connection).await?;
    let header =
        headers.iter().find(|it| it.name == name).ok_or_else(|| refuse("its rule has changed"))?;
    let mut value = String::new();
    for part in split(&header.value).map_err(refuse)? {
        match part {
            Part::Text(text) => value += text,
            Part::Secret(placeholder) => {
                value +=
                    &credentials(egress)?.secret(&placeholder).await.map_err(|why| refuse(&why))?;
            }
        }
    }
    Ok(value)
}

async fn certificate(egress: &Egress, connection: &Connection) -> Result<String, String> {
    headers(egress, connection).await?;
    credentials(egress)?.certificate(connection.protocol.hostname().unwrap_or_default()).await
}

fn credentials(egress: &Egress) -> Result<&dyn Credentials, String> {
    egress
        .host
        .credentials
        .as_deref()
        .ok_or_else(|| "this host has no secrets and no certificate authority".into())
}

//! One request to one repository of one host, with its authentication and its redirects.
//!
//! A login is sent only to its own host and to the token service that this host names. If the host uses HTTPS,
//! the login is never sent over plain HTTP.

use std::net::IpAddr;

use http::header::{CONTENT_TYPE, LOCATION, WWW_AUTHENTICATE};
use http::{Method, StatusCode, Uri};
use http_client::CONNECT_LIMIT;
use serde_json::Value;
use tokio::time::timeout;

use super::challenge::Challenge;
use super::fault::Fault;
use super::wire::{
    MAX_SMALL_ANSWER, Payload, Request, Response, collect, exchange, resolve, succeeded, text_of,
    with_query,
};
use super::{Client, lock_cache};
use crate::reference::{DOCKER_HUB, canonical};
use crate::{Error, Login};

const MAX_REDIRECTS: usize = 8;

#[derive(Clone)]
pub(super) struct Host {
    client: Client,
    key: Key,
    may_be_plain: bool,
}

/// The key under which a session is cached: everything that a token is specific to.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Key {
    host: String,
    repository: String,
    to_write: bool,
    login: Option<Login>,
}

/// The scheme and the `Authorization` header that earlier requests used, for the next request to start with.
#[derive(Clone)]
pub(super) struct Session {
    is_plain: bool,
    authorization: Option<String>,
}

impl Host {
    pub(super) fn new(
        client: &Client,
        host: String,
        repository: String,
        is_plain: bool,
        to_write: bool,
    ) -> Self {
        let name = host
            .parse::<Uri>()
            .ok()
            .and_then(|it| Some(it.host()?.trim_matches(['[', ']']).to_owned()));
        let is_loopback = name.is_some_and(|it| {
            it == "localhost" || it.parse().is_ok_and(|it: IpAddr| it.is_loopback())
        });
        let may_be_plain = is_plain
            || is_loopback
            || client.shared.settings.plain_http.iter().any(|it| canonical(it) == host);
        let login = client.logins.get(&host).cloned();
        Self {
            client: client.clone(),
            key: Key { host, repository, to_write, login },
            may_be_plain,
        }
    }

    pub(super) fn name(&self) -> &str {
        &self.key.host
    }

    fn pool(&self) -> Result<&reqwest::Client, Error> {
        let shared = &self.client.shared;
        let pool = shared.pool.get_or_init(|| http_client::outbound(&shared.settings.proxies));
        pool.as_ref().map_err(|error| Error::Unusable(error.to_string()))
    }

    /// Sends a request, authenticating if the host asks for it. Returns as soon as the headers of a
    /// successful response arrive. Any other status is an error.
    pub(super) async fn send(&self, request: &Request) -> Result<Response, Fault> {
        let known = lock_cache(&self.client.shared.sessions).get(&self.key).cloned();
        let mut session =
            known.clone().unwrap_or(Session { is_plain: self.may_be_plain, authorization: None });
        let mut answer = self.follow(request, &session).await;
        // A TLS port answers plain HTTP with 400 or a broken connection, so try HTTPS in those cases.
        if known.is_none()
            && session.is_plain
            && answer.as_ref().map_or(true, |it| it.status() == StatusCode::BAD_REQUEST)
        {
            let secure = Session { is_plain: false, authorization: None };
            if let Ok(Ok(second)) = timeout(CONNECT_LIMIT, self.follow(request, &secure)).await {
                session = secure;
                answer = Ok(second);
            }
        }
        let mut answer = answer?;
        // ECR refuses an expired token with 403 or 400 and no challenge. Retry without the token to get a
        // challenge.
        if matches!(answer.status(), StatusCode::FORBIDDEN | StatusCode::BAD_REQUEST)
            && session.authorization.take().is_some()
        {
            answer = self.follow(request, &session).await?;
        }
        let challenge = text_of(&answer, &WWW_AUTHENTICATE).and_then(Challenge::parse);
        if let Some(challenge) = challenge
            && answer.status() == StatusCode::UNAUTHORIZED
        {
            session.authorization = self.authorize(challenge, session.is_plain).await?;
            if session.authorization.is_some() {
                answer = self.follow(request, &session).await?;
            }
        }
        lock_cache(&self.client.shared.sessions).insert(self.key.clone(), session);
        succeeded(answer).await
    }

    async fn follow(&self, request: &Request, session: &Session) -> Result<Response, Fault> {
        let host =
            if self.key.host == DOCKER_HUB { "registry-1.docker.io" } else { &self.key.host };
        let scheme = if session.is_plain { "http" } else { "https" };
        let own = resolve(None, &format!("{scheme}://{host}/v2/{}/", self.key.repository))?;
        let mut url = resolve(Some(&own), &request.path)?;
        for _ in 0..MAX_REDIRECTS {
            let is_own = url.origin() == own.origin();
            let authorization = if is_own { session.authorization.as_deref() } else { None };
            let mut answer = exchange(self.pool()?, request, &url, authorization).await?;
            // Ignore a challenge from another host, which must not choose where the login is sent.
            if !is_own {
                answer.headers_mut().remove(WWW_AUTHENTICATE);
            }
            match text_of(&answer, &LOCATION) {
                Some(location) if answer.status().is_redirection() => {
                    url = resolve(Some(&url), location)?
                }
                _ => return Ok(answer),
            }
        }
        Err(Fault::Wrong("redirects without end".into()))
    }

    async fn authorize(
        &self,
        challenge: Challenge,
        is_plain: bool,
    ) -> Result<Option<String>, Fault> {
        let host = self.key.host.clone();
        let config = self.client.shared.settings.docker_config.clone();
        let login = match self.key.login.clone() {
            None => tokio::task::spawn_blocking(move || Login::saved(&host, config.as_deref()))
                .await
                .map_err(|it| Fault::broken(&it))??,
            given => given,
        };
        let basic = login.as_ref().map(Login::basic);
        let Challenge::Bearer { realm, service } = challenge else { return Ok(basic) };
        if !is_plain && !realm.starts_with("https://") {
            return Err(Fault::Wrong("names a token service without TLS".into()));
        }
        let scope = format!(
            "repository:{}:pull{}",
            self.key.repository,
            if self.key.to_write { ",push" } else { "" }
        );
        let pairs = service.map(|it| ("service", it)).into_iter().chain([("scope", scope)]);
        let mut form = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
        let answer = match login.as_ref().and_then(Login::identity_token) {
            // OAuth 2, as in the registry specification's `oauth.md`.
            Some(token) => {
                let grant = [
                    ("grant_type", "refresh_token"),
                    ("client_id", "aenv"),
                    ("refresh_token", token),
                ];
                form =
                    form_urlencoded::Serializer::for_suffix(form, 0).extend_pairs(grant).finish();
                let request = Request {
                    method: Method::POST,
                    header: Some((CONTENT_TYPE, "application/x-www-form-urlencoded".into())),
                    body: Payload::Bytes(form.into()),
                    ..Request::default()
                };
                exchange(self.pool()?, &request, &resolve(None, &realm)?, None).await?
            }
            None => {
                let url = resolve(None, &with_query(&realm, &form))?;
                exchange(self.pool()?, &Request::default(), &url, basic.as_deref()).await?
            }
        };
        let answer = succeeded(answer).await?;
        let grant: Value =
            serde_json::from_slice(&collect(answer, MAX_SMALL_ANSWER).await?).unwrap_or_default();
        let token = grant["token"].as_str().or(grant["access_token"].as_str());
        token
            .map(|token| Some(format!("Bearer {token}")))
            .ok_or_else(|| Fault::Wrong("gives no token".into()))
    }
}

//! Generates the OpenAPI document from what each route declares. The common error responses are added
//! according to the route's path, body and access rule.

use utoipa::OpenApi;
use utoipa::openapi::path::Operation;
use utoipa::openapi::security::{ApiKey, ApiKeyValue, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Ref, RefOr, ResponseBuilder};

use crate::handlers;

const SCHEME: &str = "apiKey";

#[derive(OpenApi)]
#[openapi(
    info(
        title = "AgentENV",
        description = "E2B's API for sandboxes, snapshots and templates, as AgentENV serves it."
    ),
    components(schemas(api_types::Error, api_types::LogLevel))
)]
struct Skeleton;

/// Returns the API's OpenAPI 3.1 document as JSON. It does not cover the requests that are proxied to sandboxes.
pub fn openapi() -> String {
    let mut document = Skeleton::openapi();
    for needs_key in [true, false] {
        let mut part = handlers::router(|access| access.needs_key() == needs_key).into_openapi();
        for (path, item) in &mut part.paths.paths {
            let operations =
                [&mut item.get, &mut item.post, &mut item.put, &mut item.patch, &mut item.delete];
            for operation in operations {
                operation.iter_mut().for_each(|operation| complete(operation, path, needs_key));
            }
        }
        document.merge(part);
    }
    let key = SecurityScheme::ApiKey(ApiKey::Header(ApiKeyValue::new("X-API-Key")));
    document.components.get_or_insert_default().add_security_scheme(SCHEME, key);
    document.to_pretty_json().expect("it has only JSON in it") + "\n"
}

fn complete(operation: &mut Operation, path: &str, needs_key: bool) {
    let failures = [
        ("400", true, "The request is malformed, past a limit, or asks for what is not supported"),
        ("401", needs_key, "The API key is missing or wrong"),
        ("404", path.contains('{'), "What the path names does not exist"),
        ("413", operation.request_body.is_some(), "The body is too large"),
        ("429", true, "The node has no room, or the server too many connections"),
        ("500", needs_key, "The node failed"),
        ("507", needs_key && operation.request_body.is_some(), "The host's disk is full"),
        ("503", true, "Nothing was done, and the request may be repeated"),
    ];
    let responses = &mut operation.responses.responses;
    for (status, _, meaning) in failures.into_iter().filter(|(_, applies, _)| *applies) {
        let response = || ResponseBuilder::new().description(meaning).build().into();
        responses.entry(status.to_owned()).or_insert_with(response);
    }
    for (_, response) in responses.iter_mut().filter(|(status, _)| status.as_str() >= "400") {
        if let RefOr::T(response) = response {
            let error = Content::new(Some(Ref::from_schema_name("Error")));
            response.content.insert("application/json".into(), error.into());
        }
    }
    operation.tags = None;
    operation.security = needs_key.then(|| vec![SecurityRequirement::new(SCHEME, [""; 0])]);
}

#[cfg(test)]
mod tests {
    use std::{env, fs};

    #[test]
    fn the_committed_document_is_the_generated_one() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/openapi.json");
        if env::var_os("AENV_BLESS").is_some() {
            fs::write(path, super::openapi()).unwrap();
        }
        let is_current = fs::read_to_string(path).unwrap() == super::openapi();
        assert!(is_current, "docs/openapi.json is out of date: run this test with AENV_BLESS=1");
    }
}

//! The OpenAPI document: what each route declares, and the failures that follow from its shape.

use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use utoipa::OpenApi;
use utoipa::openapi::path::Operation;
use utoipa::openapi::security::{ApiKey, ApiKeyValue, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Ref, RefOr, ResponseBuilder};

use crate::routes;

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

/// The API's OpenAPI 3.1 document, in JSON. It leaves out what the proxy passes on to a sandbox.
pub fn openapi() -> String {
    let mut document = Skeleton::openapi();
    for (router, keyed) in [(routes::keyed(), true), (routes::open(), false)] {
        let mut part = router.into_openapi();
        for (path, item) in &mut part.paths.paths {
            for operation in [&mut item.get, &mut item.post, &mut item.put, &mut item.delete] {
                operation.iter_mut().for_each(|operation| complete(operation, path, keyed));
            }
        }
        document.merge(part);
    }
    let key = SecurityScheme::ApiKey(ApiKey::Header(ApiKeyValue::new("X-API-Key")));
    document.components.get_or_insert_default().add_security_scheme(SCHEME, key);
    document.to_pretty_json().expect("it has only JSON in it") + "\n"
}

/// Gives this document.
#[utoipa::path(get, path = "/openapi.json", operation_id = "getOpenApi", responses((status = 200, description = "The document", body = Object)))]
pub(crate) async fn serve() -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], openapi())
}

fn complete(operation: &mut Operation, path: &str, keyed: bool) {
    let failures = [
        ("400", true, "The request is malformed, past a limit, or asks for what is not supported"),
        ("401", keyed, "The API key is missing or wrong"),
        ("404", path.contains('{'), "What the path names does not exist"),
        ("413", operation.request_body.is_some(), "The body is too large"),
        ("429", true, "The node has no room, or the server too many connections"),
        ("500", keyed, "The node failed"),
        ("507", keyed && operation.request_body.is_some(), "The host's disk is full"),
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
    operation.security = keyed.then(|| vec![SecurityRequirement::new(SCHEME, [""; 0])]);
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

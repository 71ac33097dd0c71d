//! The names under which pulled images are kept, so that an image's reference can stand for a template.

use image_oci::{Digest, Reference};
use node_store::Names;
use snapshot_repo::Name;

use crate::error::{Error, Result};

/// The name under which an image is pulled. No two images have the same.
pub(crate) fn name_of_image(image: &Reference) -> Name {
    let short_hash = |text: &str| Digest::of(text).hex()[..10].to_owned();
    let origin = format!("{}/{}", image.registry(), image.repository());
    let template = format!("{}-{}", sanitized(last_component(image), "_"), short_hash(&origin));
    let with_tag = |tag: &str| format!("{template}:{tag}").parse::<Name>();
    let version = image.version();
    let name = match with_tag(&version) {
        _ if version == "latest" => with_tag("default"),
        Ok(name) if version != "default" && name.build().is_none() => Ok(name),
        // The version is no valid tag, or would be taken for another.
        _ => with_tag(&format!("{:.19}-{}", sanitized(&version, "_."), short_hash(&version))),
    };
    name.expect("it has only the characters that a name may have")
}

/// `text` in lower case, with a hyphen for each character that is not a letter, a digit or one of `allowed`.
fn sanitized(text: &str, allowed: &str) -> String {
    let replace = |c: char| {
        if c.is_ascii_alphanumeric() || allowed.contains(c) { c.to_ascii_lowercase() } else { '-' }
    };
    text.chars().map(replace).take(100).collect()
}

fn last_component(image: &Reference) -> &str {
    image.repository().rsplit('/').next().unwrap_or_default()
}

/// Whether `text` stands for `name`: as the whole name, as its template, or as the image that it was pulled from.
pub fn is_named(name: &Name, text: &str) -> bool {
    let is_its_image = || text.parse().is_ok_and(|image| name_of_image(&image) == *name);
    text == name.template() || text == name.to_string() || is_its_image()
}

/// The names that `text` may stand for, in order: the text as a name, and then as a pulled image's reference.
pub fn meanings(text: &str) -> impl Iterator<Item = Name> + use<> {
    text.parse().ok().into_iter().chain(text.parse().ok().as_ref().map(name_of_image))
}

/// Refuses a new name that is also a pulled image's short reference, since lookups would then find the name in
/// place of the image. `exists` says whether a name is in the repository.
pub(crate) async fn check_hides_no_image<F: Future<Output = Result<bool>>>(
    name: &Name,
    exists: impl Fn(Name) -> F,
) -> Result<()> {
    let text = name.to_string();
    let text = text.strip_suffix(":default").unwrap_or(&text);
    let Ok(image) = text.parse::<Reference>() else { return Ok(()) };
    if exists(name_of_image(&image)).await? && !exists(name.clone()).await? {
        return Err(Error::Invalid(format!(
            "{text} means the pulled image {image}: choose another name, or delete that image first"
        )));
    }
    Ok(())
}

/// Refuses to pull an image whose short reference is already the name of a template or a snapshot.
pub(crate) async fn check_image_not_hidden(names: &Names, image: &Reference) -> Result<()> {
    let last = last_component(image);
    for text in [format!("{last}:{}", image.version()), last.to_owned()] {
        let is_its_reference =
            text.parse().is_ok_and(|it| name_of_image(&it) == name_of_image(image));
        if let Ok(name) = text.parse()
            && is_its_reference
            && names.look_up(&name).await?.is_some()
        {
            return Err(Error::Invalid(format!(
                "{text} is the name of a template or a snapshot, and would not start the image: delete that first"
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn images_that_differ_in_any_way_get_different_names() {
        let name = |text: &str| name_of_image(&text.parse().unwrap()).to_string();
        assert_eq!(name("python:3.12"), name("docker.io/library/python:3.12"));
        assert!(
            name("a.test/swe/x.y__z").starts_with("x-y__z-")
                && name("python").ends_with(":default")
        );
        let pinned = format!("a@{}", Digest::of(""));
        let all =
            ["a", "a:default", "a:v1", "a:V1", "b/a", "a.test/a", "a.b", "a-b", &pinned].map(name);
        assert_eq!(std::collections::HashSet::<_>::from_iter(&all).len(), all.len());
    }
}

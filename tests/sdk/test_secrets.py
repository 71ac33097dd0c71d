"""Secrets through the SDK, and the limits of secrets and of network rules."""

import asyncio

import pytest
from e2b import AsyncSecret, Sandbox, Secret, SecretException

from harness.guest import each
from harness.server import assert_refused


def listed(limit=None):
    pages, found = Secret.list(limit=limit), []
    while pages.has_next:
        found += pages.next_items()
    return found


@pytest.fixture(autouse=True)
def no_secrets_are_left(server):
    yield
    for secret in listed():
        Secret.destroy(secret.name)


def test_a_secret_is_created_found_updated_and_destroyed():
    made = Secret.create("My_Key", "first", metadata={"team": "ż"})
    assert (made.name, made.version, Secret.fill(made)) == ("my_key", 1, "${e2b.secrets.my_key}")
    assert Secret.get_info("MY_KEY") == Secret.get_info(made.secret_id) == made
    with pytest.raises(SecretException, match="already"):
        Secret.create("my_key", "other")

    updated = Secret.update(made.secret_id, "second")
    assert (updated.version, updated.metadata, updated.placeholder) == (2, made.metadata, None)
    assert Secret.update("my_key", "third", metadata={"a": "b"}).metadata == {"a": "b"}

    assert Secret.destroy("my_key") and not Secret.destroy("my_key") and not Secret.exists("my_key")
    assert Secret.create("my_key", "anew").version == 1 and not Secret.exists(made.secret_id)


def test_secrets_are_listed_in_pages_and_a_randomized_placeholder_stays():
    made = [Secret.create(f"key-{n}", "value", randomized_placeholder=n == 1) for n in range(5)]
    assert listed(limit=2) == made[::-1]
    assert Secret.fill(made[1]).startswith("${e2b.secrets.v2.")
    assert Secret.update("key-1", "next").randomized_placeholder
    assert asyncio.run(AsyncSecret.get_info("key-1")).placeholder == made[1].placeholder


def test_changes_at_the_same_time_lose_nothing(server):
    create = lambda _: server.api.post("/secrets", json={"name": "key", "value": "0"}).status_code
    assert sorted(each(create, range(8))) == [201] + [409] * 7
    versions = each(lambda n: Secret.update("key", str(n)).version, range(8))
    assert sorted(versions) == list(range(2, 10)) and Secret.get_info("key").version == 9


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"name": "../names"}, "letters, digits"),
        ({"name": "sec_key"}, "does not start with sec_"),
        ({"name": "a" * 129}, "1 to 128"),
        ({"value": ""}, "must not be empty"),
        ({"value": "\ufeff\r\n"}, "must not be empty"),
        ({"value": "123456\n7"}, "one line of printable ASCII"),
        ({"value": "123456é"}, "one line of printable ASCII"),
        ({"value": 123456}, "must be a string"),
        ({"value": "123456" * 3000}, "limit of 16384"),
        ({"metadata": {str(n): "" for n in range(33)}}, "limit of 32"),
        ({"metadata": {str(n): "a" * 1024 for n in range(9)}}, "limit of 8192"),
    ],
)
def test_a_bad_secret_is_refused_without_its_value(server, fields, cause):
    answer = server.api.post("/secrets", json={"name": "key", "value": "123456"} | fields)
    assert_refused(answer, 400, cause)
    assert "123456" not in answer.text and listed() == []


def setting(**headers):
    return [{"transform": {"headers": headers}}]


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"*": setting(A="b")}, "*.domain"),
        ({f"{n}.test": setting(A="b") for n in range(11)}, "limit of 10"),
        ({"a.test": setting(A="b") * 2}, "limit is 1"),
        ({"a.test": setting(), "A.test": setting()}, "has a rule already"),
        ({"a.test": setting(**{f"H{n}": "" for n in range(21)})}, "limit of 20"),
        ({"a.test": setting(A="${e2b.secrets.key")}, "unclosed"),
        ({"a.test": [{"transform": {"body": "x"}}]}, "unknown field `body`"),
    ],
)
def test_bad_rules_are_refused(server, rules, cause):
    body = {"templateID": "base", "network": {"rules": rules}}
    assert_refused(server.api.post("/sandboxes", json=body), 400, cause)
    assert Sandbox.list().next_items() == []

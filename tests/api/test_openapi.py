"""Requests drawn from the OpenAPI document never get a 5xx, and replies match the document."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from tests.api.harness import scripted_gateway

# Other names for routes that are covered.
ALIASES = [
    "/chat/completions",
    "/completions",
    "/responses",
    "/embeddings",
    "/models",
    "/v1/health",
]


@pytest.fixture(scope="module")
def document(chat_model):
    with scripted_gateway(chat_model) as gateway:
        config = schemathesis.Config.from_dict(
            {"seed": 0, "request-timeout": 60, "phases": {"coverage": {"enabled": False}}}
        )
        yield schemathesis.openapi.from_url(f"{gateway.url}/openapi.json", config=config)


schema = schemathesis.pytest.from_fixture("document").exclude(path=ALIASES)


@schema.parametrize()
@settings(
    max_examples=15,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
def test_no_request_breaks_the_server(case):
    case.call_and_validate(
        checks=[not_a_server_error, content_type_conformance, response_schema_conformance]
    )

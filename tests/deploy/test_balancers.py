"""The shipped HAProxy and nginx configs, and the chart's router, before two real servers."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

from shardline.kernels.batch import PAGE_TOKENS
from tests.deploy.names import NameServer
from tests.deploy.tools import DEPLOY, edited, free_ports, render, tool
from tests.deploy.traffic import KEYS, STEP_SECONDS, ask, client_of, load, question
from tests.support.server import Program, wait_for

# As root, nginx would hand its workers to a user who cannot enter the test's folder.
NGINX_MAIN = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; scgi_temp_path scgi; uwsgi_temp_path uwsgi;
    include shardline.conf;
}
"""


def is_healthy(url):
    with suppress(httpx.TransportError), client_of(url) as client:
        return client.get("/health").is_success


def router_config(pair, port, names):
    """Pods differ in their addresses, and these servers in their ports, so each has a name."""
    [config] = [
        each["data"]["haproxy.cfg"]
        for each in render("production")
        if "haproxy.cfg" in each.get("data", ())
    ]
    pods = (
        r"(    server-template pod) 64 llm-shardline-ingress-servers.ai.svc.cluster.local:8080(.*)"
    )
    both = "\n".join(rf"\g<1>{n}- 2 pods{n}.test:{port}\2" for n, port in enumerate(pair.ports))
    config, count = re.subn(pods, both, config)
    assert count == 2
    config = config.replace("parse-resolv-conf", f"nameserver test {names.address}")
    return config.replace("llm-shardline:8080", "127.0.0.1:1").replace(':8080"', f':{port}"')


@pytest.fixture(scope="module")
def balancers(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("balancers")
    haproxy, nginx, router = (f"127.0.0.1:{port}" for port in free_ports(3))
    names = NameServer()
    files = {
        "router.cfg": router_config(pair, router.partition(":")[2], names),
        "haproxy.cfg": edited(DEPLOY / "haproxy.cfg", pair.addresses | {" :8080": f" {haproxy}"}),
        "shardline.conf": edited(DEPLOY / "nginx.conf", pair.addresses | {" 8080": f" {nginx}"}),
        "nginx.conf": NGINX_MAIN,
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    with names, ExitStack() as stack:
        pod = {"POD_IP": "127.0.0.1"}
        stack.enter_context(Program(tool("haproxy"), "-f", folder / "router.cfg", env=pod))
        stack.enter_context(Program(tool("haproxy"), "-f", folder / "haproxy.cfg"))
        stack.enter_context(
            Program(tool("nginx"), "-e", "stderr", "-p", folder, "-c", "nginx.conf")
        )
        urls = {
            "haproxy": f"http://{haproxy}",
            "nginx": f"http://{nginx}",
            "router": f"http://{router}",
        }
        wait_for(lambda: all(map(is_healthy, urls.values())), "the balancers", 30)
        yield urls


@pytest.fixture(params=["haproxy", "nginx", "router"])
def url(balancers, request):
    return balancers[request.param]


def server_of(pair, request_id):
    logged = wait_for(lambda: [s for s in pair.servers if request_id in s.log], "a request's line")
    return pair.servers.index(*logged)


def test_tokens_arrive_as_they_are_made(url):
    # The reply is too short to fill a proxy's buffer, so a buffered one would arrive at once.
    tokens = 24
    body = {"prompt": "a", "n_predict": tokens, "stream": True, "ignore_eos": True}
    with client_of(url) as client, client.stream("POST", "/completion", json=body) as reply:
        arrivals = [time.monotonic() for _ in reply.raise_for_status().iter_raw()]
    assert len(arrivals) > tokens / 3
    assert arrivals[-1] - arrivals[0] > tokens * STEP_SECONDS / 3


@pytest.mark.parametrize(
    "header",
    [
        "X-Conversation-Id",
        "X-Claude-Code-Session-Id",
        "session-id",
        "X-Session-Id",
        "x-session-affinity",
    ],
)
def test_turns_return_to_their_cache(pair, url, header):
    def converse(key):
        headers = {"X-Api-Key": KEYS[0], header: key}  # all conversations share one key
        messages, servers, known = [], set(), 0
        for turn in range(3):
            messages.append({"role": "user", "content": f"{key} {header} {url} {turn}"})
            with client_of(url, **headers) as client:  # a new connection must not matter
                request_id, usage = ask(client, question(2, messages))
            assert usage["prompt_tokens_details"]["cached_tokens"] >= known - PAGE_TOKENS
            known = usage["prompt_tokens"]
            servers.add(server_of(pair, request_id))
            messages.append({"role": "assistant", "content": "Yes."})
        [server] = servers
        return server

    with ThreadPoolExecutor(len(KEYS)) as pool:
        assert set(pool.map(converse, KEYS)) == {0, 1}


def test_other_requests_of_one_key_avoid_a_busy_server(pair, url):
    body = question(3000, stream=True)
    with client_of(url) as client:
        with client.stream("POST", "/v1/chat/completions", json=body) as long:
            [idle] = {server_of(pair, ask(client, question(1))[0]) for _ in range(6)}
        assert server_of(pair, long.headers["X-Request-Id"]) != idle


def test_a_client_that_leaves_frees_its_place(pair, url):
    def cancelled():
        return sum(server.log.count('outcome="cancelled"') for server in pair.servers)

    before = cancelled()
    with client_of(url) as client, pytest.raises(httpx.ReadTimeout):
        ask(client, question(3000), timeout=httpx.Timeout(30, read=1))
    wait_for(lambda: cancelled() == before + 1, "the server to notice", 30)


def test_the_largest_body_passes_and_metrics_do_not(balancers, url):
    with client_of(url) as client:
        ask(client, question(1, padding="x" * (15 << 20)))
        # The chart leaves them to the API key and to `monitoring.publicMetrics`.
        assert client.get("/metrics").status_code == (200 if url == balancers["router"] else 404)


def test_a_rolling_restart_under_load_loses_no_request(pair, balancers):
    with load(balancers.values(), clients=4) as ids:
        wait_for(lambda: len(ids) >= 16, "the load")
        for index in range(2):
            pair.restart(index)
            time.sleep(2)  # for HAProxy's next health check
            pair.servers[index].wait_for_log('outcome="ok"')
    print(f"{len(ids)} requests, none lost")

"""What the fleet is sent for a request with pictures."""

import base64
import random
import threading
from urllib.parse import quote

import pytest

from shardline.gateway.generation import darkroom
from shardline.gateway.pictures import decoding
from shardline.gateway.pictures.geometry import Proportional, Stretched, Tiled
from tests.api.harness import scripted_gateway
from tests.pictures.drawings import data_url, encoded, noise, part, saved, text, user

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
COUNTS = {CHAT: "/input_tokens", MESSAGES: "/count_tokens", RESPONSES: "/input_tokens"}
WIDE, TALL = noise(64, 32), noise(32, 96, seed=1)
PARTS_ONLY = (
    "{% for m in messages %}{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}\n\n"
    "{% endfor %}"
)
ALSO_STRINGS = (
    "{% if messages[0].content is string %}user: {{ messages[0].content }}\n"
    f"{{% else %}}{PARTS_ONLY}{{% endif %}}"
)
every_dialect = pytest.mark.parametrize("path", COUNTS)


def rows(count):
    return f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>"


def conversation(path, question, result=None):
    """Both are lists of texts and pictures. The second is a tool's."""

    def one(item):
        if isinstance(item, str):
            return text(item) | ({"type": "input_text"} if path == RESPONSES else {})
        return {
            CHAT: part(item),
            MESSAGES: {"type": "image", "source": {"type": "base64", "data": encoded(item)}},
            RESPONSES: {"type": "input_image", "image_url": data_url(item)},
        }[path]

    turns, found = [user(*map(one, question))], list(map(one, result or ()))
    call = {"name": "look", "arguments": "{}"}
    turns += {
        CHAT: [
            {"role": "assistant", "tool_calls": [{"id": "1", "function": call}]},
            {"role": "tool", "tool_call_id": "1", "content": found},
        ],
        MESSAGES: [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look"}]},
            user({"type": "tool_result", "tool_use_id": "1", "content": found}),
        ],
        RESPONSES: [
            {"type": "function_call", "call_id": "1", **call},
            {"type": "function_call_output", "call_id": "1", "output": found},
        ],
    }[path] * bool(result)
    return {"input" if path == RESPONSES else "messages": turns}


def assert_shown(gateway, *images):
    """These pictures, and no other tokens, are placeholders in the last request."""
    request = gateway.fleet.requests[-1]
    assert [each.pixels for each in request.pictures] == [image.tobytes() for image in images]
    assert [each.size for each in request.pictures] == [image.size[::-1] for image in images]
    grids = [(image.height // 32, image.width // 32) for image in images]
    assert [each.grid for each in request.pictures] == grids
    start, pad, end = gateway.fleet.tokenizer.encode(rows(1))
    for token, places in (
        (start, [each.start - 1 for each in request.pictures]),
        (pad, [place for each in request.pictures for place in range(each.start, each.stop)]),
        (end, [each.stop for each in request.pictures]),
    ):
        assert [place for place, each in enumerate(request.prompt) if each == token] == places


@every_dialect
def test_pictures_keep_their_places_in_turns_and_tool_results(gateway, path):
    body = conversation(path, ["a", "b", WIDE, "c", TALL, WIDE], ["d", TALL])
    gateway.post(path, **body)
    assert_shown(gateway, WIDE, TALL, WIDE, TALL)
    assert f"a\nb{rows(2)}c{rows(3)}{rows(2)}<|im_end|>" in gateway.fleet.prompt
    assert f"tool\nd{rows(3)}<|im_end|>" in gateway.fleet.prompt
    counted = gateway.post(path + COUNTS[path], **body)["input_tokens"]
    assert counted == len(gateway.fleet.requests[-1].prompt)


@every_dialect
def test_quoted_markers_stay_text_beside_real_pictures(gateway, path):
    marker = gateway.http.get("/props").json()["media_marker"]
    quotes = [marker, rows(1), "<|image_pad|>", "<|vision_start|>", "<picture-0>", "<|", "a"]
    rng = random.Random(0)
    for _ in range(15):
        question, result = (
            [rng.choice([WIDE, TALL, *quotes]) for _ in range(rng.randint(1, 6))] for _ in range(2)
        )
        gateway.post(path, **conversation(path, question, result))
        assert_shown(gateway, *(each for each in question + result if not isinstance(each, str)))
        for items in question, result:
            spelled = (x if isinstance(x, str) else rows(2 + (x is TALL)) for x in items)
            assert "".join(spelled) in gateway.fleet.prompt.replace("\n", "")


def test_the_applied_template_goes_to_completion_with_its_pictures(gateway):
    body = conversation(CHAT, ["a", WIDE, "b", TALL])
    prompt = gateway.post("/apply-template", **body)["prompt"]
    assert "a<__media__>b<__media__>" in prompt
    gateway.post(CHAT, **body)
    marked = {"prompt_string": prompt, "multimodal_data": [encoded(WIDE), encoded(TALL)]}
    gateway.post("/completion", prompt=marked)
    chat, raw = gateway.fleet.requests
    assert (raw.prompt, raw.pictures) == (chat.prompt, chat.pictures)

    other = {"prompt_string": "<__media__>", "multimodal_data": [encoded(TALL)]}
    gateway.fleet.reset()
    gateway.post("/completion", prompt=[marked, "plain", other], n=2)
    assert [len(each.pictures) for each in gateway.fleet.requests] == [2, 2, 0, 0, 1, 1]
    assert_shown(gateway, TALL)
    error = gateway.refusal("/completion", prompt=marked | {"prompt_string": "<__media__>"})
    assert "has 2 pictures, and prompt_string has '<__media__>' 1 times" in error["message"]


@pytest.mark.parametrize("template", [PARTS_ONLY, ALSO_STRINGS], ids=["parts", "both"])
def test_a_template_that_takes_parts_lays_pictures_out(start, template):
    gateway = start(Tiled(32, 1, 64), api={"chat_template": template})
    gateway.post(CHAT, messages=[user(part(WIDE), text("b<image>"), part(WIDE))])
    mark = "<fake_token_around_image>"
    tiles = f"{mark}<row_1_col_1><image>{mark}<row_1_col_2><image>"
    whole = f"{tiles}\n\n{mark}<global-img><image>{mark}"
    assert gateway.fleet.prompt.endswith(f"user:{whole}b<image>{whole}\n")
    request = gateway.fleet.requests[-1]
    assert request.prompt.count(request.prompt[request.pictures[0].start]) == 6
    assert request.pictures[1].pixels == WIDE.crop((32, 0, 64, 32)).tobytes()
    gateway.post(CHAT, messages=[{"role": "user", "content": "Hello"}])
    assert gateway.fleet.prompt.endswith("user: Hello\n")


def test_real_templates_show_pictures_in_turns_and_results(start, shared):
    for path in sorted((shared / "conformance/templates").glob("*.jinja")):
        gateway = start(api={"chat_template": path.read_text()})
        gateway.post(CHAT, **conversation(CHAT, [WIDE, rows(1), TALL], ["b", WIDE]))
        assert_shown(gateway, WIDE, TALL, WIDE)
        assert rows(2) + rows(1) + rows(3) in gateway.fleet.prompt
        assert gateway.fleet.prompt.count("<|vision_start|>") == 4, path.name


def test_gemma_s_pictures_become_squares(start):
    gateway = start(Stretched(56, 2))
    gateway.post(CHAT, messages=[user(part(WIDE))])
    assert f"\n<start_of_image>{'<image_soft_token>' * 4}<end_of_image><" in gateway.fleet.prompt
    assert gateway.fleet.requests[-1].pictures[0].size == (56, 56)


def test_narrow_pictures_are_answered_within_a_small_limit(start):
    gateway = start(Proportional(32, 4, 4))
    gateway.post(CHAT, messages=[user(part(noise(305, 30)), part(noise(3, 2000)))])
    assert [each.grid for each in gateway.fleet.requests[-1].pictures] == [(1, 4), (4, 1)]


def test_base64_may_be_written_in_any_usual_way(gateway):
    data = saved(WIDE)
    data += bytes(-len(data) % 3 + 1)  # so that it has padding
    plain = base64.b64encode(data).decode()
    for url in (
        plain,
        f" DATA:image/jpg;charset=utf-8;BASE64, {plain}\n",
        "data:;base64," + base64.encodebytes(data).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + base64.urlsafe_b64encode(data).decode().rstrip("="),
        "data:image/png;base64," + quote(plain, safe=""),
    ):
        gateway.post(CHAT, messages=[user({"type": "image_url", "image_url": url})])
        assert_shown(gateway, WIDE)


@pytest.fixture
def developed(monkeypatch):
    """The threads in which pixels were decoded."""
    threads, develop = [], decoding.develop

    def watched(*arguments):
        threads.append(threading.current_thread().name)
        return develop(*arguments)

    monkeypatch.setattr(decoding, "develop", watched)
    return threads


def test_a_picture_is_decoded_once_for_each_key_while_there_is_room(start, developed, monkeypatch):
    gateway = start(api={"api_keys": ("a", "b")})
    monkeypatch.setattr(darkroom, "KEPT_BYTES", 2 * len(WIDE.tobytes()))
    twin, counts = noise(64, 32, seed=2), []
    for key, image in zip("aaabaa", (WIDE, WIDE, twin, WIDE, twin, WIDE), strict=True):
        gateway.http.headers["Authorization"] = f"Bearer {key}"
        gateway.post(CHAT, messages=[user(part(image), part(image))])
        assert_shown(gateway, image, image)
        counts.append(len(developed))
    assert counts == [1, 1, 2, 3, 3, 4]
    assert all(name.startswith("pictures") for name in developed)
    first, again, other = (each.pictures[0].digest for each in gateway.fleet.requests[:3])
    assert first == again != other


@pytest.mark.filterwarnings("ignore:::PIL.*")
def test_limits_are_met_before_any_pixel_is_decoded(start, developed):
    gateway = start(image_max_bytes=7000, image_max_pixels=4000, image_max_count=2)
    for parts, words in (
        ([part(TALL)], "7000 bytes (--image-max-bytes)"),
        ([part(WIDE.resize((80, 80), 0).convert("1"))], "4000 pixels (--image-max-pixels)"),
        ([part(WIDE)] * 2, "2 pictures (--image-max-count)"),
        ([part(b"<svg/>")], "none of PNG"),
        ([part("data:image/png;base64,AAAAA")], "base64"),
        ([part("data:image/svg+xml,<svg/>")], "data:image/png;base64,"),
        ([part("file://" + "%20" * 6000)], "16384 characters"),
        ([part("")], "damaged"),
        ([{"type": "input_image", "file_id": "f"}], "stores no files"),
        ([{"type": "input_audio"}], "text and pictures only"),
    ):
        error = gateway.refusal(CHAT, messages=[user(part(WIDE)), user(*parts)])
        assert words in error["message"] and error["param"] == "messages[1].content"
    gateway.fleet.context = 10
    assert gateway.refusal(CHAT, messages=[user(part(WIDE))])["n_ctx"] == 10
    assert not developed and not gateway.fleet.requests


def test_pixels_count_as_memory_for_each_choice(start, developed):
    gateway = start(Stretched(1024, 2))
    error = gateway.refusal(CHAT, messages=[user(part(WIDE))], n=100)
    assert "256 MiB of the gateway's memory" in error["message"] and not developed
    gateway.post(CHAT, messages=[user(part(WIDE))], n=2)


@every_dialect
def test_a_picture_that_is_cut_short_is_refused_also_in_a_stream(gateway, path):
    body = conversation(path, [saved(WIDE)[:3000]])
    assert "the picture is damaged" in gateway.refusal(path, stream=True, **body)["message"]


def test_the_server_says_whether_it_takes_pictures(gateway, seeing_model):
    def claims(server):
        listed = server.http.get("/v1/models").json()
        return [
            server.http.get("/props").json()["modalities"]["vision"],
            "image" in listed["data"][0]["architecture"]["input_modalities"],
            "multimodal" in listed["models"][0]["capabilities"],
        ]

    assert all(claims(gateway))
    with scripted_gateway(seeing_model) as blind:
        assert not any(claims(blind))
        marked = {"prompt_string": "<__media__>", "multimodal_data": [encoded(WIDE)]}
        bodies = {path: conversation(path, [WIDE]) for path in COUNTS}
        for path, body in (bodies | {"/completion": {"prompt": marked}}).items():
            assert "--mmproj" in blind.refusal(path, **body)["message"]

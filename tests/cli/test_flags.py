"""From a command line and its variables to settings."""

import math
import random
import re
import subprocess
import sys
from dataclasses import asdict

import pytest
from msgspec.structs import asdict as struct_as_dict

from shardline.cli.flags import BENCH, SERVE
from shardline.cli.main import COMMANDS
from shardline.cli.parser import IGNORED, UsageError, parse
from shardline.cli.refusals import conflicts
from shardline.cli.settings import api_settings, fleet_settings, placement_settings
from shardline.engine.placement.patterns import DENSE_FFN, EXPERTS
from shardline.engine.placement.settings import PlacementSettings
from shardline.engine.request import Sampling
from shardline.fleet.settings import FleetSettings
from shardline.gateway.settings import ApiSettings
from shardline.model.rope import RopeOverride

FLAGS = [flag for group in BENCH.values() for flag in group]


def options(line="", **variables):
    return parse(SERVE, line.split(), variables)


def settings(line="", **variables):
    given = options(f"-m model.gguf {line}", **variables)
    if faults := list(conflicts(given)):
        raise UsageError(*faults)
    placement = placement_settings(given)
    return placement, fleet_settings(given, placement), api_settings(given, vocab=512)


def test_no_flags_give_the_defaults():
    assert settings() == (PlacementSettings(), FleetSettings(needs_gpus=True), ApiSettings())


def test_flags_reach_their_settings():
    placement, fleet, api = settings(
        "--ctx_size=8192 -np 4 -ub 256 -b 512 -t 3 -dev cpu,CUDA1 -ngl 7 --replicas auto "
        "-ctk q8_0 -ctv q8_0 --launch-queues 2x -fitt 100,200 --link socket --max-queue 0 "
        "--step-timeout 1.5 --rope-scaling yarn --rope-freq-scale 0.25 --yarn-orig-ctx 32768 "
        "-a one,two --api-prefix /llm/ --no-slots --temp 0 --top-k -1 -l 5+1 -l 6-inf -s 7 -n 9 "
        '--no-cache-prompt -rea off --chat-template-kwargs {"a":1} --metrics'
    )
    assert placement == PlacementSettings(
        devices=("CPU", "CUDA1"), gpu_layers=7, replicas=None, pool_tokens=8192, max_running=4,
        step_tokens=256, most_step_tokens=512, kv_type="q8_0", threads=3, launch_queues="2x",
        margin_bytes=200 << 20,
    )  # fmt: skip
    rope = RopeOverride("yarn", 4.0, None, 32768)
    assert fleet == FleetSettings(rope, True, "socket", step_timeout=1.5, max_queue=0)
    assert api == ApiSettings(
        aliases=("one", "two"), api_prefix="/llm", slots=False, seed=7, max_tokens=9,
        sampling=Sampling(temperature=0, top_k=0, logit_bias={5: 1, 6: -math.inf}),
        cache_prompt=False, reasoning=False, chat_template_kwargs={"a": 1},
    )  # fmt: skip


def test_overrides_add_up_in_the_order_of_the_line():
    line = r"-ot a=cuda1,b\d{1,2}=CUDA_Host -ncmoe 2 -ot (?=c)=CPU_REPACK -cmoe -ncffn 1 -ncmoe 0"
    assert settings(line, LLAMA_ARG_OVERRIDE_TENSOR="d=CPU")[0].overrides == (
        ("a", "CUDA1"), (r"b\d{1,2}", "CPU"), (rf"blk\.(0|1){EXPERTS}", "CPU"), ("(?=c)", "CPU"),
        (EXPERTS, "CPU"), (rf"blk\.(0){DENSE_FFN}", "CPU"), ("d", "CPU"),
    )  # fmt: skip
    assert settings("-ncmoe 0 --op-offload -kvo", LLAMA_ARG_CPU_MOE="0") == settings()
    assert settings("-ncmoe 2000000000") == settings("-ncmoe 999")
    assert settings("--no-op-offload -nkvo")[0] == PlacementSettings(
        op_offload=False, kv_offload=False
    )


@pytest.mark.parametrize(
    ("line", "kv_type", "notice"),
    [
        ("-ctk q4_0 -ctv q4_0", "q4_0", None),
        ("-ctk q8_0 -ctv q4_0", "q8_0/q4_0", None),
        ("-ctv q8_0", "f16/q8_0", None),
        ("-ctk q5_1 -ctv iq4_nl", "q8_0", "-ctk q5_1 runs as q8_0 and -ctv iq4_nl runs as q8_0."),
        ("-ctk bf16 -ctv q4_0", "f16/q4_0", "-ctk bf16 runs as f16."),
    ],
)
def test_cache_types_mix_and_a_missing_one_is_replaced_aloud(caplog, line, kv_type, notice):
    caplog.set_level("INFO")
    assert settings(line)[0].kv_type == kv_type
    assert [message.split(", so ")[1] for message in caplog.messages] == [notice] * bool(notice)


def test_llama_servers_words_for_automatic_change_nothing():
    line = "-np -1 -t -1 -ngl auto -s -1 -n -1 -rea auto --rope-freq-base 0 -sm layer -fit"
    assert settings(line) == settings()
    assert settings("-ngl -1 -fa -1 -rea -1 --reasoning-effort default") == settings()
    assert settings("-ngl -2") == settings("-ngl all") != settings()


def test_the_further_samplers_reach_their_settings(caplog):
    line = (
        "--typical 0.9 --top-nsigma 1.5 --xtc-probability 0.5 --xtc-threshold 0.2 --dry-base 2 "
        "--dry-multiplier 0.8 --dry-allowed-length 3 --dry-penalty-last-n -1 "
        r"--dry-sequence-breaker a --dry-sequence-breaker none --dry-sequence-breaker \n\x41é\q "
        "--dry-sequence-breaker , --samplers Top-K;tfs_z;temp;dry;"
    )
    assert settings(line)[2].sampling == Sampling(
        typical_p=0.9, top_n_sigma=1.5, xtc_probability=0.5, xtc_threshold=0.2, dry_base=2,
        dry_multiplier=0.8, dry_allowed_length=3, dry_penalty_last_n=-1,
        dry_sequence_breakers=("\nAé\\q", ","), samplers=("top_k", "temperature", "dry"),
    )  # fmt: skip
    assert caplog.messages == ["Skipping samplers that Shardline lacks: 'tfs_z'"]
    assert settings("--sampler-seq tm")[2].sampling.samplers == ("temperature", "min_p")
    assert settings("--sampler-seq edskypmxt") == settings()
    assert settings("--dry-sequence-breaker none")[2].sampling.dry_sequence_breakers == ()


def test_a_flag_that_took_any_value_still_starts_and_says_what_is_wrong():
    assert options("--dry-base 0") == {
        IGNORED: ["--dry-base (expected a number from 1 to 2147483647, not '0')"]
    }


@pytest.mark.parametrize(
    ("line", "variables"),
    [
        ("--reasoning-preserve", {"preserve_reasoning": True}),
        ("--reasoning-effort high", {"reasoning_effort": "high"}),
        ('--no-reasoning-preserve --chat-template-kwargs {"a":null,"preserve_reasoning":true}',
         {"a": None, "preserve_reasoning": False}),
        ('--chat-template-kwargs {"reasoning_effort":"low"} --reasoning-effort default', {}),
    ],
)  # fmt: skip
def test_reasoning_flags_set_the_templates_variables(line, variables):
    assert settings(line)[2].chat_template_kwargs == variables


def test_cors_flags_reach_their_settings():
    given = ["--cors-origins", "https://a.example, http://b:3000", "--cors-methods", "GET, PUT"]
    given += ["-m", "m", "--cors-headers", "X-Api-Key", "--cors-credentials", "--spm-infill"]
    assert api_settings(parse(SERVE, given, {}), vocab=512) == ApiSettings(
        cors_origins=("https://a.example", "http://b:3000"), cors_methods=("GET", "PUT"),
        cors_headers=("X-Api-Key",), cors_credentials=True, spm_infill=True,
    )  # fmt: skip
    with pytest.raises(UsageError, match="LLAMA_ARG_CORS_HEADERS: expected ASCII words"):
        options(LLAMA_ARG_CORS_HEADERS="a\r\nSet-Cookie:b")


@pytest.mark.parametrize(
    ("variables", "field", "value"),
    [
        ({"LLAMA_ARG_CORS_ORIGINS": "localhost"}, "cors_origins", ("localhost",)),
        ({"LLAMA_ARG_CORS_ORIGINS": ""}, "cors_origins", ()),
        ({"LLAMA_ARG_API_KEY": "k"}, "api_keys", ("k",)),
        ({"LLAMA_ARG_ENDPOINT_SLOTS": "1", "LLAMA_ARG_NO_ENDPOINT_SLOTS": ""}, "slots", False),
    ],
)
def test_a_variable_that_restricts_access_acts(variables, field, value):
    assert getattr(settings(**variables)[2], field) == value


def test_an_editors_preset_stands_for_its_flags():
    assert options("--gpt-oss-120b-default") == options(
        "-hf ggml-org/gpt-oss-120b-GGUF --port 8013 -ub 2048 -np 2 -c 262144 "
        "--temp 1 --top-p 1 --top-k 0 --min-p 0.01"
    )
    assert options("--fim-qwen-1.5b-default --port 9000", LLAMA_ARG_CTX_SIZE="8") == options(
        "-hf ggml-org/Qwen2.5-Coder-1.5B-Q8_0-GGUF -hff qwen2.5-coder-1.5b-q8_0.gguf "
        "--port 9000 -ub 1024 -b 1024 -c 0"
    )


@pytest.mark.parametrize("line", ["-dev none", "-dev CPU,CPU", "-ngl 0", "-dev none -ngl 99"])
def test_cpu_only_flags_never_look_at_a_gpu(line):
    assert not settings(line)[1].needs_gpus


def test_a_cluster_is_awaited_for_each_cpu_stage():
    assert settings("--ray-address head:6379 -dev CPU,CPU")[1].nodes == 2
    assert settings("--ray-address head:6379 -dev CPU,CPU --nodes 1")[1].nodes == 1


def test_a_flag_beats_its_variable():
    variables = {"LLAMA_ARG_CTX_SIZE": "broken", "LLAMA_ARG_HF_REPO": "a/b"}
    given = options("-c 64 -m /file --api-key y --api-key -z", LLAMA_ARG_PORT="1", **variables)
    assert str(given.pop("model")) == "/file"
    assert given == {"pool_tokens": 64, "api_keys": ("y", "-z"), "port": 1}
    with pytest.raises(UsageError, match="LLAMA_ARG_CTX_SIZE: expected a whole number"):
        options(**variables)


def test_keys_of_flags_variables_and_files_add_up(tmp_path):
    for name in "cde":
        (tmp_path / name).write_text(name)
    from_file = {"LLAMA_ARG_API_KEY_FILE": str(tmp_path / "e")}
    assert settings(**from_file)[2].api_keys == ("e",)
    line = f"--api-key-file {tmp_path}/c --api-key a --api-key-file {tmp_path}/d"
    assert settings(line, LLAMA_API_KEY="b", **from_file)[2].api_keys == tuple("abcde")
    with pytest.raises(UsageError, match="LLAMA_ARG_API_KEY_FILE: cannot read /absent"):
        options("--api-key a", LLAMA_ARG_API_KEY_FILE="/absent")


@pytest.mark.parametrize(
    ("variable", "value", "line"),
    [
        ("OFFLINE", "1", "--offline"),
        ("TEMPERATURE", "0.5", "--temp 0.5"),
        ("TOP_P", "0.5", "--top-p 0.5"),
        ("MIN_P", "0.5", "--min-p 0.5"),
        ("REPEAT_PENALTY", "2", "--repeat-penalty 2"),
        ("PRESENCE_PENALTY", "2", "--presence-penalty 2"),
        ("FREQUENCY_PENALTY", "2", "--frequency-penalty 2"),
        ("CHAT_TEMPLATE_KWARGS", '{"a":1}', '--chat-template-kwargs {"a":1}'),
        ("NO_ENDPOINT_SLOTS", "", "--no-slots"),
        ("NO_CACHE_PROMPT", "1", "--no-cache-prompt"),
    ],
)
def test_the_newest_llama_servers_variables_stand_for_their_flags(variable, value, line):
    assert options(**{f"LLAMA_ARG_{variable}": value}) == options(line)


@pytest.mark.parametrize(("word", "on"), [("1", True), ("enabled", True), ("Off", False)])
def test_variables_spell_booleans_in_several_ways(word, on):
    assert options(LLAMA_OFFLINE=word, LLAMA_ARG_CACHE_PROMPT=word, LLAMA_ARG_MODEL="") == {
        "offline": on,
        "cache_prompt": on,
    }


@pytest.mark.parametrize(
    "content", [b"one\ntwo", b"\xef\xbb\xbfone\r\n\r\n two \r\n", b"# keys\rone\rtwo\r"]
)
def test_key_files_are_read_as_people_save_them(tmp_path, content):
    (tmp_path / "keys").write_bytes(content)
    api = settings(f"--api-key-file {tmp_path}/keys", LLAMA_API_KEY="a, b")[2]
    assert api.api_keys == ("a", "b", "one", "two")


@pytest.mark.parametrize("content", [b"", b"\r\n", b"# none yet\n", "key".encode("utf-16")])
def test_a_key_file_without_a_key_never_leaves_the_server_open(tmp_path, content):
    (tmp_path / "keys").write_bytes(content)
    with pytest.raises(UsageError, match=r"--api-key-file: .*keys"):
        options(f"--api-key-file {tmp_path}/keys")


def test_harmless_and_neutral_flags_are_collected_for_one_notice():
    line = "--mlock -fa -tb 4 -fa on --mirostat 0 --dynatemp-range 0.0 --jinja -c 8"
    given = options(line, LLAMA_ARG_JINJA="0", LLAMA_ARG_CONTEXT_SHIFT="0")
    names = re.sub(r" [^-]\S*", "", line[:-5]) + " LLAMA_ARG_CONTEXT_SHIFT"
    assert given == {IGNORED: names.split(), "pool_tokens": 8}


def test_a_value_without_effect_still_takes_back_an_earlier_one():
    assert settings("-sm none -sm row") == settings("-sm row", LLAMA_ARG_SPLIT_MODE="none")
    assert settings("-sm none -sm row") == settings() != settings("-sm row -sm none")
    assert "context_shift" not in options("--context-shift --no-context-shift")


@pytest.mark.parametrize(
    ("name", "value"),
    [("LLAMA_ARG_JINJA", "0"), ("LLAMA_ARG_MMPROJ_URL", "a"), ("LLAMA_ARG_SSL_KEY_FILE", "a")],
)
def test_variables_are_refused_like_their_flags(name, value):
    with pytest.raises(UsageError, match=f"{name}: this is not supported"):
        options(**{name: value})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--lora a.gguf", "--lora: this is not supported"),
        ("--mmproj-url http://a", "--mmproj-url: .* pass it with --mmproj"),
        ("--mirostat 2", "--mirostat: this is not supported"),
        ("--no-jinja", "--no-jinja: this is not supported"),
        ("--host 127.0.0.1,::1", "--host: this is not supported. Give one"),
        ("--cache-list", "--cache-list: this is not supported. `hf cache ls`"),
        ("--license", "--license: this is not supported"),
        ("--completion-bash", "--completion-bash: this is not supported"),
        ("--embd-gemma-default", "this is not supported. Shardline does not run"),
        ("-sm rows", "expected none or layer"),
        ("-ctk q3_0", "-ctk: expected f16 or .* or q4_0, not 'q3_0'"),
        ("-ot exps", "-ot: expected PATTERN=DEVICE, such as exps=CPU, not 'exps'"),
        ("-ot ,", "-ot: expected PATTERN=DEVICE"),
        ("-ot a=CPU,(up=CPU", r"-ot: '\(up' is no regular expression: missing \)"),
        ("-ot a{99999999999}=CPU", "is no regular expression"),
        ("-ot exps=Vulkan0", "-ot: expected CPU or a GPU such as CUDA0 after the =, not 'Vulkan0'"),
        ("-ncmoe -1", "-ncmoe: expected a whole number from 0"),
        ("--ctx 8", "unknown flag --ctx"),
        ("--paralel 8", "Did you mean --parallel"),
        ("-n8", "unknown flag -n8"),
        ("other.gguf", "goes after -m"),
        ("-c", "-c needs a value"),
        ("-c 4k", "-c: expected a whole number, not '4k'"),
        ("--temp nan", "--temp: expected a number"),
        ("--port 70000", "from 0 to 65535"),
        ("-dev Vulkan0", "expected none, gpu, or a list"),
        ("-dev gpu -ngl 0", "rules out"),
        ("-ts 0,0", "above zero"),
        ("--launch-queues 8x", "expected auto or 0.25x"),
        ("--api-key ,", "empty"),
        ("--api-prefix llm", "such as /llm"),
        ("--chat-template-kwargs [1]", "a JSON object"),
        ("--chat-template-file /absent", "cannot read /absent"),
        ("--nodes 2", "needs --ray-address"),
        ("-l 512+1", "the model has 512 tokens"),
    ],
)
def test_a_bad_flag_is_named(line, message):
    with pytest.raises(UsageError, match=message):
        settings(line)


def test_any_command_line_parses_or_is_a_usage_error():
    rng, parsed = random.Random(0), 0
    names = [name for flag in FLAGS for name in flag.names]
    words = [
        "0",
        "1",
        "-1",
        "1e999",
        "9" * 5000,
        "nan",
        "on",
        "a,b",
        "/",
        "{",
        "é",
        "=",
        "1/0",
        "~x",
    ]
    for _ in range(3000):
        try:
            settings(" ".join(rng.choice(source) for source in (names, words) * rng.randint(1, 2)))
            parsed += 1
        except UsageError:
            pass
    assert parsed > 300


def test_no_two_flags_share_a_name():
    names = [name for flag in FLAGS for name in (*flag.names, *flag.variables)]
    assert len(names) == len(set(names))


def test_the_help_states_the_real_defaults():
    defaults = asdict(PlacementSettings()) | asdict(FleetSettings()) | struct_as_dict(Sampling())
    defaults["margin_bytes"] >>= 20
    stated = {
        flag.key: float(figure[1])
        for flag in FLAGS
        if flag.key in defaults and (figure := re.search(r"default: ([\d.]+)\)", flag.help or ""))
    }
    assert len(stated) > 10 and stated == {key: defaults[key] for key in stated}


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_loads_no_heavy_library(command):
    line = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "shardline.cli",
        *command.split(),
        "-h",
    ]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(f"usage: shardline {command}")
    assert not re.search(r"\| +(numpy|ray|fastapi|huggingface_hub)$", done.stderr, re.MULTILINE)


def test_every_flag_of_the_oracles_build_is_known_too(llama_cpp):
    text = subprocess.check_output([llama_cpp / "llama-server", "--help"], text=True)
    theirs = set()
    for spellings in re.findall(r"(?m)^-[\w.-]+(?:, +-[\w.-]+)*", text):
        theirs.update(spellings.replace(",", " ").split())
    unknown = theirs - {name for flag in FLAGS for name in flag.names}
    assert unknown == {"-----", "-h", "--help", "--usage", "--version"}


def test_the_manual_has_every_flag_and_variable(pytestconfig):
    manual = (pytestconfig.rootpath / "docs/cli.md").read_text()
    flags = [
        f for command in COMMANDS.values() for g in command.groups.values() for f in g if f.help
    ]
    names = {name for flag in flags for name in (*flag.names, *flag.variables)}
    assert names <= set(re.findall(r"[\w-]+", manual))

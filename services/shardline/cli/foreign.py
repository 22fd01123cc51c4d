"""llama-server's flags that Shardline lacks.

Those that cannot change a result are ignored with a notice. The others are refused by name, unless
their value is neutral. In the tables, a line holds spellings, then N for each value that they take.
"""

import re
from collections.abc import Callable, Iterator

from shardline.cli.parser import Flag
from shardline.cli.values import NoEffect, boolean

# These need no variables, since the log names every variable that is not read.
_HARMLESS = """
-tb --threads-batch --threads-http --numa N
-C --cpu-mask -Cr --cpu-range -Cb --cpu-mask-batch -Crb --cpu-range-batch N
--cpu-strict --cpu-strict-batch --prio --prio-batch --poll --poll-batch N
-lm --load-mode -lzm --lazy-mode --moe-cache-mib --moe-cache-cpu-share N
--mlock --mmap --no-mmap -dio --direct-io -ndio --no-direct-io --repack -nr --no-repack
--no-host --check-tensors
-kvu --kv-unified -no-kvu --no-kv-unified -cb --cont-batching -nocb --no-cont-batching
-bs --backend-sampling --swa-full --cache-idle-slots --no-cache-idle-slots --warmup --no-warmup
--cache-reuse -ctxcp --ctx-checkpoints --swa-checkpoints N
-cms --checkpoint-min-step -cpent --checkpoint-every-n-tokens N
-dt --defrag-thold --keep -sps --slot-prompt-similarity --slot-save-path N
-to --timeout --sse-ping-interval --tags N
--embedding --embeddings -e --escape --no-escape --props --reuse-port --perf --no-perf
-mmdev --mmproj-device --mtmd-batch-max-tokens N
--video-fps --video-timestamp-interval --video-ffmpeg-dir --tts-lang --tts-voice N
--path --ui-config --ui-config-file --webui-config --webui-config-file N
--media-allow-private-urls --ui-mcp-proxy-allow-private-urls --allow-unauthenticated-tools
--tools-runtime --connect-code N
--log-disable --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps
--log-file --log-prompts-dir --log-colors -lv --verbosity --log-verbosity N
--dynatemp-exp --mirostat-lr --mirostat-ent --adaptive-decay N
"""

# A drafter lives with the last stage, and measured acceptance sets the length of a draft.
_SPECULATION_TUNING = """
-lcs --lookup-cache-static -lcd --lookup-cache-dynamic N
-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl N
-devd --device-draft --spec-draft-device -otd --override-tensor-draft --spec-draft-override-tensor N
-cmoed --cpu-moe-draft --spec-draft-cpu-moe
-ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe N
-ctkd --cache-type-k-draft --spec-draft-type-k -ctvd --cache-type-v-draft --spec-draft-type-v N
-td --threads-draft --spec-draft-threads -tbd --threads-batch-draft --spec-draft-threads-batch N
-Cd --cpu-mask-draft --spec-draft-cpu-mask -Cbd --cpu-mask-batch-draft --spec-draft-cpu-mask-batch N
-Crd --cpu-range-draft --spec-draft-cpu-range --cpu-strict-draft --spec-draft-cpu-strict N
--cpu-strict-batch-draft --spec-draft-cpu-strict-batch N
--prio-draft --spec-draft-prio --prio-batch-draft --spec-draft-prio-batch N
--poll-draft --spec-draft-poll --poll-batch-draft --spec-draft-poll-batch N
--spec-draft-n-min --spec-draft-n-ubatch --spec-draft-sampling N
--spec-draft-p-min --draft-p-min --spec-draft-p-split --draft-p-split N
--spec-draft-backend-sampling --no-spec-draft-backend-sampling
--draft --draft-n --draft-max --draft-min --draft-n-min -cd --ctx-size-draft N
--spec-ngram-mod-n-min --spec-ngram-mod-n-match N
--spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits N
--spec-ngram-simple-size-n --spec-ngram-simple-min-hits N
--spec-ngram-map-k-size-n --spec-ngram-map-k-min-hits N
--spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-min-hits N
"""

# By what to do instead. A switch's opposite follows a slash. Then come the variable and, after an
# equals sign, the one value that changes nothing here.
_REFUSED = {
    "Merge it into the model file.": """
        --lora --lora-scaled --control-vector --control-vector-scaled N
        --lora-init-without-apply
        --control-vector-layer-range N N
        --override-kv N
    """,
    "Shardline writes only text, so leave it out.": """
        -mv --model-vocoder -hfv -hfrv --hf-repo-v -hffv --hf-file-v N
        --tts-use-guide-tokens
    """,
    "Requests share one pool, whose size is -c.": """
        --kv-unified-per-slot N LLAMA_ARG_KV_UNIFIED_PER_SLOT =0
    """,
    "Join machines with `shardline node` and --ray-address.": "--rpc N LLAMA_ARG_RPC",
    "Keep a split model's parts in one folder.": "--shard --ple N LLAMA_ARG_SHARD",
    "--help lists the samplers.": """
        --adaptive-target N =-1
        --dynatemp-range N =0
        --mirostat N =0
    """,
    "YaRN takes this constant from the file.": """
        --yarn-ext-factor N LLAMA_ARG_YARN_EXT_FACTOR =-1
        --yarn-attn-factor N LLAMA_ARG_YARN_ATTN_FACTOR =-1
        --yarn-beta-slow N LLAMA_ARG_YARN_BETA_SLOW =-1
        --yarn-beta-fast N LLAMA_ARG_YARN_BETA_FAST =-1
    """,
    "Send stop strings with each request.": "-r --reverse-prompt N",
    "Chat always runs the Jinja template and parses the reply.": """
        -sp --special
        --jinja / --no-jinja LLAMA_ARG_JINJA =on
        --prefill-assistant / --no-prefill-assistant LLAMA_ARG_PREFILL_ASSISTANT =on
        --skip-chat-parsing / --no-skip-chat-parsing LLAMA_ARG_SKIP_CHAT_PARSING =off
        --reasoning-budget-message N LLAMA_ARG_THINK_BUDGET_MESSAGE
    """,
    "Download the file and pass it with -m, or use -hf.": """
        -mu --model-url N LLAMA_ARG_MODEL_URL
        -dr --docker-repo N LLAMA_ARG_DOCKER_REPO
    """,
    "Download the file and pass it with --mmproj.": "-mmu --mmproj-url N LLAMA_ARG_MMPROJ_URL",
    "Shardline does not run EmbeddingGemma.": "--embd-gemma-default",
    "Put a proxy in front for TLS.": """
        --ssl-key-file N LLAMA_ARG_SSL_KEY_FILE
        --ssl-cert-file N LLAMA_ARG_SSL_CERT_FILE
    """,
    "Tools run in the client, never in the server.": """
        --tools N LLAMA_ARG_TOOLS
        --mcp-servers-config N LLAMA_ARG_MCP_SERVERS_CONFIG
        --mcp-servers-json N LLAMA_ARG_MCP_SERVERS_JSON
        -ag --agent / -no-ag --no-agent LLAMA_ARG_AGENT =off
        --ui-mcp-proxy --webui-mcp-proxy / --no-ui-mcp-proxy --no-webui-mcp-proxy \
            LLAMA_ARG_UI_MCP_PROXY =off
    """,
    "Shardline opens no tunnel.": "--connect LLAMA_ARG_CONNECT =off",
    "`hf cache ls` lists the cache.": "-cl --cache-list",
    "Shardline is under the Apache License 2.0.": "--license",
    "--help lists the flags.": "--completion-bash",
}


def _ignored(table: str, why: str = "") -> Iterator[Flag]:
    for line in table.strip().splitlines():
        names, takes_value = line.removesuffix(" N"), line.endswith(" N")
        yield Flag(names, names, None, "N" if takes_value else None, lambda _: NoEffect(why))


def _refused(table: str, advice: str) -> Iterator[Flag]:
    for line in table.strip().splitlines():
        line, _, neutral = line.strip().partition(" =")
        words = line.split()
        variable = words.pop() if words[-1].startswith("LLAMA_") else ""
        value = " ".join(word for word in words if word == "N") or None
        names, _, opposite = " ".join(word for word in words if word != "N").partition(" / ")
        parse = _refusal(advice, neutral)
        yield Flag(names, names, None, value, parse, variable, negatable=bool(opposite))
        if opposite:
            yield Flag(opposite, names, parse=parse if neutral == "on" else _ignore, implied="off")


def _ignore(text: str) -> NoEffect:
    return NoEffect()


def _refusal(advice: str, neutral: str) -> Callable[[str], NoEffect]:
    def parse(text: str) -> NoEffect:
        if neutral in ("on", "off"):
            text = "on" if boolean(text) else "off"
        if not neutral or re.sub(r"\.0*$", "", text) != neutral:
            raise ValueError(f"this is not supported. {advice}")
        return NoEffect()

    return parse


# fmt: off
FOREIGN = (
    *_ignored(_HARMLESS),
    *_ignored(_SPECULATION_TUNING),
    *(flag for advice, table in _REFUSED.items() for flag in _refused(table, advice)),
    # Old scripts give this one no value.
    Flag("-fa --flash-attn", "flash_attention", None, "N", _ignore, implied="on"),
    # The model decides whether this one is refused.
    Flag("--context-shift", "context_shift", None, None, lambda text: boolean(text) or NoEffect(),
         "LLAMA_ARG_CONTEXT_SHIFT", negatable=True),
    Flag("--no-context-shift", "context_shift", parse=_ignore),
)
# fmt: on

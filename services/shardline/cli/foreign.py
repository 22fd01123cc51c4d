"""llama-server's flags that Shardline lacks.

Those that cannot change a result are ignored with a notice. The others are refused by name, unless
their value is neutral. In the tables, a line holds a flag's spellings, then N if it takes a
value, then its variable.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from shardline.cli.parser import IGNORED, Flag
from shardline.cli.values import boolean, number

_HARMLESS = """
-tb --threads-batch N
--threads-http N LLAMA_ARG_THREADS_HTTP
-C --cpu-mask -Cr --cpu-range -Cb --cpu-mask-batch -Crb --cpu-range-batch N
--cpu-strict --cpu-strict-batch --prio --prio-batch --poll --poll-batch N
--numa N LLAMA_ARG_NUMA
--mlock LLAMA_ARG_MLOCK
--mmap --no-mmap LLAMA_ARG_MMAP
-dio --direct-io -ndio --no-direct-io LLAMA_ARG_DIO
--repack -nr --no-repack LLAMA_ARG_REPACK
--no-host --op-offload --no-op-offload --check-tensors
-kvu --kv-unified -no-kvu --no-kv-unified LLAMA_ARG_KV_UNIFIED
-cb --cont-batching -nocb --no-cont-batching LLAMA_ARG_CONT_BATCHING
-bs --backend-sampling LLAMA_ARG_BACKEND_SAMPLING
--swa-full LLAMA_ARG_SWA_FULL
--cache-reuse N LLAMA_ARG_CACHE_REUSE
-cram --cache-ram N LLAMA_ARG_CACHE_RAM
-ctxcp --ctx-checkpoints --swa-checkpoints N LLAMA_ARG_CTX_CHECKPOINTS
-cpent --checkpoint-every-n-tokens N LLAMA_ARG_CHECKPOINT_EVERY_NT
-dt --defrag-thold --keep -sps --slot-prompt-similarity --slot-save-path N
--cache-idle-slots --no-cache-idle-slots --no-context-shift --warmup --no-warmup
-to --timeout N LLAMA_ARG_TIMEOUT
--embedding --embeddings LLAMA_ARG_EMBEDDINGS
--no-skip-chat-parsing -e --escape --no-escape
--no-mmproj --no-mmproj-auto --mmproj-auto --mmproj-offload --no-mmproj-offload
--image-min-tokens --image-max-tokens --media-path --tags N
--webui --no-webui LLAMA_ARG_WEBUI
--ui --no-ui LLAMA_ARG_UI
--path --ui-config --ui-config-file --webui-config --webui-config-file N
--no-ui-mcp-proxy --no-webui-mcp-proxy --props --reuse-port --perf --no-perf
--log-disable --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps
--log-file N LLAMA_LOG_FILE
--log-colors -lv --verbosity --log-verbosity N
--xtc-threshold --dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker N
--dynatemp-exp --mirostat-lr --mirostat-ent --adaptive-decay N
--spec-draft-n-max --spec-draft-n-min --spec-draft-p-min --draft-p-min N
--draft --draft-n --draft-max --draft-min --draft-n-min N
"""

# By what to do instead. After an equals sign comes the one value that changes nothing here.
_REFUSED = {
    "Merge it into the model file.": """
        --lora --lora-scaled --control-vector --control-vector-scaled N
        --lora-init-without-apply --control-vector-layer-range
        --override-kv N
    """,
    "Shardline serves text only.": """
        -mm --mmproj N LLAMA_ARG_MMPROJ
        -mmu --mmproj-url N LLAMA_ARG_MMPROJ_URL
        -mv --model-vocoder -hfv -hfrv --hf-repo-v -hffv --hf-file-v N
        --tts-use-guide-tokens
    """,
    "Layers stay whole, with their caches; -ngl sets how many run on GPUs.": """
        -ot --override-tensor N LLAMA_ARG_OVERRIDE_TENSOR
        -nkvo --no-kv-offload
        -kvo --kv-offload LLAMA_ARG_KV_OFFLOAD =on
    """,
    "There is no speculative decoding.": """
        -md --model-draft --spec-draft-model N LLAMA_ARG_SPEC_DRAFT_MODEL
        -hfd -hfrd --hf-repo-draft --spec-draft-hf N LLAMA_ARG_SPEC_DRAFT_HF_REPO
        -ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl -devd --device-draft N
        --spec-type N LLAMA_ARG_SPEC_TYPE =none
        -ctkd --cache-type-k-draft --spec-draft-type-k N
        -ctvd --cache-type-v-draft --spec-draft-type-v N
        -lcs --lookup-cache-static -lcd --lookup-cache-dynamic N
        --spec-default
    """,
    "The samplers are penalties, top-k, top-p, min-p and temperature, in that order.": """
        --typical --typical-p N =1
        --top-nsigma --top-n-sigma --adaptive-target N =-1
        --xtc-probability --dry-multiplier --dynatemp-range --mirostat N =0
        --samplers N =penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature
        --sampler-seq --sampling-seq N =edskypmxt
    """,
    "YaRN takes this constant from the file.": """
        --yarn-ext-factor N LLAMA_ARG_YARN_EXT_FACTOR =-1
        --yarn-attn-factor N LLAMA_ARG_YARN_ATTN_FACTOR =-1
        --yarn-beta-slow N LLAMA_ARG_YARN_BETA_SLOW =-1
        --yarn-beta-fast N LLAMA_ARG_YARN_BETA_FAST =-1
    """,
    "Send stop strings with each request.": "-r --reverse-prompt N",
    "A reply ends when the context is full.": "--context-shift LLAMA_ARG_CONTEXT_SHIFT =off",
    "Chat always runs the Jinja template and parses the reply.": """
        --no-jinja --no-prefill-assistant -sp --special
        --jinja LLAMA_ARG_JINJA =on
        --prefill-assistant LLAMA_ARG_PREFILL_ASSISTANT =on
        --skip-chat-parsing LLAMA_ARG_SKIP_CHAT_PARSING =off
        --reasoning-budget-message N LLAMA_ARG_THINK_BUDGET_MESSAGE
    """,
    "Download the file and pass it with -m, or use -hf.": """
        -mu --model-url N LLAMA_ARG_MODEL_URL
        -dr --docker-repo N LLAMA_ARG_DOCKER_REPO
    """,
    "Name the preset's model with -m or -hf.": """
        --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default --fim-qwen-30b-default
        --fim-qwen-7b-spec --fim-qwen-14b-spec --gpt-oss-20b-default --gpt-oss-120b-default
        --vision-gemma-4b-default --vision-gemma-12b-default --embd-gemma-default
    """,
    "A server holds one model, and keeps it loaded.": """
        --models-dir N LLAMA_ARG_MODELS_DIR
        --models-preset N LLAMA_ARG_MODELS_PRESET
        --models-max N
        --models-autoload --no-models-autoload
        --sleep-idle-seconds N =-1
    """,
    "Put a proxy in front for TLS.": """
        --ssl-key-file N LLAMA_ARG_SSL_KEY_FILE
        --ssl-cert-file N LLAMA_ARG_SSL_CERT_FILE
    """,
    "Pages of any origin may call Shardline. Put a proxy in front to limit them.": """
        --cors-origins N LLAMA_ARG_CORS_ORIGINS =*
    """,
    "There is no such route.": """
        --rerank --reranking LLAMA_ARG_RERANKING =off
        --tools N LLAMA_ARG_TOOLS
        --spm-infill --ui-mcp-proxy --webui-mcp-proxy
    """,
    "Embeddings have unit length.": "--embd-normalize N =2",
    "`hf cache ls` lists the cache.": "-cl --cache-list",
    "Shardline is under the Apache License 2.0.": "--license",
    "--help lists the flags.": "--completion-bash",
}


def _flags(table: str, advice: str | None = None) -> list[Flag]:
    flags = []
    for line in table.strip().splitlines():
        line, _, neutral = line.strip().partition(" =")
        words = line.split()
        variable = words.pop() if words[-1].startswith("LLAMA_") else ""
        value = words.pop() if words[-1] == "N" else None
        flag = Flag(" ".join(words), IGNORED, None, value, str, variable)
        flags.append(replace(flag, parse=_refusal(advice, neutral)) if advice else flag)
    return flags


def _refusal(advice: str, neutral: str) -> Callable[[str], None]:
    def parse(text: str) -> None:
        if neutral in ("on", "off"):
            text = "on" if boolean(text) else "off"
        if not neutral or re.sub(r"\.0*$", "", text) != neutral:
            raise ValueError(f"this is not supported. {advice}")

    return parse


FOREIGN = (
    *_flags(_HARMLESS),
    *(flag for advice, table in _REFUSED.items() for flag in _flags(table, advice)),
    # Old scripts give this one no value.
    Flag("-fa --flash-attn", IGNORED, None, "N", str, "LLAMA_ARG_FLASH_ATTN", implied="on"),
    # These are refused once the model is open, with an `-ngl` that fits.
    Flag("-cmoe --cpu-moe", "cpu_experts", variable="LLAMA_ARG_CPU_MOE"),
    Flag("-ncmoe --n-cpu-moe", "cpu_experts", None, "N", number(int, 0), "LLAMA_ARG_N_CPU_MOE"),
)

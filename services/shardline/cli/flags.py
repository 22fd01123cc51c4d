"""The flags of each command. A key is the name of a settings field wherever there is one."""

from shardline.cli import overrides, values
from shardline.cli.foreign import FOREIGN
from shardline.cli.parser import Flag, Groups
from shardline.cli.picture_flags import PICTURES, PROJECTOR
from shardline.cli.presets import PRESETS
from shardline.cli.spec_flags import SPECULATION
from shardline.cli.values import automatic, boolean, choice, ignoring, number, tolerant
from shardline.engine.placement.patterns import DENSE_FFN, EXPERTS

_COUNT = number(int, 1)
_SECONDS = number(float, 0.001)
_FACTOR = number(float, 1e-6)
_SHARE = number(float, 0, 1)
_KV_TYPE = choice(*values.CACHE_TYPES)

# fmt: off
_MODEL = (
    Flag("-m --model", "model", "a GGUF file, or the first part of a split one",
         "FILE", values.path, "LLAMA_ARG_MODEL"),
    Flag("-hf -hfr --hf-repo", "model", "a repository on the Hugging Face hub (default quant: "
         "Q4_K_M); some safetensors are converted", "USER/REPO[:QUANT]", str, "LLAMA_ARG_HF_REPO"),
    Flag("-hff --hf-file", "hf_file", "the exact file in that repository",
         "FILE", str, "LLAMA_ARG_HF_FILE"),
    Flag("-hft --hf-token", "hf_token", "for a gated or private repository",
         "TOKEN", str.strip, "HF_TOKEN"),
    Flag("--offline", "offline", "use only the hub cache",
         variable="LLAMA_OFFLINE LLAMA_ARG_OFFLINE"),
    *PROJECTOR,
)

_SEVERAL = (
    Flag("--models-dir", "models_dir", "serve each GGUF file in this folder, and each folder with "
         "one, by its name", "DIR", values.path, "LLAMA_ARG_MODELS_DIR"),
    Flag("--models-preset", "models_preset", "an INI file with a section of flags for each model",
         "FILE", values.path, "LLAMA_ARG_MODELS_PRESET"),
    Flag("--models-max", "models_max", "the most that are loaded at once; 0 is no limit "
         "(default: 4)", "N", tolerant(number(int, 0)), "LLAMA_ARG_MODELS_MAX"),
    Flag("--models-memory-margin", "models_margin", "what stays free on a card that models share "
         "(default: 0)", "MIB", tolerant(values.mebibytes), "LLAMA_ARG_MODELS_MEMORY_MARGIN"),
    Flag("--models-autoload", "models_autoload", "a request loads its model (default)",
         None, tolerant(boolean), "LLAMA_ARG_MODELS_AUTOLOAD", negatable=True),
    Flag("--no-models-autoload", "models_autoload", "only POST /models/load does",
         None, tolerant(boolean), implied="off"),
    Flag("--sleep-idle-seconds", "sleep_seconds", "end a model's workers after this long without "
         "a request, until the next; also with -m; -1 is never (default)",
         "SECONDS", automatic(_SECONDS, "-1")),
)

_DEVICES = (
    Flag("-dev --device", "devices", "the stages in order, such as CUDA0,CUDA1 or CPU,CUDA0; none "
         "for the CPU alone; gpu for an automatic choice without the CPU (default: automatic)",
         "LIST", values.devices, "LLAMA_ARG_DEVICE"),
    Flag("--list-devices", "list_devices", "print the devices and exit"),
    Flag("-ngl --gpu-layers --n-gpu-layers", "gpu_layers", "how many of the last layers run on "
         "GPUs, counting the output head; or all; or auto or -1 (default)",
         "N", automatic(values.gpu_layers, "auto", "-1"), "LLAMA_ARG_N_GPU_LAYERS"),
    Flag("-ts --tensor-split", "tensor_split", "each device's share of the layers, such as 3,1",
         "LIST", values.shares, "LLAMA_ARG_TENSOR_SPLIT"),
    Flag("-sm --split-mode", "split_mode", "layer (default), or none for one GPU",
         "MODE", ignoring(choice("none", "layer"), "row tensor", "each layer stays on one GPU"),
         "LLAMA_ARG_SPLIT_MODE"),
    Flag("-mg --main-gpu", "main_gpu", "the GPU for -sm none (default: 0)",
         "INDEX", number(int, 0), "LLAMA_ARG_MAIN_GPU"),
    Flag("-t --threads", "threads", "threads of each stage that computes on the CPU (default: its "
         "share of the cores)", "N", automatic(number(int, 1, 1024), "-1", "0"),
         "LLAMA_ARG_THREADS"),
    Flag("--replicas", "replicas", "copies of the pipeline, or auto to fill spare GPUs "
         "(default: 1)", "N", automatic(number(int, 1, 1024), "auto")),
    Flag("--launch-queues", "launch_queues", "the depth of CUDA's launch queues: auto (default), "
         "0.25x, 0.5x, 1x, 2x or 4x", "SCALE", choice("auto", "0.25x", "0.5x", "1x", "2x", "4x")),
    Flag("--link", "link", "what joins two GPU stages: auto (default), nccl or socket",
         "KIND", choice("auto", "nccl", "socket")),
    Flag("--ray-address", "ray_address", "place stages over this Ray cluster", "HOST:PORT", str),
    Flag("--nodes", "nodes", "wait for this many nodes of that cluster (default: one for each CPU "
         "in -dev, or 1)", "N", _COUNT),
)

_HOST_MEMORY = (
    Flag("-ot --override-tensor", "overrides", "where the matrices whose names match live: CPU or "
         "a GPU, such as exps=CPU; may be repeated, and the first match decides",
         "PATTERN=DEVICE,...", overrides.listed, "LLAMA_ARG_OVERRIDE_TENSOR", repeats=True),
    Flag("-cmoe --cpu-moe", "overrides", "keep all experts in host memory",
         None, overrides.all_experts, "LLAMA_ARG_CPU_MOE", repeats=True),
    Flag("-ncmoe --n-cpu-moe", "overrides", "keep the experts of the first N layers there",
         "N", overrides.of_first_layers(EXPERTS), "LLAMA_ARG_N_CPU_MOE", repeats=True),
    Flag("-ncffn --n-cpu-ffn", "overrides", "keep the dense feed-forwards of the first N layers "
         "there", "N", overrides.of_first_layers(DENSE_FFN), "LLAMA_ARG_N_CPU_FFN", repeats=True),
    Flag("--op-offload", "op_offload", "copy those weights to the GPU for large steps (default)",
         None, tolerant(boolean)),
    Flag("--no-op-offload", "op_offload", "always compute with them on the CPU",
         None, tolerant(boolean), implied="off"),
    Flag("-kvo --kv-offload", "kv_offload", "keep a GPU's caches on it (default)",
         variable="LLAMA_ARG_KV_OFFLOAD", negatable=True),
    Flag("-nkvo --no-kv-offload", "kv_offload", "keep them in host memory", implied="off"),
)

_MEMORY = (
    Flag("-c --ctx-size", "pool_tokens", "tokens in the KV pool, which all requests share; 0 for "
         "at least the model's context (default: from free memory)",
         "N", number(int, 0), "LLAMA_ARG_CTX_SIZE"),
    Flag("-np --parallel", "max_running", "the most requests that run at once (default: automatic)",
         "N", automatic(number(int, 1, 4096), "-1", "auto"), "LLAMA_ARG_N_PARALLEL"),
    Flag("-ub --ubatch-size", "step_tokens", "the most tokens in a step (default: up to 2048, "
         "and 8192 for a prompt alone; up to 4096 with weights in host memory; 512 with a CPU "
         "stage)", "N", number(int, 1, 65536), "LLAMA_ARG_UBATCH"),
    Flag("-b --batch-size", "most_step_tokens", "a cap on -ub", "N", _COUNT, "LLAMA_ARG_BATCH"),
    Flag("-ctk --cache-type-k", "key_type", "of cached keys: f16 (default), q8_0 or q4_0; "
         "llama-server's other types run as q8_0 or f16",
         "TYPE", _KV_TYPE, "LLAMA_ARG_CACHE_TYPE_K"),
    Flag("-ctv --cache-type-v", "value_type", "the same for cached values",
         "TYPE", _KV_TYPE, "LLAMA_ARG_CACHE_TYPE_V"),
    Flag("-cram --cache-ram", "tier_bytes", "host memory for what the KV pool evicts; -1 for no "
         "limit but free memory, 0 for none (default: up to 8192)",
         "MIB", tolerant(values.tier_size), "LLAMA_ARG_CACHE_RAM"),
    Flag("-fit --fit", "check_memory", "off starts even if memory looks too small, and never "
         "spills to the host (default: on)", "[on|off]", boolean, "LLAMA_ARG_FIT", implied="on"),
    Flag("-fitt --fit-target", "margin_bytes", "what automatic choices leave free on each device "
         "(default: 1024)", "MIB", values.mebibytes, "LLAMA_ARG_FIT_TARGET"),
    Flag("-fitc --fit-ctx", "least_pool_tokens", "the smallest automatic KV pool (default: 4096)",
         "N", _COUNT, "LLAMA_ARG_FIT_CTX"),
)

_ROPE = (
    Flag("--rope-scaling", "scaling", "none, linear or yarn (default: the file's)",
         "KIND", choice("none", "linear", "yarn"), "LLAMA_ARG_ROPE_SCALING_TYPE"),
    Flag("--rope-scale", "factor", "stretch the context by this factor",
         "N", _FACTOR, "LLAMA_ARG_ROPE_SCALE"),
    Flag("--rope-freq-scale", "factor", "1 / --rope-scale",
         "N", automatic(lambda text: 1 / _FACTOR(text), "0", "0.0"), "LLAMA_ARG_ROPE_FREQ_SCALE"),
    Flag("--rope-freq-base", "base", "the base frequency",
         "N", automatic(number(float, 2, 1e12), "0", "0.0"), "LLAMA_ARG_ROPE_FREQ_BASE"),
    Flag("--yarn-orig-ctx", "original_context", "the context that the model was trained on",
         "N", automatic(_COUNT, "0"), "LLAMA_ARG_YARN_ORIG_CTX"),
)

_HTTP = (
    Flag("--host", "host", "the address to listen on (default: 127.0.0.1)",
         "HOST", values.host, "LLAMA_ARG_HOST"),
    Flag("--port", "port", "(default: 8080)", "PORT", number(int, 0, 65535), "LLAMA_ARG_PORT"),
    Flag("-a --alias", "aliases", "the model's names in the API",
         "LIST", values.comma_list, "LLAMA_ARG_ALIAS"),
    # llama-server has one of each pair of names. A wrong guess must not leave the server open.
    Flag("--api-key", "api_keys", "keys, of which a request needs one",
         "LIST", values.comma_list, "LLAMA_ARG_API_KEY LLAMA_API_KEY", repeats=True),
    Flag("--api-key-file", "file_keys", "further keys, one on each line",
         "FILE", values.key_file, "LLAMA_API_KEY_FILE LLAMA_ARG_API_KEY_FILE", repeats=True),
    Flag("--cors-origins", "cors_origins", "the origins of the web pages that may call the server; "
         "localhost leaves only its own (default: *)",
         "LIST", values.header_list, "LLAMA_ARG_CORS_ORIGINS", may_be_empty=True),
    Flag("--cors-methods", "cors_methods", "the methods that they may use (default: GET,POST)",
         "LIST", values.header_list, "LLAMA_ARG_CORS_METHODS", may_be_empty=True),
    Flag("--cors-headers", "cors_headers", "the headers that they may send (default: *)",
         "LIST", values.header_list, "LLAMA_ARG_CORS_HEADERS", may_be_empty=True),
    Flag("--cors-credentials", "cors_credentials", "let them send cookies and the like",
         variable="LLAMA_ARG_CORS_CREDENTIALS", negatable=True),
    Flag("--no-cors-credentials", "cors_credentials", implied="off"),
    Flag("--api-prefix", "api_prefix", "serve every route under this path",
         "PATH", values.path_prefix, "LLAMA_ARG_API_PREFIX"),
    Flag("--metrics", "metrics", "accepted; metrics are always on"),
    Flag("--public-metrics", "public_metrics", "let /metrics answer without a key"),
    Flag("--slots", "slots", variable="LLAMA_ARG_ENDPOINT_SLOTS", negatable=True),
    Flag("--no-slots", "slots", "turn /slots off", implied="off"),
    Flag("--webui --ui", "page", None, None, tolerant(boolean), "LLAMA_ARG_WEBUI LLAMA_ARG_UI",
         negatable=True),
    Flag("--no-webui --no-ui", "page", "turn the page at / off", None, tolerant(boolean),
         implied="off"),
    Flag("--spm-infill", "spm_infill", "/infill puts the suffix before the prefix"),
)

_EMBEDDINGS = (
    Flag("--pooling", "pooling", "none, mean, cls, last or rank (default: the file's, or mean)",
         "KIND", choice("none", "mean", "cls", "last", "rank"), "LLAMA_ARG_POOLING"),
    Flag("--embd-normalize", "embd_normalize", "the norm that vectors get: -1 for none, 0 for the "
         "range of int16, or else its order (default: 2)", "N", number(int, -1)),
    Flag("--rerank --reranking", "rerank", "serve /v1/rerank, as --pooling rank does",
         variable="LLAMA_ARG_RERANKING"),
)

_RELIABILITY = (
    Flag("--max-queue", "max_queue", "requests that may wait; past it comes 429 (default: 1024)",
         "N", number(int, 0)),
    Flag("--warmup-timeout", "warmup_timeout", "how long a start may go without progress "
         "(default: 300)", "SECONDS", _SECONDS),
    Flag("--step-timeout", "step_timeout", "a stage that takes longer over a step is replaced "
         "(default: 120, or 600 where a CPU computes prompts)", "SECONDS", _SECONDS),
    Flag("--drain-timeout", "drain_timeout", "how long running requests may take after SIGTERM "
         "(default: 30)", "SECONDS", number(float, 0)),
)

SAMPLING = (
    Flag("--temp --temperature", "temperature", "(default: 0.8)",
         "N", lambda text: max(number(float)(text), 0.0), "LLAMA_ARG_TEMPERATURE"),
    Flag("--top-k", "top_k", "0 is off (default: 40)",
         "N", lambda text: max(number(int)(text), 0), "LLAMA_ARG_TOP_K"),
    Flag("--top-p", "top_p", "1 is off (default: 0.95)", "N", _SHARE, "LLAMA_ARG_TOP_P"),
    Flag("--min-p", "min_p", "0 is off (default: 0.05)", "N", _SHARE, "LLAMA_ARG_MIN_P"),
    Flag("--repeat-penalty", "repeat_penalty", "1 is off (default: 1.0)",
         "N", _FACTOR, "LLAMA_ARG_REPEAT_PENALTY"),
    Flag("--presence-penalty", "presence_penalty", "(default: 0.0)",
         "N", number(float), "LLAMA_ARG_PRESENCE_PENALTY"),
    Flag("--frequency-penalty", "frequency_penalty", "(default: 0.0)",
         "N", number(float), "LLAMA_ARG_FREQUENCY_PENALTY"),
    Flag("--repeat-last-n", "repeat_last_n", "tokens that the penalties look back on; -1 is all "
         "(default: 64)", "N", number(int, -1)),
    Flag("--typical --typical-p", "typical_p", "1 is off (default: 1.0)", "N", number(float, 0)),
    Flag("--top-n-sigma --top-nsigma", "top_n_sigma", "0 or less is off (default: -1)",
         "N", number(float)),
    Flag("--xtc-probability", "xtc_probability", "0 is off (default: 0.0)", "N", _SHARE),
    Flag("--xtc-threshold", "xtc_threshold", "above 0.5 is off (default: 0.1)",
         "N", tolerant(_SHARE)),
    Flag("--dry-multiplier", "dry_multiplier", "0 is off (default: 0.0)", "N", number(float, 0)),
    Flag("--dry-base", "dry_base", "(default: 1.75)", "N", tolerant(number(float, 1))),
    Flag("--dry-allowed-length", "dry_allowed_length", "the longest repeat that DRY lets pass "
         "(default: 2)", "N", tolerant(number(int, 0))),
    Flag("--dry-penalty-last-n", "dry_penalty_last_n", "tokens that DRY looks back on; -1 is all "
         "(default: 64)", "N", tolerant(number(int, -1))),
    Flag("--dry-sequence-breaker", "dry_sequence_breakers", "a text that ends a repeat, or none; "
         'may be repeated (default: \\n, :, " and *)',
         "TEXT", lambda text: (values.unescaped(text),), repeats=True),
    Flag("--samplers", "samplers", "those that run, in order, such as 'top_k;temperature;min_p'",
         "LIST", values.sampler_list),
    Flag("--sampler-seq --sampling-seq", "samplers", "the same in letters (default: edskypmxt)",
         "LETTERS", tuple),
    Flag("-l --logit-bias", "biases", "such as 15043+1 or 15043-inf; may be repeated",
         "TOKEN+BIAS", values.logit_bias, repeats=True),
    Flag("-s --seed", "seed", "-1 draws one for each request (default)",
         "N", automatic(number(int, 0, 2**32 - 1), "-1")),
    Flag("-n --predict --n-predict", "max_tokens", "tokens to generate; -1 is no limit (default)",
         "N", automatic(number(int, 0), "-1", "-2"), "LLAMA_ARG_N_PREDICT"),
    Flag("--ignore-eos", "ignore_eos", "never end a reply at an end token"),
    Flag("--grammar", "grammar", "a GBNF grammar that replies follow", "TEXT", str),
    Flag("--grammar-file", "grammar", "a file that holds one", "FILE", values.file_text),
    Flag("-j --json-schema", "json_schema", "a JSON schema that replies follow",
         "JSON", values.json_object),
    Flag("-jf --json-schema-file", "json_schema", "a file that holds one",
         "FILE", lambda text: values.json_object(values.file_text(text))),
    Flag("--cache-prompt", "cache_prompt", variable="LLAMA_ARG_CACHE_PROMPT", negatable=True),
    Flag("--no-cache-prompt", "cache_prompt", "compute every prompt afresh", implied="off"),
)

_CHAT = (
    Flag("--chat-template", "chat_template", "Jinja text, or chatml (default: the file's)",
         "TEXT", str, "LLAMA_ARG_CHAT_TEMPLATE"),
    Flag("--chat-template-file", "chat_template", "a file of Jinja text",
         "FILE", values.file_text, "LLAMA_ARG_CHAT_TEMPLATE_FILE"),
    Flag("--chat-template-kwargs", "chat_template_kwargs", "variables for the template",
         "JSON", values.json_object, "LLAMA_CHAT_TEMPLATE_KWARGS LLAMA_ARG_CHAT_TEMPLATE_KWARGS"),
    Flag("-rea --reasoning", "reasoning", "whether the model thinks (default: auto)",
         "[on|off|auto]", automatic(boolean, "auto", "-1"), "LLAMA_ARG_REASONING",
         implied="on"),
    Flag("--reasoning-format", "reasoning_format", "auto (default) or deepseek put thinking in "
         "reasoning_content, none in content, and deepseek-legacy in both",
         "FORMAT", choice("auto", "none", "deepseek", "deepseek-legacy"), "LLAMA_ARG_THINK"),
    Flag("--reasoning-budget", "reasoning_budget", "tokens of thinking; -1 is no limit (default)",
         "N", number(int, -1), "LLAMA_ARG_THINK_BUDGET"),
    Flag("--reasoning-effort", "reasoning_effort", "the template's level, such as low or high "
         "(default: its own)", "LEVEL", automatic(str, "default"), "LLAMA_ARG_REASONING_EFFORT"),
    Flag("--reasoning-preserve", "preserve_reasoning", "keep the thinking of earlier turns in the "
         "prompt (default)", variable="LLAMA_ARG_REASONING_PRESERVE", negatable=True),
    Flag("--no-reasoning-preserve", "preserve_reasoning", "let the template drop it",
         implied="off"),
)

_LOGS = (
    Flag("-v --verbose --log-verbose", "verbose", "also log debugging detail"),
    Flag("--log-format", "log_format", "text (default) or json", "FORMAT", choice("text", "json")),
    Flag("--log-jsonl", "log_format", "the same as --log-format json", None,
         lambda text: "json" if boolean(text) else "text", "LLAMA_ARG_LOG_JSONL", negatable=True),
    Flag("--no-log-jsonl", "log_format", parse=lambda _: "text"),
)

_CLUSTER = (
    Flag("--host", "host", "this machine's address, as the other nodes reach it "
         "(default: 127.0.0.1)", "IP", str),
    Flag("--port", "port", "the port of a new cluster (default: 6379)",
         "PORT", number(int, 1, 65535)),
    Flag("--join", "join", "join the cluster whose first node is there", "HOST:PORT", str),
)

_ASSUMED = (
    Flag("--free", "free", "show the best split for a card with each of these free sizes, such as "
         "8,10,24, or 12+12 for two cards; needs no GPU", "GIB,...", values.free_sizes),
)

_LOAD = (
    Flag("--url", "url", "measure this OpenAI-compatible server instead of starting one; "
         "--api-key gives its key", "URL", values.url),
    Flag("--suite", "suite", "the cases: gpu, the lighter cpu, agents or long (default: gpu, or "
         "cpu for a Shardline with a CPU stage)", "NAME", choice("gpu", "cpu", "agents", "long")),
    Flag("--clients", "clients", "measure these numbers of clients instead, such as 1,8,64",
         "LIST", lambda text: tuple(map(_COUNT, values.comma_list(text)))),
    Flag("--prompt", "prompt", "tokens in each prompt (default: 512, or 128 for cpu)", "N", _COUNT),
    Flag("--output", "output", "tokens in each reply (default: 256, or 64 for cpu)", "N", _COUNT),
    Flag("--rounds", "rounds", "requests of each client (default: 2, or 1 for cpu)", "N", _COUNT),
    Flag("--shared", "shared", "make each client a conversation: all begin with the same N "
         "tokens, and each round adds to the last (default: 8000 for agents)", "N", number(int, 0)),
    Flag("--json", "json", "print JSON instead of a table"),
)
# fmt: on

SERVE: Groups = {
    "model": _MODEL,
    "several models, without -m or -hf": _SEVERAL,
    "devices": _DEVICES,
    "memory": _MEMORY,
    "host memory beside a GPU": _HOST_MEMORY,
    "speculative decoding": SPECULATION,
    "longer context": _ROPE,
    "HTTP": _HTTP,
    "reliability": _RELIABILITY,
    "defaults for requests": SAMPLING,
    "chat": _CHAT,
    "pictures": PICTURES,
    "embeddings and reranking": _EMBEDDINGS,
    "logs": _LOGS,
    "llama-server's other flags": (*PRESETS, *FOREIGN),
}
PLAN: Groups = {"other cards": _ASSUMED, **SERVE}
INSPECT: Groups = {"model": _MODEL}
NODE: Groups = {"cluster": _CLUSTER, "a model to fetch first": _MODEL, "logs": _LOGS}
BENCH: Groups = {"load": _LOAD, **SERVE}

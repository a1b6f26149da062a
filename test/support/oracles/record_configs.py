"""Records how transformers resolves configs in which a key is absent, is null or has another spelling.

Needs torch and transformers. Run `python test/support/oracles/record_configs.py`, after record_logits.py.

A case is a pair of patches to a tiny model's saved config: the input, and the config that transformers would save for
it. A patch maps dotted paths to values, and ABSENT deletes a key. Inputs that transformers cannot run are omitted.
"""

import copy
import json
import re
import tempfile
import warnings
from pathlib import Path

import torch
import transformers

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures" / "logits"
ABSENT = "<absent>"
MODEL_NAMES = """llama mistral qwen2 qwen3 qwen3_moe qwen3_5 qwen3_5-multimodal qwen3_5_moe qwen4 qwen4_moe gemma3 gemma4
gemma4-moe gemma4-unified muse_glimmer phi3 smollm3 granite granitemoe gpt_oss gpt2""".split()
UNUSED_KEY_PATTERN = re.compile(
    r"drop|^summary_|^initializer|_token_i(d|ndex)$|^(vision|audio|text)_config$|^router_aux|^output_router|^use_cache$"
    r"|^(model_type|architectures|transformers_version|dtype|pretraining_tp)$"
)
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
OLD_ROPE = {"rope_parameters": ABSENT, "rope_theta": 50_000.0}
DERIVED_LAYERS = {"layer_types": ABSENT, "per_layer_config": ABSENT}
ROPE_SPELLINGS = [
    OLD_ROPE,
    OLD_ROPE | {"rope_scaling": None},
    OLD_ROPE | {"rope_scaling": {"rope_type": "linear", "factor": 2}},
    OLD_ROPE | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    OLD_ROPE | {"rope_scaling": {"rope_type": "yarn", "type": "linear"} | YARN},
    {"rope_scaling": {}},
    {"rope_scaling": {"rope_type": "yarn"} | YARN},
    {"rope_theta": 50_000.0},
]
WINDOW_SPELLINGS = [
    DERIVED_LAYERS | {"use_sliding_window": True, "sliding_window": window, "max_window_layers": 1}
    for window in (ABSENT, None, 5)
]
SPELLINGS = {
    "llama": [
        OLD_ROPE | {"rope_scaling": {"type": "yarn"} | YARN},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "truncate": None}},
        {"rope_parameters": {"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 256}},
        {"rope_parameters": {"rope_type": "yarn"} | YARN, "original_max_position_embeddings": 128},
        {"rope_parameters": {}, "partial_rotary_factor": 0.5},
        {"hidden_act": "gelu_python_tanh"},
        {"hidden_act": "gelu_accurate"},
        {"torch_dtype": "float16", "dtype": ABSENT},
    ],
    "mistral": [{"layer_types": None}, {"layer_types": ["full_attention", "sliding_attention"]}],
    "qwen2": [{"layer_types": ["attention", "attention"]}],
    "qwen3_moe": [{"num_local_experts": ABSENT, "num_experts": 6}],
    "qwen3_5": [{"layer_types": ABSENT, "full_attention_interval": 2}, {"rope_parameters": {}, "partial_rotary_factor": 0.5}],
    "gemma3": [
        OLD_ROPE | {"rope_local_base_freq": 500.0},
        DERIVED_LAYERS | {"sliding_window_pattern": 3},
        {"final_logit_softcapping": 3.0},
    ],
    "gemma4": [DERIVED_LAYERS | {"global_head_dim": 32, "num_kv_shared_layers": 0}],
    "phi3": [{"rope_parameters.rope_type": ABSENT, "rope_parameters.type": "su"}],
    "gpt_oss": [{"num_local_experts": ABSENT, "num_experts": 4}],
    "gpt2": [
        {"n_embd": ABSENT, "hidden_size": 96, "n_head": ABSENT, "num_attention_heads": 2},
        {"num_hidden_layers": 1, "max_position_embeddings": 512},
        {"scale_attn_by_inverse_layer_idx": True, "add_cross_attention": True},
    ],
}


def apply_patch(config, patch):
    config = copy.deepcopy(config)
    for path, value in patch.items():
        *parents, key = path.split(".")
        section = config
        for parent in parents:
            section = section[parent]
        section.pop(key, None)
        if value != ABSENT:
            section[key] = copy.deepcopy(value)
    return config


def create_patch(old, new, prefix=""):
    patch = {}
    for key in old | new:
        if key == "text_config":
            patch |= create_patch(old[key], new[key], "text_config.")
        elif old.get(key, ABSENT) != new.get(key, ABSENT):
            patch[prefix + key] = new.get(key, ABSENT)
    return patch


def list_paths(section, prefix=""):
    for key, value in section.items():
        if not UNUSED_KEY_PATTERN.search(key):
            yield prefix + key
        if isinstance(value, dict) and key in ("text_config", "rope_parameters", "full_attention", "sliding_attention"):
            yield from list_paths(value, f"{prefix}{key}.")


def list_patches(name, config):
    patches = [{path: value} for path in list_paths(config) for value in (ABSENT, None)]
    prefix = "text_config." if "text_config" in config else ""
    text_config = config.get("text_config", config)
    spellings = SPELLINGS.get(name, []) + ROPE_SPELLINGS * ("rope_parameters" in text_config)
    spellings += WINDOW_SPELLINGS * ("use_sliding_window" in text_config)
    return patches + [{prefix + path: value for path, value in patch.items()} for patch in spellings]


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def resolve_config(values, directory, runnable_configs):
    """Raises if transformers rejects `values`. A model that a default size makes large is built but not run."""
    (directory / "config.json").write_text(json.dumps(values))
    config = transformers.AutoConfig.from_pretrained(directory)
    saved = config.to_json_string()
    if saved not in runnable_configs:
        is_multimodal = "text_config" in values
        model_class = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
        with torch.device("meta"):
            model = model_class.from_config(config)
        if count_parameters(model) < 3e6:
            model_class.from_config(config, dtype=torch.float32)(torch.tensor([[3, 4, 5]]), use_cache=False)
        runnable_configs.add(saved)
    return json.loads(saved)


def record_model(name, directory):
    config = json.loads((FIXTURES / f"{name}.json").read_text())["savedConfig"]
    cases, runnable_configs = [], set()
    for patch in list_patches(name, config):
        try:
            resolved = resolve_config(apply_patch(config, patch), directory, runnable_configs)
        except Exception:
            continue
        cases.append([patch, create_patch(config, resolved)])
    return cases


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory:
        recorded = {name: record_model(name, Path(directory)) for name in MODEL_NAMES}
    (FIXTURES / "resolved-configs.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")

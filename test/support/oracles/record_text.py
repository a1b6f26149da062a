"""Trains the tiny tokenizers in test/fixtures/text and records transformers' output for them.

    python test/support/oracles/record_text.py

Each directory's chat_template.jinja is a source file; everything else there is written by this script. It also records
SmolLM2 and GPT-2, from the Hub, for the real-weights tests, and Jinja2's output for the template tests.
"""

import json
import re
import tempfile
from datetime import datetime
from pathlib import Path

from huggingface_hub import snapshot_download
from jinja2 import TemplateError
from template_cases import TEMPLATES
from template_generator import VARIABLES_JSON, TemplateGenerator
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures" / "text"
DAY = datetime(2027, 1, 4)
HUB_MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}

TEXTS = [
    "",
    " ",
    "The cache keeps every prefix, so the second question doesn't wait. IT'S quick; we'll see.",
    "  two spaces first,   three inside and two last  ",
    "def f(x):\r\n\tif x != y :\n\n\n        return [x , y] .pop() ?  # <b>bold</b>\n\t\t",
    "1234567 3.14159 x\u00b2\u00b2 \u0663\u0664\u0665 \u00bd  42",
    "caf\u00e9 cafe\u0301 \u1100\u1161\u11a8 q\u0301\u0323 \u212b",
    "\u65e5\u672c\u8a9e\u3001\u4f60\u597d\u3002 \U0001f469\u200d\U0001f469\u200d\U0001f467 \U00010000",
    "a \ufeffb \u0085c\u00a0 \u2028d  \u0085\u0085e !\x04! \x00 \u2581",
    "x" + "\u0301\u0323\u0334\u0344" * 40,
    "a" * 1500 + " " * 1200 + "the" * 400 + "\n" * 600 + "=-" * 500 + "\u4f60\u597d" * 300,
]

TOOLS_JSON = """[{"type": "function", "function": {"name": "weather", "description": "Caf\u00e9s' forecast, <b> & \\"more\\"",
  "parameters": {"type": "object", "$defs": {"z": {"enum": []}, "a": {}}, "additionalProperties": false, "properties": {
  "10": {"default": null, "minimum": 1.0}, "2": {"maximum": 9007199254740993, "multipleOf": 1e-7, "const": 1E22}}}}}]"""


def create_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def create_tool_call_message(*arguments, **fields):
    calls = [{"id": f"call0000{n}", "name": "weather", "argumentsJson": text} for n, text in enumerate(arguments)]
    return create_message("assistant", "", toolCalls=calls, **fields)


def create_chat(*messages, ending="reply", **fields):
    return {"messages": messages, "ending": ending, **fields}


USER_MESSAGE = create_message("user", "Will it rain?")
TOOL_RESULT = create_message("tool", '{"rain": "\u96e8"}', toolCallId="call00000", name="weather")
ARGUMENTS_JSON = '{"z": 1.0, "a": [true, null, "it\'s\\n"], "10": -0.5, "2": 12345678901234567890}'
TOOL_CHAIN = [USER_MESSAGE, create_tool_call_message("{}", reasoning="\nLook.\n"), TOOL_RESULT, create_tool_call_message(ARGUMENTS_JSON), TOOL_RESULT, create_tool_call_message("{}"), TOOL_RESULT]
CHATS = {
    "one question": create_chat(USER_MESSAGE),
    "white space": create_chat(create_message("system", " Be brief.\x1f"), create_message("user", "\ufeff \U0001f600\n"), create_message("assistant", " A\x85"), USER_MESSAGE),
    "a repeated question": create_chat(USER_MESSAGE, create_message("assistant", "No."), USER_MESSAGE, toolsJson=TOOLS_JSON),
    "no ending": create_chat(USER_MESSAGE, create_message("assistant", "No."), ending="none"),
    "an open reply": create_chat(USER_MESSAGE, create_message("assistant", "It will "), ending="continue"),
    "a tool chain": create_chat(*TOOL_CHAIN, toolsJson=TOOLS_JSON),
    "a question after a tool chain": create_chat(*TOOL_CHAIN, create_message("assistant", "Yes.", reasoning="Wet."), USER_MESSAGE, toolsJson=TOOLS_JSON),
    "two calls": create_chat(USER_MESSAGE, create_tool_call_message(ARGUMENTS_JSON, "{}"), TOOL_RESULT, TOOL_RESULT, toolsJson=TOOLS_JSON),
    "a garbled call": create_chat(USER_MESSAGE, create_tool_call_message('{"z": ', "{}"), TOOL_RESULT),
    "echoed reasoning": create_chat(USER_MESSAGE, create_message("assistant", "<think>\n Hm \n</think>\n\n    indented"), USER_MESSAGE),
    "template arguments": create_chat(USER_MESSAGE, templateArguments={"enable_thinking": False, "builtin_tools": ["search", "shell"]}),
}

LLAMA_SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
CHATML = ["<|im_end|>", "<|im_start|>"]
REPLACE_SPACES = normalizers.Replace(" ", "\u2581")


def create_llama_pre_tokenizer(digits):
    split = pre.Split(Regex(LLAMA_SPLIT.replace("DIGITS", digits)), "isolated")
    return pre.Sequence([split, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


QWEN = {"normalizer": normalizers.NFC(), "split": create_llama_pre_tokenizer(r"\p{N}"), "special": CHATML}
# The first special token is the EOS.
TOKENIZER_CONFIGS = {
    "smollm2": {
        "split": pre.Sequence([pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)]),
        "special": CHATML,
        "omitted_characters": "\u0104",
    },
    "llama3": {
        "split": create_llama_pre_tokenizer(r"\p{N}{1,3}"),
        "special": ["<|eot_id|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"],
        "bos": "<|begin_of_text|>",
        "ignore_merges": True,
    },
    "qwen2": {**QWEN, "added": ["<tool_call>", "</tool_call>"]},
    "qwen3": {**QWEN, "added": [f"<{s}{name}>" for name in ("tool_call", "tool_response", "think") for s in ("", "/")]},
    "mistral": {
        "split": pre.Metaspace(prepend_scheme="first", split=False),
        "special": ["</s>", "<s>", "[TOOL_CALLS]"]
        + [f"[{s}{name}]" for name in ("INST", "AVAILABLE_TOOLS", "TOOL_RESULTS") for s in ("", "/")],
        "bos": "<s>",
        "byte_fallback": True,
        "strip": 1,
    },
    "legacy": {
        "normalizer": normalizers.Sequence([normalizers.Prepend("\u2581"), REPLACE_SPACES]),
        "special": ["</s>", "<s>"]
        + [AddedToken(f"<|{role}|>", rstrip=True) for role in ("system", "user", "assistant", "tool")],
        "bos": "<s>",
        "byte_fallback": True,
        "strip": 1,
    },
    "gemma3": {
        "normalizer": REPLACE_SPACES,
        "split": pre.Split(" ", "merged_with_previous"),
        "special": ["<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>"],
        "ordinary": ["\n", "\n\n", "\n\n\n", "\t\t", "\u2581\u2581", "<b>", "</b>"],
        "bos": "<bos>",
        "byte_fallback": True,
    },
}


def train_tokenizer(config):
    fallback = config.get("byte_fallback", False)
    tokenizer = Tokenizer(models.BPE(byte_fallback=fallback, ignore_merges=config.get("ignore_merges", False)))
    tokenizer.normalizer = config.get("normalizer")
    tokenizer.pre_tokenizer = config.get("split")
    corpus = [*TEXTS[:7], TOOLS_JSON, ARGUMENTS_JSON, "a" * 24, " " * 24, "the" * 8, "\n" * 8, "=-" * 8, "!! !!", "\u4f60\u597d" * 4]
    alphabet = [] if fallback else sorted(set(pre.ByteLevel.alphabet()) - set(config.get("omitted_characters", "")))
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 240, initial_alphabet=alphabet, max_token_length=12, show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.decoder = decoders.ByteLevel()
    if fallback:
        spec = json.loads(tokenizer.to_str())
        vocabulary = spec["model"]["vocab"]
        vocabulary.update({f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)})
        tokenizer = Tokenizer.from_str(json.dumps(spec))
        strip = [decoders.Strip(" ", 1, 0)] if config.get("strip") else []
        tokenizer.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), *strip])
    tokenizer.add_special_tokens(config["special"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in config.get("added", []) + config.get("ordinary", [])])
    if bos := config.get("bos"):
        tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))])
    return tokenizer


class PinnedClock(datetime):
    @classmethod
    def now(cls):
        return DAY


def parse_arguments(text):
    try:
        return json.loads(text)
    except ValueError:
        return text


def to_transformers_message(message):
    names = {"role": "role", "content": "content", "name": "name", "reasoning": "reasoning_content", "toolCallId": "tool_call_id"}
    converted = {new: message[old] for old, new in names.items() if old in message}
    for call in message.get("toolCalls", []):
        function = {"name": call["name"], "arguments": parse_arguments(call["argumentsJson"])}
        converted.setdefault("tool_calls", []).append({"id": call["id"], "type": "function", "function": function})
    return converted


def record_chat(tokenizer, case):
    chat_template_utils.datetime = PinnedClock
    try:
        text = tokenizer.apply_chat_template(
            [to_transformers_message(message) for message in case["messages"]],
            tools=json.loads(case.get("toolsJson", "null")),
            add_generation_prompt=case["ending"] == "reply",
            continue_final_message=case["ending"] == "continue",
            tokenize=False,
            **case.get("templateArguments", {}),
        )
    except TemplateError as error:
        return {"refusal": str(error)}
    return {"text": text, "tokens": tokenizer.encode(text, add_special_tokens=False)}


def record_tokenizer(directory):
    """PreTrainedTokenizerFast follows tokenizer.json as written; an architecture's own class may rebuild parts of it."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(directory)
    encodings = [tokenizer.encode(text) for text in TEXTS]
    return {
        "texts": [
            {"tokens": tokens, "text": tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)}
            for tokens in encodings
        ],
        "chats": {name: record_chat(tokenizer, case) for name, case in CHATS.items()} if tokenizer.chat_template else {},
    }


def record_quoted_special_tokens(directory, config):
    """A chat that quotes every special token. Renaming them in the model's files leaves the quotes as plain text."""
    special_tokens = [str(token) for token in config["special"] + config.get("added", [])]
    quoted = "a " + " the".join(special_tokens) + "".join(special_tokens)
    case = create_chat(create_message("system", quoted), create_message("user", quoted))
    pattern = "|".join(map(re.escape, special_tokens)) + r"|<\|(?=')"
    with tempfile.TemporaryDirectory() as renamed:
        for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
            (Path(renamed) / name).write_text(re.sub(pattern, "\ue000\\g<0>", (directory / name).read_text()))
        return {"chat": case, "tokens": record_chat(PreTrainedTokenizerFast.from_pretrained(renamed), case)["tokens"]}


def record_template(source):
    """The output is None if Jinja2 raises."""
    try:
        return [source, chat_template_utils._compile_jinja_template(source).render(**json.loads(VARIABLES_JSON))]
    except Exception:
        return [source, None]


def record_templates():
    generator = TemplateGenerator(seed=0)
    generated = [record_template(generator.generate_template()) for _ in range(2000)]
    return {
        "variablesJson": VARIABLES_JSON,
        "handwritten": [record_template(source) for source in TEMPLATES],
        # Python prints a generator or a method with its memory address, which no test can expect.
        "generated": [case for case in generated if " at 0x" not in (case[1] or "").lower()],
    }


def write_json(path, value):
    path.write_text(json.dumps(value, separators=(",", ":")) + "\n")


def main():
    write_json(FIXTURES / "cases.json", {"day": f"{DAY:%Y-%m-%d}", "texts": TEXTS, "chats": CHATS})
    write_json(FIXTURES / "jinja.json", record_templates())
    for name, config in TOKENIZER_CONFIGS.items():
        directory = FIXTURES / name
        write_json(directory / "tokenizer.json", json.loads(train_tokenizer(config).to_str()))
        write_json(directory / "tokenizer_config.json", {"bos_token": config.get("bos"), "eos_token": config["special"][0]})
        write_json(directory / "recorded.json", {**record_tokenizer(directory), "markers": record_quoted_special_tokens(directory, config)})
    directories = {name: snapshot_download(repository, allow_patterns=["*.json"]) for name, repository in HUB_MODELS.items()}
    write_json(FIXTURES / "recorded-hub.json", {HUB_MODELS[name]: record_tokenizer(directory) for name, directory in directories.items()})


if __name__ == "__main__":
    main()

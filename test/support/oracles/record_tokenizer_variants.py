"""Records AutoTokenizer's ids for the tiny tokenizers in test/fixtures/text under other settings.

Needs transformers. Run `python test/support/oracles/record_tokenizer_variants.py --help`, after record_text.py.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import transformers

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures" / "text"
TEXT_UNITS = [
    *"   \n\t\raZ7,.!$-_\u00e9\u00b2\u00bd\u0130\u03a3\u212b\ufb01\u00a0\u2581\u4f60\U0001f600",
    *["e\u0301", "the", " the", "The", "'s", " cache", "123", "  ", "foo", " foo ", "a b", "caf\u1ebd,", "cafe\u0303,"],
    *["<x>", " <x>", "<x> ", "</s>", " </s>", "<|im_end|>"],
]
BEHAVIORS = ["Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
METASPACE = {"type": "Metaspace", "replacement": "\u2581"}
DIGITS = {"type": "Digits", "individual_digits": True}


def create_byte_level(use_regex=True, add_prefix_space=False):
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}


def create_split(pattern, behavior, invert=False):
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert}


def set_pre_tokenizers(*stages):
    return {"json": {"pre_tokenizer": {"type": "Sequence", "pretokenizers": stages}}}


def set_normalizers(*stages):
    stages = [{"type": stage} if isinstance(stage, str) else stage for stage in stages]
    return {"json": {"normalizer": {"type": "Sequence", "normalizers": stages}}}


def create_token(content, *flags):
    return {"content": content} | {
        flag: flag in flags for flag in ("single_word", "lstrip", "rstrip", "normalized", "special")
    }


def add_tokens(*flags):
    return {"addedTokens": [create_token(content, *flags) for content in ("foo", "a b", "caf\u1ebd,", "<x>")]}


def list_pipeline_variants():
    for behavior in BEHAVIORS:
        for invert in (False, True):
            split = create_split({"Regex": r"\s|\p{N}{1,2}"}, behavior, invert)
            yield f"Split {behavior}, invert {invert}", "llama3", set_pre_tokenizers(split, create_byte_level(False))
    for name, stages in {
        "Split at a string": [create_split({"String": "."}, "Isolated"), create_byte_level()],
        "empty matches": [create_split({"Regex": r"\p{N}*"}, "Isolated"), create_byte_level(False)],
        "a prefix space": [create_byte_level(add_prefix_space=True)],
        "a prefix space after Digits": [DIGITS, create_byte_level(add_prefix_space=True)],
        "stages after ByteLevel": [{"type": "Punctuation", "behavior": "Contiguous"}, create_byte_level(), DIGITS],
        "Whitespace": [{"type": "Whitespace"}, create_byte_level(False)],
        "WhitespaceSplit": [{"type": "WhitespaceSplit"}, create_byte_level(False)],
        "CharDelimiterSplit": [{"type": "CharDelimiterSplit", "delimiter": "e"}, create_byte_level(False)],
    }.items():
        yield name, "qwen2", set_pre_tokenizers(*stages)
    for name, stages in {
        "NFKC and Lowercase": ["NFKC", "Lowercase"],
        "NFD and StripAccents": ["NFD", "StripAccents"],
        "NFKD and Strip": ["NFKD", {"type": "Strip", "strip_left": True, "strip_right": True}],
        "Replace": [{"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": "$&"}],
        "Prepend": [{"type": "Prepend", "prepend": " "}],
    }.items():
        yield name, "qwen2", set_normalizers(*stages)
    yield "NFKC with byte fallback", "mistral", set_normalizers("NFKC")
    for scheme, split in (("always", False), ("always", True), ("first", True), ("never", False)):
        metaspace = METASPACE | {"prepend_scheme": scheme, "split": split}
        yield f"Metaspace {scheme}, split {split}", "mistral", set_pre_tokenizers(metaspace)
    old_metaspace = METASPACE | {"add_prefix_space": True}
    yield "Metaspace in the old format", "mistral", set_pre_tokenizers(old_metaspace)
    yield "Digits before Metaspace", "mistral", set_pre_tokenizers(DIGITS, old_metaspace)
    yield "Digits after Metaspace", "mistral", set_pre_tokenizers(old_metaspace, DIGITS)
    ignore_merges = {"model": {"ignore_merges": True}, "vocabulary": ["\u2581foo", "a\u2581b"]}
    yield "ignore_merges with byte fallback", "mistral", ignore_merges
    yield "ignore_merges with a Metaspace split", "mistral", ignore_merges | set_pre_tokenizers(old_metaspace)
    yield "byte fallback with ByteLevel", "qwen2", {"model": {"byte_fallback": True}}
    roberta = {"type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": False}
    yield "RobertaProcessing", "qwen2", {"json": {"post_processor": roberta | {"cls": ["!", 0], "sep": ["#", 2]}}}


def list_added_token_variants():
    for family in ("qwen2", "mistral", "legacy"):
        for flags in (["normalized"], ["lstrip"], ["rstrip"], ["single_word"], ["normalized", "lstrip", "rstrip"]):
            yield f"added tokens with {', '.join(flags)}", family, add_tokens(*flags)
    for flag in ("normalized", "single_word"):
        yield f"added tokens with {flag}", "gemma3", add_tokens(flag)
    yield "normalized special tokens", "legacy", {"addedTokens": [create_token("<x>", "normalized", "special")]}


def list_config_variants():
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 64}, "direction": "Left", "pad_id": 0, "pad_type_id": 0, "pad_token": "</s>"}
    yield "truncation and padding", "mistral", {"json": {"truncation": truncation, "padding": padding}}
    llama = {"tokenizer_class": "LlamaTokenizer"}
    yield "add_bos_token and add_eos_token", "mistral", {"config": llama | {"add_bos_token": False, "add_eos_token": True}}
    yield "dropout", "mistral", {"config": llama, "model": {"dropout": 0.5}}
    for model_type in ("llama", "phi3"):
        config = llama | {"add_prefix_space": False}
        yield f"no add_prefix_space for {model_type}", "legacy", {"config": config, "modelType": model_type}
    for legacy in (False, True):
        config = llama | {"add_prefix_space": True, "legacy": legacy}
        yield f"add_prefix_space, legacy {legacy}", "gemma3", {"config": config}
    for name in ("GPT2Tokenizer", "PreTrainedTokenizerFast"):
        config = {"tokenizer_class": name, "add_prefix_space": True}
        yield f"add_prefix_space for {name}", "smollm2", set_pre_tokenizers(create_byte_level()) | {"config": config}
    yield "additional_special_tokens", "qwen2", {"config": {"additional_special_tokens": ["the"]}}
    yield "named extra_special_tokens", "qwen2", {"config": {"extra_special_tokens": {"other_token": "the"}}}
    yield "special_tokens_map.json", "qwen2", {"config": {"pad_token": "he"}, "specialTokens": {"pad_token": "the"}}
    eos = next(token for token in read_fixture("qwen2", "tokenizer.json")["added_tokens"] if token["special"])
    decoder = {eos["id"]: create_token(eos["content"], "special", "lstrip", "rstrip")}
    yield "added_tokens_decoder with other options", "qwen2", {"config": {"added_tokens_decoder": decoder}}
    for model_type in ("gpt2", "qwen2"):
        config = {"tokenizer_class": None, "additional_special_tokens": ["<x>"]}
        changes = {"isSlow": True, "modelType": model_type, "config": config}
        yield f"vocab.json and merges.txt for {model_type}", "qwen2", changes | add_tokens()


def read_fixture(*parts):
    return json.loads(FIXTURES.joinpath(*parts).read_text())


def write_files(directory, family, changes):
    """tokenizer-variants.test.ts applies `changes` in the same way."""
    tokenizer = read_fixture(family, "tokenizer.json") | changes.get("json", {})
    tokenizer["model"] |= changes.get("model", {})
    vocabulary, added_tokens = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    vocabulary |= {token["content"]: token["id"] for token in added_tokens}
    for content in changes.get("vocabulary", []):
        vocabulary.setdefault(content, len(vocabulary))
    for token in changes.get("addedTokens", []):
        added_tokens.append(token | {"id": vocabulary.setdefault(token["content"], len(vocabulary))})
    config = {"tokenizer_class": "PreTrainedTokenizerFast"} | read_fixture(family, "tokenizer_config.json")
    files = {"tokenizer.json": tokenizer}
    if changes.get("isSlow"):
        files = {"vocab.json": vocabulary, "added_tokens.json": {token["content"]: token["id"] for token in added_tokens}}
        (directory / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, tokenizer["model"]["merges"])]))
    for name, value in {
        **files,
        "tokenizer_config.json": config | changes.get("config", {}),
        "special_tokens_map.json": changes.get("specialTokens", {}),
        "config.json": {"model_type": changes.get("modelType", "llama")},
    }.items():
        (directory / name).write_text(json.dumps(value))


def record_variant(name, family, changes, texts):
    with tempfile.TemporaryDirectory() as directory:
        write_files(Path(directory), family, changes)
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    tokens = [tokenizer.encode(text) for text in texts]
    # skip_special_tokens misses a special token that is normalized.
    special_ids = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    decoded = [tokenizer.decode([index for index in ids if index not in special_ids]) for ids in tokens]
    return {"name": name, "family": family, "changes": changes, "tokens": tokens, "decoded": decoded}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--count", type=int, default=3, help="random texts per variant")
arguments = parser.parse_args()
transformers.logging.set_verbosity_error()
rng = random.Random(0)
texts = [
    "foo",
    " <x><x> <x>a b <x> foo",
    "<x> The foo_ Zfoo  foo\n a b cafe\u0303, 123\u00b2 the</s> </s> <|im_end|> the.!e ",
    *("".join(rng.choices(TEXT_UNITS, k=rng.randint(1, 24))) for _ in range(arguments.count)),
]
variants = [*list_pipeline_variants(), *list_added_token_variants(), *list_config_variants()]
recorded = {"texts": texts, "variants": [record_variant(*variant, texts) for variant in variants]}
(FIXTURES / "variants.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")

"""Records the drafts of transformers' MTP modules for tiny checkpoints with a random head, in f32.

Needs torch and transformers. Run `python test/support/oracles/record_drafts.py`.
"""

import base64
import json
import random
import subprocess
import tempfile
from pathlib import Path

import torch
import transformers
from stable_selection import enable_stable_selection
from transformers.modeling_layers import MtpModel

ROOT = Path(__file__).resolve().parents[3]
FIXTURES = ROOT / "test/fixtures/logits"
NAMES = ["qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe"]
DRAFT_LENGTH = 4
# Where a draft starts: with no hidden state, across page boundaries, and beyond the budget of sparse attention.
POSITIONS = [0, 5, 62, 126, 300]

WRITE_CHECKPOINT = """
import { writeRandomCheckpoint } from './bench/support/model/random-checkpoint.ts';
const { config, options } = JSON.parse(process.argv[2]);
writeRandomCheckpoint(process.argv[1], config, options);
"""


def load_model(checkpoint, directory):
    config = checkpoint["config"]
    config.get("text_config", config)["mtp_num_hidden_layers"] = 1
    command = ["node", "--input-type=module", "-e", WRITE_CHECKPOINT, directory, json.dumps(checkpoint)]
    subprocess.run(command, cwd=ROOT, check=True)
    model_class = transformers.AutoModelForImageTextToText if "text_config" in config else transformers.AutoModelForCausalLM
    model = model_class.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager")
    text_config = model.config.get_text_config()
    text_config.num_mtp_layers = 1
    index = next(index for index, type in enumerate(text_config.layer_types) if type != "linear_attention")
    text_config.mtp_layer_types = [text_config.layer_types[index]]
    # The head takes its classes from the last layer, which in a published model has attention.
    layers = model.get_decoder().layers
    layers.append(layers[index])
    head = MtpModel.from_pretrained(model)
    del layers[-1]
    return model, head


def capture_hidden_states(final_norm, final_connection):
    """Returns a list that receives the final norm's output, or the streams that the final connection reads."""
    captured = []
    if final_connection:
        final_connection.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0]))
    else:
        final_norm.register_forward_hook(lambda _, inputs, output: captured.append(output))
    return captured


def record_drafts(name, model, head):
    decoder, layer = model.get_decoder(), head.layers[0]
    model_states = capture_hidden_states(getattr(decoder, "norm", None), getattr(decoder, "hyper_connection_mixer", None))
    head_states = capture_hidden_states(getattr(layer, "post_norm", None), getattr(layer, "hyper_connection_mixer", None))
    rng = random.Random(name)
    tokens = [rng.randrange(head.config.vocab_size) for _ in range(POSITIONS[-1] + 1)]
    model(torch.tensor([tokens]))
    # Unlike in transformers, the first token has a position in the head too, with a hidden state of zero.
    previous_states = torch.nn.functional.pad(model_states[0], (0, 0, 1, 0))
    drafts = []
    for position in POSITIONS:
        input_ids, states = tokens[: position + 1], previous_states[:, : position + 1]
        for _ in range(DRAFT_LENGTH):
            position_ids = torch.arange(len(input_ids)).expand(1, 1, -1)
            output = head.forward_layer(0, states, position_ids, None, input_ids=torch.tensor([input_ids]))
            input_ids = [*input_ids, head.shared_head(output[0, -1]).argmax().item()]
            states = torch.cat([states, head_states[-1][:, -1:]], dim=1)
        last_state = base64.b64encode(states[0, -1].numpy().astype("<f4").tobytes()).decode()
        drafts.append({"position": position, "tokens": input_ids[-DRAFT_LENGTH:], "lastHiddenState": last_state})
    return {"tokens": tokens, "drafts": drafts}


enable_stable_selection()
checkpoints = {}
for path in FIXTURES.glob("*checkpoints.json"):
    checkpoints |= json.loads(path.read_text())
fixture = {"transformers": transformers.__version__}
for name in NAMES:
    with tempfile.TemporaryDirectory() as directory, torch.no_grad():
        fixture[name] = record_drafts(name, *load_model(checkpoints[name], directory))
(FIXTURES / "mtp-drafts.json").write_text(json.dumps(fixture) + "\n")

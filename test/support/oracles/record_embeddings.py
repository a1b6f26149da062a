"""Records transformers' embeddings from the model's original weights: mean-pooled and L2-normalized.

Needs torch, transformers and the Hub. Run `python test/support/oracles/record_embeddings.py`.
"""

import json
from pathlib import Path

import torch
import transformers

FIXTURE = Path(__file__).resolve().parents[2] / "fixtures/real/all-MiniLM-L6-v2.json"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "Which ferry leaves first on a Sunday?",
    "Crème brûlée, 東京 and 🐙:\r\n\tDON'T pay $4,200.50!",
    "if (count !== 0) return items.map((item) => item.id);",
    " ".join(f"On day {day} the tide came in a little later." for day in range(40)),
]

tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
model = transformers.AutoModel.from_pretrained(MODEL)


def record_embedding(text):
    inputs = tokenizer(text, return_tensors="pt")
    vector = torch.nn.functional.normalize(model(**inputs).last_hidden_state[0].mean(0), dim=0)
    return {"text": text, "tokenCount": inputs.input_ids.shape[1], "vector": [round(x, 6) for x in vector.tolist()]}


torch.set_grad_enabled(False)
recorded = {"model": MODEL, "transformers": transformers.__version__, "texts": [record_embedding(text) for text in TEXTS]}
FIXTURE.write_text(json.dumps(recorded) + "\n")

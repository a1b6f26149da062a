"""Renders chats with transformers, for sweep-templates.ts.

Reads a JSON list of {"source", "chats"} from standard input, where each chat has the keyword arguments of
`apply_chat_template`. Writes a list of lists of prompts, with null where the template raises an error.
"""

import json
import sys

from transformers.utils.chat_template_utils import render_jinja_template


def render_chat(source, messages, **arguments):
    try:
        prompts, _ = render_jinja_template([messages], chat_template=source, **arguments)
    except Exception:
        return None
    return prompts[0]


json.dump([[render_chat(job["source"], **chat) for chat in job["chats"]] for job in json.load(sys.stdin)], sys.stdout)

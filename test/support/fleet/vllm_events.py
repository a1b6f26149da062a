"""Loads vLLM's event types from its wheel. Importing the package would need torch and CUDA."""

import ast
import sys
import types
import typing
import zipfile
from unittest.mock import MagicMock


def load_kv_events(wheel_path):
    """Runs vllm/distributed/kv_events.py unchanged, with mocks for the vLLM modules that it imports."""
    with zipfile.ZipFile(wheel_path) as wheel:
        events_tree = ast.parse(wheel.read("vllm/distributed/kv_events.py"))
        utils_tree = ast.parse(wheel.read("vllm/v1/core/kv_cache_utils.py"))
    for node in events_tree.body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("vllm"):
            sys.modules[node.module] = MagicMock()

    # The only import that the schema depends on.
    [alias] = [n for n in utils_tree.body if isinstance(n, ast.AnnAssign) and n.target.id == "ExternalBlockHash"]
    sys.modules["vllm.v1.core.kv_cache_utils"].ExternalBlockHash = eval(ast.unparse(alias.value), vars(typing))

    module = sys.modules["kv_events"] = types.ModuleType("kv_events")
    exec(compile(events_tree, "kv_events.py", "exec"), vars(module))
    return module

import asyncio
import json
import unittest

import anthropic
from fixtures import CITIES, KEY, OVERLONG_MESSAGES, QUESTION, URL, Trip, create_unique_document

OPTIONS = {"base_url": URL, "api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
client = anthropic.Anthropic(**OPTIONS)
MODEL = "claude-sonnet-4-5"
GREEDY = {"extra_body": {"temperature": 0}}


def build_cached_prompt(ttl="5m"):
    system = [{"type": "text", "text": create_unique_document(), "cache_control": {"type": "ephemeral", "ttl": ttl}}]
    return {"model": MODEL, "system": system, "messages": QUESTION}


def count_prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


class Messages(unittest.TestCase):
    def test_a_stream_hits_the_cache_and_matches_the_non_streaming_response(self):
        prompt = build_cached_prompt("1h")
        token_count = client.messages.count_tokens(**prompt).input_tokens
        cold = client.messages.create(**prompt, **GREEDY, max_tokens=12)
        with client.messages.stream(**prompt, **GREEDY, max_tokens=12) as stream:
            text = "".join(stream.text_stream)
            warm = stream.get_final_message()
        self.assertGreater(cold.usage.cache_creation.ephemeral_1h_input_tokens, 600)
        self.assertEqual(warm.usage.cache_read_input_tokens, token_count - 1)
        self.assertEqual([count_prompt_tokens(cold.usage), count_prompt_tokens(warm.usage)], [token_count, token_count])
        self.assertEqual(text, cold.content[0].text)

    def test_the_async_client_warms_a_prefix(self):
        async def warm_twice(prompt):
            async with anthropic.AsyncAnthropic(**OPTIONS) as async_client:
                return [(await async_client.messages.create(**prompt, max_tokens=limit)).usage for limit in (0, 1)]

        first, second = asyncio.run(warm_twice(build_cached_prompt()))
        self.assertGreater(first.cache_creation_input_tokens, 600)
        self.assertGreater(second.cache_read_input_tokens, 600)
        self.assertEqual([first.output_tokens, second.cache_creation_input_tokens], [0, 0])

    def test_a_streamed_tool_call_and_its_result(self):
        tools = [{"name": "travel", "input_schema": Trip.model_json_schema()}]
        choice = {"type": "any", "disable_parallel_tool_use": True}
        request = {"model": MODEL, "tools": tools, "max_tokens": 200}
        with client.messages.stream(**request, messages=QUESTION, tool_choice=choice) as stream:
            response = stream.get_final_message()
        (call,) = response.content
        self.assertEqual([response.stop_reason, call.name], ["tool_use", "travel"])
        self.assertIn(call.input["city"], CITIES)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Booked."}
        turns = [{"role": "assistant", "content": response.content}, {"role": "user", "content": [result]}]
        follow_up = client.messages.create(**request, messages=QUESTION + turns)
        self.assertGreaterEqual(follow_up.usage.cache_read_input_tokens, count_prompt_tokens(response.usage))

    def test_output_follows_a_schema(self):
        config = {"format": {"type": "json_schema", "schema": Trip.model_json_schema()}}
        response = client.messages.create(model=MODEL, messages=QUESTION, max_tokens=200, output_config=config)
        self.assertIn(json.loads(response.content[0].text)["city"], CITIES)

    def test_beta_responses_match_the_sdk_types(self):
        prompt = {"model": MODEL, "messages": QUESTION}
        with client.beta.messages.stream(**prompt, max_tokens=4) as stream:
            streamed = stream.get_final_message()
        response = client.beta.messages.create(**prompt, max_tokens=4)
        self.assertIn("citations", response.content[0].model_fields_set)
        self.assertEqual(client.beta.messages.count_tokens(**prompt).input_tokens, count_prompt_tokens(streamed.usage))

    def test_errors_map_to_sdk_exceptions(self):
        with self.assertRaisesRegex(anthropic.BadRequestError, "prompt is too long"):
            client.messages.create(model=MODEL, messages=OVERLONG_MESSAGES, max_tokens=1, stream=True)
        with self.assertRaises(anthropic.AuthenticationError):
            client.with_options(api_key="wrong").models.list()

    def test_models_are_listed(self):
        self.assertEqual({model.max_input_tokens for model in client.models.list()}, {2048})

import unittest

import openai
from fixtures import CITIES, KEY, OVERLONG_MESSAGES, QUESTION, URL, Trip, create_unique_document

client = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True)
MODEL = "gpt-4o"


class ChatCompletions(unittest.TestCase):
    def test_a_stream_hits_the_cache_and_matches_the_non_streaming_response(self):
        messages = [{"role": "system", "content": create_unique_document()}, *QUESTION]
        request = {"model": MODEL, "messages": messages, "max_tokens": 12, "temperature": 0}
        cold = client.chat.completions.create(**request)
        *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
        self.assertEqual("".join(chunk.choices[0].delta.content or "" for chunk in chunks), cold.choices[0].message.content)
        self.assertEqual(last.usage.prompt_tokens_details.cached_tokens, cold.usage.prompt_tokens - 1)

    def test_a_streamed_tool_call_is_parsed(self):
        tools = [openai.pydantic_function_tool(Trip)]
        with client.chat.completions.stream(
            model=MODEL, messages=QUESTION, tools=tools, tool_choice="required", parallel_tool_calls=False
        ) as stream:
            (choice,) = stream.get_final_completion().choices
        self.assertEqual(choice.finish_reason, "tool_calls")
        self.assertIn(choice.message.tool_calls[0].function.parsed_arguments.city, CITIES)

    def test_output_is_parsed(self):
        response = client.chat.completions.parse(model=MODEL, messages=QUESTION, response_format=Trip)
        self.assertIn(response.choices[0].message.parsed.city, CITIES)

    def test_errors_map_to_sdk_exceptions(self):
        with self.assertRaises(openai.BadRequestError) as raised:
            client.chat.completions.create(model=MODEL, messages=OVERLONG_MESSAGES, stream=True)
        self.assertEqual(raised.exception.code, "context_length_exceeded")
        with self.assertRaises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()


class Responses(unittest.TestCase):
    def test_a_streamed_response_is_continued_and_deleted(self):
        prompt = {"model": MODEL, "input": create_unique_document()}
        with client.responses.stream(**prompt, text_format=Trip) as stream:
            first = stream.get_final_response()
        self.assertIn(first.output_parsed.city, CITIES)
        self.assertEqual(client.responses.input_tokens.count(**prompt).input_tokens, first.usage.input_tokens)
        second = client.responses.create(model=MODEL, input="Why?", previous_response_id=first.id, max_output_tokens=16)
        self.assertGreaterEqual(second.usage.input_tokens_details.cached_tokens, first.usage.input_tokens)
        self.assertEqual(client.responses.retrieve(first.id).output_text, first.output_text)
        client.responses.delete(first.id)
        with self.assertRaises(openai.NotFoundError):
            client.responses.retrieve(first.id)

    def test_stored_input_items_match_the_sdk_types(self):
        turns = [*QUESTION, {"role": "assistant", "content": "There."}, *QUESTION]
        tools = [{"type": "function", "name": "travel"}]
        response = client.responses.create(model=MODEL, input=turns, tools=tools, max_output_tokens=2)
        self.assertIn("access_programs", response.model_fields_set)
        items = client.responses.input_items.list(response.id, order="asc").data
        self.assertEqual([item.content[0].text for item in items], ["Where?", "There.", "Where?"])


class Completions(unittest.TestCase):
    def test_a_repeated_prompt_hits(self):
        request = {"model": client.models.list().data[0].id, "prompt": create_unique_document(), "max_tokens": 1}
        cold, warm = (client.completions.create(**request).usage for _ in range(2))
        self.assertEqual(warm.prompt_tokens_details.cached_tokens, cold.prompt_tokens - 1)

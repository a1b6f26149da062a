import json
import unittest
import warnings

from google import genai
from google.genai import types
from fixtures import CITIES, KEY, URL, Trip, create_unique_document

client = genai.Client(api_key=KEY, http_options={"base_url": URL})
MODEL = "gemini-2.5-flash"


class Models(unittest.TestCase):
    def setUp(self):
        # The SDK only warns about a value that is not in an enum.
        warnings.simplefilter("error", UserWarning)

    def test_the_raw_response_has_only_declared_fields(self):
        config = {"max_output_tokens": 4, "should_return_http_response": True}
        body = client.models.generate_content(model=MODEL, contents="Where?", config=config).sdk_http_response.body
        response = types.GenerateContentResponse.model_validate(json.loads(body))
        self.assertGreater(response.usage_metadata.candidates_token_count, 0)

    def test_a_stream_reads_a_named_cache(self):
        cache = client.caches.create(model=MODEL, config={"contents": create_unique_document()})
        config = {"cached_content": cache.name, "max_output_tokens": 4}
        *_, last = client.models.generate_content_stream(model=MODEL, contents="Where?", config=config)
        self.assertGreater(last.usage_metadata.cached_content_token_count, 600)

    def test_output_follows_a_schema(self):
        config = {"response_mime_type": "application/json", "response_json_schema": Trip.model_json_schema()}
        self.assertIn(client.models.generate_content(model=MODEL, contents="Where?", config=config).parsed["city"], CITIES)

// A valid body for each route that reads a prompt, with as many fields and part types as can be combined.

const schema = { type: 'object', properties: { city: { type: 'string', maxLength: 9 } }, required: ['city'] };
const weather = { name: 'weather', description: 'Looks outside' };
const args = { city: 'Oslo' };
const cacheControl = { type: 'ephemeral', ttl: '1h' };
const createTextBlock = (text, fields) => ({ type: 'text', text, ...fields });
const SAMPLING = { temperature: 0.5, top_p: 0.9, top_k: 5, stream: true };
const CACHING = {
  cache_salt: 'salt',
  prompt_cache_key: 'key',
  prompt_cache_retention: '24h',
  prompt_cache_options: { mode: 'implicit', ttl: '30m', prewarm: false, comparison_response_id: 'resp_1' },
};

const chat = {
  model: 'gpt-5.6',
  messages: [
    {
      role: 'developer',
      content: [createTextBlock('Rule', { prompt_cache_breakpoint: { mode: 'explicit', ttl: '12h' } })],
    },
    { role: 'user', content: 'Hello', name: 'Ann', cache_control: cacheControl },
    {
      role: 'assistant',
      content: null,
      reasoning_content: 'Hm',
      tool_calls: [{ id: 'call_1', type: 'function', function: { name: 'weather', arguments: JSON.stringify(args) } }],
    },
    { role: 'tool', tool_call_id: 'call_1', content: 'Rain' },
    { role: 'assistant', content: [{ type: 'refusal', refusal: 'No' }] },
  ],
  tools: [
    { type: 'function', function: { ...weather, parameters: schema, strict: false }, cache_control: cacheControl },
  ],
  tool_choice: { type: 'allowed_tools', allowed_tools: { mode: 'auto', tools: [{ function: { name: 'weather' } }] } },
  parallel_tool_calls: true,
  response_format: { type: 'text', json_schema: { schema } },
  reasoning_effort: 'low',
  chat_template_kwargs: { enable_thinking: true },
  continue_final_message: true,
  max_tokens: 3,
  logprobs: true,
  top_logprobs: 2,
  stream_options: { include_usage: true },
  ...SAMPLING,
  ...CACHING,
};

const completion = {
  prompt: [[1, 2, 3], 'Hello'],
  n: 2,
  max_tokens: 3,
  min_tokens: 1,
  echo: true,
  logprobs: 1,
  seed: 1,
  stop: ['never'],
  stop_token_ids: [7],
  logit_bias: { 7: 1 },
  repetition_penalty: 1.1,
  ...SAMPLING,
};

const response = {
  instructions: 'Rule',
  input: [
    { role: 'user', content: [{ type: 'input_text', text: 'Hello', prompt_cache_breakpoint: {} }] },
    {
      type: 'reasoning',
      id: 'rs_1',
      content: [{ type: 'reasoning_text', text: 'Hm' }],
      encrypted_content: 'plain:SG0=',
    },
    { type: 'function_call', call_id: 'call_1', namespace: 'sky', name: 'weather', arguments: JSON.stringify(args) },
    { type: 'function_call_output', call_id: 'call_1', output: 'Rain' },
    { type: 'web_search_call', id: 'ws_1' },
    { type: 'custom_tool_call', call_id: 'call_2', name: 'patch', input: 'diff' },
    { type: 'custom_tool_call_output', call_id: 'call_2', output: [{ type: 'input_text', text: 'Done' }] },
  ],
  tools: [
    { type: 'namespace', name: 'sky', tools: [{ type: 'function', ...weather, parameters: schema }] },
    { type: 'web_search' },
  ],
  tool_choice: 'auto',
  text: { format: { type: 'text', schema } },
  reasoning: { effort: 'none' },
  include: ['message.output_text.logprobs', 'reasoning.encrypted_content'],
  previous_response_id: null,
  metadata: { run: '1' },
  store: true,
  max_output_tokens: 3,
  ...SAMPLING,
  ...CACHING,
};

const message = {
  model: 'claude-sonnet-4-5',
  system: [createTextBlock('x-anthropic-billing-header: cch=1;\nRule', { cache_control: cacheControl })],
  messages: [
    {
      role: 'user',
      content: [{ type: 'document', title: 'Notes', source: { type: 'content', content: [createTextBlock('A')] } }],
    },
    {
      role: 'assistant',
      content: [
        { type: 'thinking', thinking: 'Hm', signature: 'x' },
        { type: 'tool_use', id: 'toolu_1', name: 'weather', input: args },
      ],
    },
    {
      role: 'user',
      content: [
        {
          type: 'tool_result',
          tool_use_id: 'toolu_1',
          content: [createTextBlock('Rain', { cache_control: cacheControl })],
        },
        { type: 'search_result', source: 'a', title: 'b', content: [createTextBlock('c')] },
      ],
    },
    { role: 'system', content: 'Hurry' },
  ],
  tools: [{ ...weather, input_schema: schema, cache_control: cacheControl }, { type: 'web_search_20250305' }],
  tool_choice: { type: 'auto', name: 'weather', disable_parallel_tool_use: true },
  thinking: { type: 'adaptive' },
  cache_control: { type: 'ephemeral' },
  diagnostics: { previous_message_id: 'msg_1' },
  stop_sequences: ['never'],
  max_tokens: 3,
  ...SAMPLING,
};

const geminiSchema = { type: 'OBJECT', properties: { city: { type: 'STRING', nullable: true } }, propertyOrdering: [] };
const geminiPrompt = {
  system_instruction: { parts: { text: 'Rule' } },
  contents: [
    { role: 'user', parts: [{ text: 'Hello' }] },
    { role: 'model', parts: [{ text: 'Hm', thought: true }, { functionCall: { name: 'weather', args } }] },
    { role: 'user', parts: [{ functionResponse: { name: 'weather', response: { output: 'Rain' } } }] },
  ],
  tools: [{ functionDeclarations: [{ ...weather, parameters: geminiSchema }] }, { googleSearch: {} }],
  toolConfig: { functionCallingConfig: { mode: 'AUTO', allowedFunctionNames: ['weather'] } },
};
const content = {
  ...geminiPrompt,
  cachedContent: null,
  generationConfig: {
    candidateCount: 2,
    maxOutputTokens: 3,
    stopSequences: ['never'],
    responseModalities: ['TEXT'],
    thinkingConfig: { includeThoughts: true, thinkingBudget: 5, thinkingLevel: 'LOW' },
  },
};
const cache = { ...geminiPrompt, model: 'models/any', displayName: 'Notes', ttl: '60.5s', expireTime: null };

const strictSchema = {
  type: 'object',
  properties: {
    a: { $ref: '#/$defs/word' },
    b: { type: 'array', items: { type: ['integer', 'null'], minimum: 1 }, minItems: 1, maxItems: 2 },
    c: { anyOf: [{ enum: [1, 'x'] }, { type: 'string', pattern: '^a+$' }] },
  },
  required: ['a'],
  $defs: { word: { type: 'string', maxLength: 3 } },
};
const structuredMessage = {
  max_tokens: 3,
  messages: [{ role: 'user', content: 'Hello' }],
  output_config: { format: { type: 'json_schema', schema: strictSchema } },
};

export const FULL_BODIES = [
  ['openai', '/v1/chat/completions', chat],
  ['openai', '/v1/completions', completion],
  ['openai', '/v1/responses', response],
  ['anthropic', '/v1/messages', message],
  ['anthropic', '/v1/messages?with-a-schema', structuredMessage],
  ['gemini', '/v1beta/models/any:streamGenerateContent?alt=sse', content],
  ['gemini', '/v1/models/any:countTokens', { generateContentRequest: content }],
  ['gemini', '/v1/cachedContents', cache],
].map(([dialect, path, body]) => ({ dialect, path, body }));

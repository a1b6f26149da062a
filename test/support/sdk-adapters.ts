import { collectChunks } from './test-server.ts';

/**
 * Each adapter sends a chat through one SDK and normalizes the response. A chat has `turns`, and optionally `system`,
 * `tools`, `forcedTool`, `allowedTools`, `schema`, `stop`, `maxTokens` and `stream`. A turn is `{role, text}`. An
 * assistant turn may have `calls`, and a tool turn has the `call` that it is the result of. Reasoning is disabled.
 */
export const SDK_ADAPTERS = {
  openai: (clients, chat) => sendOpenAiChat(clients.openai, chat),
  responses: (clients, chat) => sendResponsesChat(clients.openai, chat),
  anthropic: (clients, chat) => sendAnthropicChat(clients.anthropic, chat),
  gemini2: (clients, chat) => sendGeminiChat(clients.gemini2, chat),
  gemini3: (clients, chat) => sendGeminiChat(clients.gemini3, chat),
};

export const createUserTurn = (text) => ({ role: 'user', text });

/** Arguments that are not valid JSON are returned as text. */
function parseToolCall(id, { name, arguments: json }) {
  try {
    return { id, name, args: JSON.parse(json) };
  } catch {
    return { id, name, args: json };
  }
}

async function sendOpenAiChat(client, chat) {
  const { system, turns, tools, forcedTool, allowedTools, schema, stop, maxTokens = 200, stream } = chat;
  const toToolReference = (name) => ({ type: 'function', function: { name } });
  const allowed = allowedTools && { mode: 'required', tools: allowedTools.map(toToolReference) };
  const messages = turns.map(({ role, text, calls, call }) => ({
    role,
    content: text,
    tool_call_id: call?.id,
    tool_calls: calls?.map(({ id, name, args }) => ({
      id,
      type: 'function',
      function: { name, arguments: JSON.stringify(args) },
    })),
  }));
  const body = {
    model: 'gpt-4o',
    messages: system ? [{ role: 'system', content: system }, ...messages] : messages,
    tools: tools?.map((tool) => ({ type: 'function', function: tool })),
    tool_choice: allowed
      ? { type: 'allowed_tools', allowed_tools: allowed }
      : forcedTool && toToolReference(forcedTool),
    response_format: schema && { type: 'json_schema', json_schema: { name: 'output', schema } },
    stop,
    max_tokens: maxTokens,
    temperature: 0,
    reasoning_effort: 'none',
  };
  const { choices, usage } = await (stream
    ? client.chat.completions.stream({ ...body, stream_options: { include_usage: true } }).finalChatCompletion()
    : client.chat.completions.create(body));
  return {
    text: choices[0].message.content ?? '',
    calls: choices[0].message.tool_calls?.map((call) => parseToolCall(call.id, call.function)) ?? [],
    finish: choices[0].finish_reason,
    promptTokens: usage.prompt_tokens,
    cachedTokens: usage.prompt_tokens_details.cached_tokens,
    outputTokens: usage.completion_tokens,
  };
}

function toResponsesItems({ role, text, calls = [], call }) {
  if (call) return { type: 'function_call_output', call_id: call.id, output: text };
  const items = calls.map(({ id, name, args }) => ({
    type: 'function_call',
    call_id: id,
    name,
    arguments: JSON.stringify(args),
  }));
  return text ? [{ role, content: text }, ...items] : items;
}

async function sendResponsesChat(client, chat) {
  const { system, turns, tools, forcedTool, allowedTools, schema, stop, maxTokens = 200, stream } = chat;
  const toToolReference = (name) => ({ type: 'function', name });
  const allowed = allowedTools && { type: 'allowed_tools', mode: 'required', tools: allowedTools.map(toToolReference) };
  const body = {
    model: 'gpt-4o',
    instructions: system,
    input: turns.flatMap(toResponsesItems),
    tools: tools?.map((tool) => ({ type: 'function', ...tool })),
    tool_choice: allowed ?? (forcedTool && toToolReference(forcedTool)),
    text: schema && { format: { type: 'json_schema', name: 'output', schema } },
    stop,
    max_output_tokens: maxTokens,
    temperature: 0,
    reasoning: { effort: 'none' },
  };
  const { output, status, incomplete_details, error, usage } = await (stream
    ? client.responses.stream(body).finalResponse()
    : client.responses.create(body));
  if (error) throw new Error(error.code);
  return {
    text: output.flatMap(({ type, content }) => (type === 'message' ? content[0].text : [])).join(''),
    calls: output.filter(({ type }) => type === 'function_call').map((item) => parseToolCall(item.call_id, item)),
    finish: incomplete_details?.reason ?? status,
    promptTokens: usage.input_tokens,
    cachedTokens: usage.input_tokens_details.cached_tokens,
    outputTokens: usage.output_tokens,
  };
}

function toAnthropicMessage({ role, text, calls, call }) {
  if (call) return { role: 'user', content: [{ type: 'tool_result', tool_use_id: call.id, content: text }] };
  if (!calls) return { role, content: text };
  const uses = calls.map(({ id, name, args }) => ({ type: 'tool_use', id, name, input: args }));
  return { role, content: text ? [{ type: 'text', text }, ...uses] : uses };
}

async function sendAnthropicChat(client, { system, turns, tools, forcedTool, schema, stop, maxTokens = 200, stream }) {
  const body = {
    model: 'claude-sonnet-4-5',
    system,
    messages: turns.map(toAnthropicMessage),
    tools: tools?.map(({ parameters, ...tool }) => ({ ...tool, input_schema: parameters })),
    tool_choice: forcedTool && { type: 'tool', name: forcedTool },
    output_config: schema && { format: { type: 'json_schema', schema } },
    stop_sequences: stop,
    max_tokens: maxTokens,
    temperature: 0,
  };
  const { content, stop_reason, usage } = await (stream
    ? client.messages.stream(body).finalMessage()
    : client.messages.create(body));
  return {
    text: content.map(({ text }) => text ?? '').join(''),
    calls: content.filter(({ type }) => type === 'tool_use').map(({ id, name, input }) => ({ id, name, args: input })),
    finish: stop_reason,
    promptTokens: usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens,
    cachedTokens: usage.cache_read_input_tokens,
    outputTokens: usage.output_tokens,
  };
}

function toGeminiContent({ role, text, calls = [], call }) {
  if (call) return { role: 'user', parts: [{ functionResponse: { name: call.name, response: { output: text } } }] };
  const parts = [...(text ? [{ text }] : []), ...calls.map((functionCall) => ({ functionCall }))];
  return { role: role === 'assistant' ? 'model' : role, parts };
}

async function sendGeminiChat(client, chat) {
  const { system, turns, tools, forcedTool, allowedTools, schema, stop, maxTokens = 200, stream } = chat;
  const allowedFunctionNames = allowedTools ?? (forcedTool && [forcedTool]);
  const declarations = tools?.map(({ parameters, ...tool }) => ({ ...tool, parametersJsonSchema: parameters }));
  const request = {
    model: 'gemini-2.5-flash',
    contents: turns.map(toGeminiContent),
    config: {
      systemInstruction: system,
      tools: tools && [{ functionDeclarations: declarations }],
      toolConfig: allowedFunctionNames && { functionCallingConfig: { mode: 'ANY', allowedFunctionNames } },
      responseMimeType: schema && 'application/json',
      responseJsonSchema: schema,
      stopSequences: stop,
      maxOutputTokens: maxTokens,
      temperature: 0,
      thinkingConfig: { thinkingBudget: 0 },
    },
  };
  const chunks = stream
    ? await collectChunks(await client.models.generateContentStream(request))
    : [await client.models.generateContent(request)];
  const parts = chunks.flatMap(({ candidates }) => candidates[0].content.parts);
  const { candidates, usageMetadata } = chunks.at(-1);
  return {
    text: parts.map(({ text }) => text ?? '').join(''),
    calls: parts.flatMap(({ functionCall }) => functionCall ?? []),
    finish: candidates[0].finishReason,
    promptTokens: usageMetadata.promptTokenCount,
    cachedTokens: usageMetadata.cachedContentTokenCount,
    outputTokens: usageMetadata.candidatesTokenCount,
  };
}

// Requests that are expensive to parse, validate, render or tokenize.
// At scale 1, each is near a limit in docs/limits.md.

export interface WorstCaseRequest {
  readonly name: string;
  readonly path: string;
  createBody(): string;
}

/** Repeats `text` `count * scale` times. */
type Repeat = (text: string, count: number) => string;
/** Joins `count * scale` copies of `template` with commas, replacing each `#` with the index in base 36. */
type Join = (count: number, template: string) => string;
type RequestCase = [name: string, path: string, createBody: () => string];
/** A position in a request body. `wrap` returns a body that has the given JSON text at that position. */
type BodyLocation = [name: string, path: string, wrap: (json: string) => string];
type TextFactories = Record<string, () => string>;

const CHAT = '/v1/chat/completions';
const RESPONSES = '/v1/responses';
const MESSAGES = '/v1/messages';
const GEMINI = '/v1beta/models/any:generateContent';
const CACHES = '/v1beta/cachedContents';
/** The longest token in SmolLM2's vocabulary, at 81 bytes. */
const LONG_TOKEN_ID = 46_778;

/** Bodies are built as text, because `JSON.stringify` cannot produce `1.0` and big integers. */
export function createLargeBodyRequests(scale: number): WorstCaseRequest[] {
  const repeat: Repeat = (text, count) => text.repeat(Math.ceil(count * scale));
  const join: Join = (count, template) =>
    Array.from({ length: Math.ceil(count * scale) }, (_, index) => template.replaceAll('#', index.toString(36))).join();
  const json = createJsonValues(repeat, join);
  const texts = createTexts(repeat);
  const cases = [...createStructureCases(repeat, join)];
  for (const [location, path, wrap] of JSON_LOCATIONS) {
    const names = location === 'a tool' ? Object.keys(json) : ['keys', 'floats'];
    for (const name of names) cases.push([`${name} in ${location}`, path, () => wrap(json[name]!())]);
  }
  for (const [location, path, wrap] of TEXT_LOCATIONS) {
    const names = location === 'a message' ? Object.keys(texts) : ['escapes', 'non-ASCII words'];
    for (const name of names) cases.push([`${name} in ${location}`, path, () => wrap(`"${texts[name]!()}"`)]);
  }
  return cases.map(([name, path, createBody]) => ({ name, path, createBody }));
}

function createJsonValues(repeat: Repeat, join: Join): TextFactories {
  const nest = (value: string) => `${'{"a":'.repeat(118)}${value}${'}'.repeat(118)}`;
  return {
    keys: () => `{${join(490_000, '"k#":1')}}`,
    'integer keys': () =>
      `{${join(490_000, '"#":1').replace(/"(\w+)"/g, (_, key) => `"${Number.parseInt(key, 36) * 4001}"`)}}`,
    'long keys': () => `{${join(480, `"${'k'.repeat(17_000)}#":1`)}}`,
    shapes: () => `{"a":[${join(240_000, '{"k#":1}')}]}`,
    floats: () => `{"a":[${repeat('1.0,', 2e6)}1]}`,
    integers: () => `{"a":[${repeat('1,', 4e6)}1]}`,
    'big integers': () => `{"a":[${join(1900, '9'.repeat(4300))}]}`,
    'short strings': () => `{"a":[${join(1e6, '"#"')}]}`,
    'deep values': () => nest(`[${repeat('1,', 1e6)}1]`),
  };
}

function createTexts(repeat: Repeat): TextFactories {
  return {
    words: () => repeat('lorem ipsum dolor ', 450_000),
    'non-ASCII words': () => repeat('字a ', 1.6e6),
    escapes: () => repeat('\\"a ', 2e6),
    'Unicode escapes': () => repeat('\\u00e9 ', 1.1e6),
    'unpaired surrogates': () => repeat('\\ud800 ', 1.1e6),
    'control tokens': () => repeat('<|im_end|>', 8e5),
    'one word': () => repeat('a', 2e6),
    digits: () => repeat('1', 2e6),
    spaces: () => repeat(' ', 2e6),
    'combining marks': () => repeat('\u0301\u0316', 1e6),
  };
}

const USER = '{"role":"user","content":"a"}';
const SETTINGS = '"max_tokens":1,"temperature":0';
const CONTENTS = '"contents":[{"parts":[{"text":"a"}]}]';
const buildChatBody = (messages: string, extraFields = '') => `{${extraFields}${SETTINGS},"messages":[${messages}]}`;
const buildResponsesBody = (input: string, extraFields = '') =>
  `{${extraFields}"max_output_tokens":1,"temperature":0,"input":[${input}]}`;
const buildGeminiBody = (fields: string, config = '') =>
  `{${fields},"generationConfig":{${config}"maxOutputTokens":1,"temperature":0}}`;
const buildContents = (role: string, items: string) => `"contents":[{"role":"${role}","parts":[${items}]}]`;
const buildMessage = (role: string, blocks: string) => `{"role":"${role}","content":[${blocks}]}`;
const buildTool = (json: string, extraFields = '') =>
  `"tools":[{"function":{${extraFields}"name":"t","parameters":${json}}}],`;
const buildResponseFormat = (json: string) =>
  `"response_format":{"type":"json_schema","json_schema":{"schema":${json}}},`;
const buildGeminiTool = (json: string) =>
  `"tools":[{"functionDeclarations":[{"name":"t","parameters":{"properties":${json}}}]}]`;
const buildCallMessage = (items: string) => `{"role":"assistant","tool_calls":[${items}]}`;
const buildCall = (json: string) => `{"id":"a","function":{"name":"t","arguments":${JSON.stringify(json)}}}`;

const JSON_LOCATIONS: BodyLocation[] = [
  ['a tool', CHAT, (json) => buildChatBody(USER, buildTool(json))],
  ['a strict tool', CHAT, (json) => buildChatBody(USER, buildTool(json, '"strict":true,'))],
  ['a schema', CHAT, (json) => buildChatBody(USER, buildResponseFormat(json))],
  ['template arguments', CHAT, (json) => buildChatBody(USER, `"chat_template_kwargs":${json},`)],
  ['tool arguments', CHAT, (json) => buildChatBody(buildCallMessage(buildCall(json)))],
  ['logit_bias', CHAT, (json) => buildChatBody(USER, `"logit_bias":${json},`)],
  ['the body itself', CHAT, (json) => buildChatBody(USER, `${json.slice(1, -1)},`)],
  ['an unterminated body', CHAT, (json) => json.slice(0, -1)],
  ['a Responses body', RESPONSES, (json) => buildResponsesBody(USER, `${json.slice(1, -1)},`)],
  ['a Responses item', RESPONSES, (json) => buildResponsesBody(`{${json.slice(1, -1)},${USER.slice(1)}`)],
  ['Responses metadata', RESPONSES, (json) => buildResponsesBody(USER, `"stream":true,"metadata":${json},`)],
  [
    'a Responses tool',
    RESPONSES,
    (json) => buildResponsesBody(USER, `"tools":[{"type":"function","name":"t","parameters":${json}}],`),
  ],
  [
    'a hosted tool',
    RESPONSES,
    (json) => buildResponsesBody(USER, `"tools":[{"type":"web_search","filters":${json}}],`),
  ],
  [
    'an Anthropic call',
    MESSAGES,
    (json) => buildChatBody(buildMessage('assistant', `{"type":"tool_use","id":"a","name":"t","input":${json}}`)),
  ],
  ['a Gemini tool', GEMINI, (json) => buildGeminiBody(`${CONTENTS},${buildGeminiTool(json)}`)],
  [
    'a Gemini result',
    GEMINI,
    (json) => buildGeminiBody(buildContents('user', `{"functionResponse":{"name":"t","response":${json}}}`)),
  ],
  ['a named cache', CACHES, (json) => `{${buildGeminiTool(json)}}`],
  ['a pin', '/cache/pin', (json) => buildChatBody(USER, buildTool(json))],
];

const TEXT_LOCATIONS: BodyLocation[] = [
  ['a message', CHAT, (text) => buildChatBody(`{"role":"user","content":${text}}`)],
  ['a prompt', '/v1/completions', (text) => `{${SETTINGS},"prompt":${text}}`],
  ['a text to tokenize', '/tokenize', (text) => `{"prompt":${text}}`],
  ['a text to embed', '/v1/embeddings', (text) => `{"input":${text}}`],
  ['the model name', CHAT, (text) => buildChatBody(USER, `"model":${text},`)],
  ['the cache key', CHAT, (text) => buildChatBody(USER, `"prompt_cache_key":${text},`)],
  ['tool_choice', CHAT, (text) => buildChatBody(USER, `"tool_choice":{"function":{"name":${text}}},`)],
  ['cached reasoning', CACHES, (text) => `{${buildContents('model', `{"thought":true,"text":${text}},{"text":"a"}`)}}`],
  ['Responses instructions', RESPONSES, (text) => buildResponsesBody(USER, `"stream":true,"instructions":${text},`)],
];

function createStructureCases(repeat: Repeat, join: Join): RequestCase[] {
  const properties = Array.from({ length: 75 }, (_, index) => `"p${index}":{"type":"string"}`);
  const buildManyTools = () =>
    `"tools":[${join(2048, `{"function":{"name":"t#","parameters":{"properties":{${properties}}}}}`)}],`;
  const buildTextBlocks = () => join(160_000, '{"type":"text","text":"a"}');
  const buildTurns = (count: number) => join(count, `${USER},{"role":"assistant","content":"${'a b '.repeat(10)}"}`);
  const buildGeminiCalls = (count: number) => join(count, '{"functionCall":{"name":"#"}}');
  const buildGeminiResults = () => join(9000, '{"functionResponse":{"name":"other"}}');
  const buildIds = (count: number) => `${repeat('1,', count)}1`;
  return [
    ['messages', CHAT, () => buildChatBody(buildTurns(5000))],
    ['content parts', CHAT, () => buildChatBody(buildMessage('user', buildTextBlocks()))],
    [
      'parts with breakpoints',
      CHAT,
      () => buildChatBody(buildMessage('user', join(99_000, '{"type":"text","text":"a","cache_control":{}}'))),
    ],
    ['tools', CHAT, () => buildChatBody(USER, buildManyTools())],
    [
      'enforced keys',
      CHAT,
      () => buildChatBody(USER, buildResponseFormat(`{"examples":[{${join(100_000, '"k#":1')}}]}`)),
    ],
    ['too many tools', CHAT, () => buildChatBody(USER, `"tools":[${join(120_000, '{"function":{"name":"#"}}')}],`)],
    ['tool calls', CHAT, () => buildChatBody(buildCallMessage(join(80_000, buildCall('{}'))))],
    [
      'consecutive tool calls',
      CHAT,
      () => buildChatBody(join(10_000, buildCallMessage(Array(7).fill(buildCall('{}')).join()))),
    ],
    [
      'reasoning markers',
      CHAT,
      () => buildChatBody(`{"role":"assistant","content":"${repeat('<think>', 1e6)}"},${USER}`),
    ],
    ['stop strings', CHAT, () => buildChatBody(USER, `"n":128,"stop":[${join(64, `"#${'a'.repeat(250)}"`)}],`)],
    ['token ids', '/v1/completions', () => `{${SETTINGS},"prompt":[${buildIds(4e6)}]}`],
    ['token ids to render', '/v1/completions/render', () => `{"prompt":[${buildIds(4e6)}]}`],
    ['strings as token ids', '/v1/completions', () => `{"prompt":[1,${join(1e6, '"#"')}]}`],
    ['prompts', '/v1/completions', () => `{${SETTINGS},"prompt":[${Array(128).fill(`[${buildIds(32_000)}]`)}]}`],
    [
      'echoed prompts',
      '/v1/completions',
      () => `{${SETTINGS},"echo":true,"prompt":[${Array(128).fill(`[${repeat(`${LONG_TOKEN_ID},`, 10_000)}1]`)}]}`,
    ],
    [
      'a context of long tokens',
      '/v1/completions',
      () => `{${SETTINGS},"prompt":[${repeat(`${LONG_TOKEN_ID},`, 250_000)}1]}`,
    ],
    [
      'a context of other long tokens',
      '/v1/completions',
      () => `{${SETTINGS},"prompt":[${repeat('45855,', 250_000)}1]}`,
    ],
    ['an echoed prompt', '/v1/completions', () => `{${SETTINGS},"echo":true,"prompt":[${buildIds(250_000)}]}`],
    [
      'an echo with logprobs',
      '/v1/completions',
      () => `{${SETTINGS},"echo":true,"logprobs":0,"prompt":[${buildIds(250_000)}]}`,
    ],
    [
      'an echo with top logprobs',
      '/v1/completions',
      () => `{${SETTINGS},"echo":true,"logprobs":20,"prompt":[${buildIds(49_000)}]}`,
    ],
    ['a full context', CHAT, () => buildChatBody(`{"role":"user","content":"${repeat('a ', 250_000)}"}`)],
    [
      'a full context, with other whitespace',
      CHAT,
      () => buildChatBody(`{"role":"user","content":"${repeat('a\\n', 125_000)}"}`),
    ],
    ['tokens to detokenize', '/detokenize', () => `{"tokens":[${buildIds(262_143)}]}`],
    ['long tokens to detokenize', '/detokenize', () => `{"tokens":[${repeat(`${LONG_TOKEN_ID},`, 262_143)}1]}`],
    ['token strings', '/tokenize', () => `{"return_token_strs":true,"prompt":"${repeat('a ', 260_000)}"}`],
    ['tokens to list', '/tokenize', () => `{"prompt":"${repeat('a ', 750_000)}"}`],
    ['texts to embed', '/v1/embeddings', () => `{"input":[${join(2048, '"#"')}]}`],
    ['entries to warm', '/cache/warm', () => `[{"prompt":""},${join(240_000, '{"prompt":"a"}')}]`],
    ['Responses items', RESPONSES, () => buildResponsesBody(buildTurns(5000))],
    [
      'Responses parts',
      RESPONSES,
      () => buildResponsesBody(buildMessage('user', join(160_000, '{"type":"text","text":""}'))),
    ],
    [
      'Responses calls',
      RESPONSES,
      () => buildResponsesBody(join(10_000, '{"type":"function_call","call_id":"#","name":"t","arguments":""}')),
    ],
    [
      'Responses hosted tools',
      RESPONSES,
      () => buildResponsesBody(USER, `"tools":[${join(240_000, '{"type":"#"}')}],`),
    ],
    ['Responses includes', RESPONSES, () => buildResponsesBody(USER, `"include":[${join(1e6, '"#"')}],`)],
    [
      'Anthropic blocks',
      MESSAGES,
      () => buildChatBody(buildMessage('user', buildTextBlocks()), '"cache_control":{"type":"ephemeral"},'),
    ],
    [
      'Anthropic results',
      MESSAGES,
      () => buildChatBody(buildMessage('user', join(160_000, '{"type":"tool_result","tool_use_id":""}'))),
    ],
    [
      'Anthropic blocks to count',
      `${MESSAGES}/count_tokens`,
      () => buildChatBody(buildMessage('user', buildTextBlocks())),
    ],
    ['Gemini parts', GEMINI, () => buildGeminiBody(buildContents('user', join(240_000, '{"text":"a"}')))],
    ['Gemini empty parts', GEMINI, () => buildGeminiBody(buildContents('user', join(490_000, '{}')))],
    ['Gemini calls', GEMINI, () => buildGeminiBody(buildContents('model', buildGeminiCalls(120_000)))],
    [
      'Gemini unmatched results',
      GEMINI,
      () =>
        buildGeminiBody(
          `"contents":[{"role":"model","parts":[${buildGeminiCalls(110_000)}]},{"parts":[${buildGeminiResults()}]}]`,
        ),
    ],
    ['a full named cache', CACHES, () => `{${buildContents('model', buildGeminiCalls(8000))}}`],
  ];
}

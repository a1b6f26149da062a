import { isDeepStrictEqual } from 'node:util';
import { TAG_PATTERN } from '../../../src/common/output-syntax.ts';
import { normalizeConversation } from '../../../src/generation/input/normalize-conversation.ts';
import { removeCommonPrefix } from '../../../src/tokenizer/template/call-syntax.ts';
import { acceptsText, compileSpec, compileValidator, sampleOutputs } from '../grammar/schema-sampling.ts';
import { createOutputFormat, parseChunks } from './syntaxes.ts';

// Checks that the assistant turns that a template renders are parsed back, and that the grammar allows them.

const describe = (schema) => ({ ...schema, description: 'A value' });
const PROPERTIES = {
  count: describe({ type: 'integer', minimum: -9, maximum: 99 }),
  flag: describe({ type: 'boolean' }),
  items: describe({ type: 'array', items: { enum: ['a', "b'", 1.5, null] }, maxItems: 4 }),
  point: describe({ type: 'object', properties: { x: describe({ type: 'boolean' }) }, required: ['x'] }),
  text: describe({ type: 'string', maxLength: 40 }),
};
export const TOOLS = [
  {
    name: 'get_tide',
    description: 'Tides',
    parameters: { type: 'object', properties: PROPERTIES, required: ['text'] },
  },
  { name: 'get', description: 'Time', parameters: { type: 'object', properties: {}, required: [] } },
];
const GRAMMAR_TOOLS = TOOLS.map(({ name, parameters }) => ({ name, schema: parameters, field: 'tools', strict: true }));
const validateArguments = compileValidator(TOOLS[0]!.parameters);
export const QUESTION = { role: 'user', content: 'When is high tide?' };

const createCall = (values, name = 'get_tide', id = 'call00001') => ({
  id,
  name,
  argumentsJson: JSON.stringify(values),
});
const createTurn = (fields) => ({ role: 'assistant', content: '', ...fields });
const createTextTurn = (text) => createTurn({ toolCalls: [createCall({ count: 1, text })] });
const toolCalls = [createCall({ text: 'Brest' })];

export const TURNS = {
  text: createTurn({ content: 'At noon.' }),
  reasoning: createTurn({ content: 'At noon.', reasoning: 'Look it up.' }),
  single: createTurn({ toolCalls }),
  parallel: createTurn({
    toolCalls: [
      ...toolCalls,
      createCall({}, 'get', 'call00002'),
      createCall({ text: 'Cork' }, 'get_tide', 'call00003'),
    ],
  }),
  textBefore: createTurn({ content: 'Checking.', toolCalls }),
  reasoningBefore: createTurn({ reasoning: 'Look it up.', toolCalls }),
  scalars: createTurn({ toolCalls: [createCall({ count: -3, flag: false, text: '12' })] }),
  containers: createTurn({ toolCalls: [createCall({ items: ['a', "b'", 1.5, null], point: { x: true }, text: 'a' })] }),
  quotes: createTextTurn(String.raw`it's "a" \n\ é😀`),
  markup: createTextTurn('f(x), {"a": [1]} <b> & ```'),
  lines: createTextTurn('a\n\n  b'),
  empty: createTextTurn(''),
};

export function renderConversation(template, messages, fields = {}) {
  const conversation = { messages, tools: TOOLS, generationPromptMode: 'add' as const, ...fields };
  return template.render(normalizeConversation(conversation, template.capabilities).chat).text;
}

/** What a model generates for `turn`: its rendering after the generation prompt, and before the end of the turn. */
function renderOutput(template, turn) {
  const { reasoningSyntax, toolCallSyntax } = template.capabilities;
  const render = (messages, generationPromptMode) =>
    renderConversation(template, [QUESTION, ...messages], { generationPromptMode, thinking: true })
      .split(QUESTION.content)
      .at(-1);
  const rendering = render([turn], 'none');
  const text = removeCommonPrefix(rendering, render([], 'add'));
  const prompt = rendering.slice(0, rendering.length - text.length).trimEnd();
  const footer = render([TURNS.text], 'none').split(TURNS.text.content)[1];
  const ends = [footer, ...(footer.match(new RegExp(TAG_PATTERN, 'g')) ?? []), ...(toolCallSyntax.stopTokens ?? [])];
  const end = Math.min(
    ...ends.map((marker) => (marker.trim() && text.includes(marker) ? text.indexOf(marker) : Infinity)),
  );
  let reasoning = reasoningSyntax && !prompt.endsWith(reasoningSyntax.end) ? 'possible' : 'closed';
  // Some templates end the prompt inside the reasoning, and omit it from the turn.
  const isOpen =
    reasoningSyntax &&
    (prompt.endsWith(reasoningSyntax.start) ||
      (text.includes(reasoningSyntax.end) && !text.includes(reasoningSyntax.start)));
  if (isOpen && !reasoningSyntax.messages) reasoning = 'open';
  return { output: text.slice(0, end), reasoning };
}

function collectTurn(events) {
  const getTexts = (kind) =>
    events.filter((event) => event.startsWith(`${kind}:`)).map((event) => event.slice(kind.length + 1));
  const parseJson = (json) => {
    try {
      return JSON.parse(json);
    } catch {
      return json;
    }
  };
  return {
    prose: [...getTexts('reasoning'), ...getTexts('text')].join('').trim(),
    reasoning: getTexts('reasoning').join('').trim(),
    names: getTexts('call'),
    values: getTexts('arguments').map(parseJson),
  };
}

function compileCalls(template, calls) {
  const reasoningSyntax = calls.syntax.messages && template.capabilities.reasoningSyntax;
  return compileSpec({ reasoning: reasoningSyntax ? 'possible' : 'closed', reasoningSyntax, calls });
}

/** Describes each failure, by the name of the turn. */
export async function findRoundTripFailures(template): Promise<Record<string, string>> {
  const { reasoningSyntax, toolCallSyntax: syntax, supportsParallelToolCalls } = template.capabilities;
  const calls = { syntax, tools: GRAMMAR_TOOLS, required: true, parallel: true };
  const grammar = compileCalls(template, calls);
  const failures: Record<string, string> = {};
  for (const [name, turn] of Object.entries(TURNS)) {
    if (name === 'parallel' && !supportsParallelToolCalls) continue;
    const { output, reasoning } = renderOutput(template, turn);
    const format = await createOutputFormat(template, GRAMMAR_TOOLS, reasoning);
    const events = parseChunks(format, [output]);
    const actual = collectTurn(events);
    // A template may omit the reasoning or the text, or render the text before a call as reasoning.
    const keepRendered = (text) => (text && output.includes(text) ? text : '');
    const expected = {
      prose: keepRendered(turn.reasoning) + keepRendered(turn.content),
      reasoning: keepRendered(turn.reasoning) || (syntax.messages && turn.toolCalls ? actual.reasoning : ''),
      names: turn.toolCalls?.map((call) => call.name) ?? [],
      values: turn.toolCalls?.map((call) => JSON.parse(call.argumentsJson)) ?? [],
    };
    const splits = [
      [...output],
      ...[...output].map((_, index, all) => [all.slice(0, index).join(''), all.slice(index).join('')]),
    ];
    const callText = syntax.messages ? ` ${output}` : output.split(reasoningSyntax?.end).at(-1).trimStart();
    const isForceable = turn.toolCalls && !turn.content && !turn.reasoning;
    if (!isDeepStrictEqual(actual, expected)) failures[name] = `is parsed as ${JSON.stringify(events)}`;
    else if (splits.some((chunks) => !isDeepStrictEqual(parseChunks(format, chunks), events)))
      failures[name] = 'depends on the chunks';
    else if (isForceable && !acceptsText(grammar, callText)) failures[name] = 'is masked';
    if (failures[name]) failures[name] = `${JSON.stringify(output)} ${failures[name]}`;
  }
  return failures;
}

/** Samples required calls from the grammar, and returns those that are not parsed as calls that match their schemas. */
export async function findInvalidForcedOutputs(template, sampleCount): Promise<string[]> {
  const { toolCallSyntax: syntax } = template.capabilities;
  const format = await createOutputFormat(template, GRAMMAR_TOOLS, syntax.messages ? 'possible' : 'closed');
  const calls = { syntax, tools: GRAMMAR_TOOLS.slice(0, 1), required: true, parallel: false };
  // Many samples of messages start reasoning, and never end.
  const outputs = sampleOutputs(compileCalls(template, calls), syntax.messages ? 4 * sampleCount : sampleCount);
  if (outputs.length === 0) return ['No sample ended.'];
  return outputs.filter((output) => {
    const { prose, names, values } = collectTurn(parseChunks(format, [output.replace(/^ (?!to=)/, '')]));
    return prose !== '' || names.join() !== 'get_tide' || !validateArguments(values[0]);
  });
}

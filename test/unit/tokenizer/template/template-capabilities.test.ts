import { expect, test } from 'vitest';
import { createChatTemplate } from '../../../../src/tokenizer/template/rendered-chat.ts';
import { CALL_FORMATS, createCallTemplateSource, UNTYPED_FORMATS } from '../../../support/tokenizer/call-templates.ts';
import {
  findInvalidForcedOutputs,
  findRoundTripFailures,
  QUESTION,
  renderConversation,
  TURNS,
} from '../../../support/tokenizer/round-trip.ts';
import { createTemplate, readSyntaxTemplate } from '../../../support/tokenizer/syntaxes.ts';

const createLoop = (body) => `{% for message in messages %}${body}{% endfor %}`;

test.each([
  ['mentions the tags only in a comment', `{# <think> #}${createLoop('{{ message.content }}')}`, undefined],
  ['builds the tag from parts', `${createLoop('{{ message.content }}')}{{ '<thi' ~ 'nk>' }}`, '<think>'],
  ['only strips reasoning', createLoop("{{ message.content.split('<channel|>')[-1] }}"), '<|channel>thought'],
])('detects the reasoning syntax of a template that %s', (_description, source, expected) => {
  expect(createTemplate(source).capabilities.reasoningSyntax?.start).toBe(expected);
});

test("a tool call syntax takes the template's whitespace and literals", () => {
  const source = readSyntaxTemplate('tagged')
    .replace(String.raw`{{ '\n' if not loop.first }}`, '')
    .replace(String.raw`'\n</parameter>\n'`, "'</parameter>'");
  expect(createTemplate(source).capabilities.toolCallSyntax).toMatchObject({
    separator: '\n</tool_call><tool_call>\n',
    call: { keyEnd: '>\n', valueEnd: '</parameter>', literals: { true: 'True', false: 'False', null: 'None' } },
  });
});

test('a template that renders calls in an unknown syntax gets the generic format, whatever its prompt describes', () => {
  const source = readSyntaxTemplate('content-tags').replace('message.content', 'message.content ~ message.tool_calls');
  expect(createTemplate(source).capabilities.toolListLocation).toBeUndefined();
  expect(createTemplate(readSyntaxTemplate('content-tags')).capabilities.toolListLocation).toBe('variable');
});

const createCallTemplate = (format) => createTemplate(createCallTemplateSource(format));
const RESULT = { role: 'tool', content: 'Noon', toolCallId: 'call00001' };

test.each(Object.keys(CALL_FORMATS))('calls in the format %s round-trip, and can be forced', async (name) => {
  const template = createCallTemplate(CALL_FORMATS[name]);
  expect(template.capabilities.rendersToolCalls).toBe(true);
  expect(await findRoundTripFailures(template)).toEqual({});
  expect(await findInvalidForcedOutputs(template, 2)).toEqual([]);
});

test.each(Object.keys(UNTYPED_FORMATS))('the schema determines the types of untyped %s arguments', async (name) => {
  const template = createCallTemplate(UNTYPED_FORMATS[name]);
  const failures = Object.values(await findRoundTripFailures(template));
  expect(failures.filter((failure) => !failure.endsWith('is masked'))).toEqual([]);
  expect(await findInvalidForcedOutputs(template, 2)).toEqual([]);
});

test('a template that numbers its calls gets the generic format', () => {
  const template = createCallTemplate({ call: '<call>{{ name }}:{{ loop.index }}<args>{{ values | tojson }}' });
  expect(template.capabilities).toMatchObject({ rendersToolCalls: false, rendersToolResults: false });
});

test('the end of a turn of calls is a stop token only if it differs from that of other turns', () => {
  const getStopTokens = (format) => createCallTemplate(format).capabilities.toolCallSyntax.stopTokens;
  expect(getStopTokens(CALL_FORMATS.nameInTag)).toEqual(['<|eom|>', '<|end|>']);
  expect(getStopTokens(CALL_FORMATS.fenced)).toBeUndefined();
});

test('reasoning reaches a template that reads it from a content block', () => {
  const template = createCallTemplate(CALL_FORMATS.markerPerCall);
  expect(template.capabilities.reasoningSyntax).toMatchObject({ start: '[THINK]', end: '[/THINK]' });
  expect(renderConversation(template, [QUESTION, TURNS.reasoning, QUESTION])).toContain(
    '<|assistant|>[THINK]Look it up.[/THINK]At noon.<|end|>',
  );
});

test.each(['not message.content', 'message.content is none'])(
  'a template that renders calls only if %s gets them without their text',
  (condition) => {
    const template = createCallTemplate({ ...CALL_FORMATS.taggedList, condition });
    expect(renderConversation(template, [QUESTION, TURNS.textBefore, RESULT])).toContain(
      '<|assistant|><CALLS>[{"name": "get_tide", "arguments": {"text": "Brest"}}]</CALLS><|end|>',
    );
  },
);

test("a template that renders calls but no tools gets a tool list that describes the template's syntax", () => {
  const template = createCallTemplate({ ...CALL_FORMATS.fenced, omitsTools: true });
  const prompt = renderConversation(template, [QUESTION, TURNS.single, RESULT]);
  expect(prompt).toMatch(/^<\|system\|># Tools.*"description": "Tides".*<｜sep｜>FUNCTION_NAME\n```json\n/s);
  expect(prompt).toContain('get_tide\n```json\n{"text": "Brest"}\n```<｜end｜><｜done｜><|end|><|tool|>Noon<|end|>');
});

test.each([
  ['fails without tools', '{{ tools | length }}{{ tools | tojson }}', [{ role: 'system', content: 'Be brief.' }]],
  ['renders tools only with a system message', "{{ tools | tojson if messages[0].role == 'system' }}", []],
])('a template that %s gets its tools and a system message', (_description, toolList, systemMessages) => {
  const template = createTemplate(toolList + createCallTemplateSource({ ...CALL_FORMATS.keyTags, omitsTools: true }));
  expect(renderConversation(template, [...systemMessages, QUESTION])).toMatch(/"Tides".*\]<\|system\|>/s);
});

test('a template that rejects its own control tokens in a message gets a quotation of them as text', () => {
  const check = "{{ raise_exception('A tag') if '<|channel|>final' in message.content or 'Tag' in message.content }}";
  const template = createChatTemplate({
    sources: new Map([['default', createLoop(`${check}<|channel|>{{ message.content }}`)]]),
    controlTokens: [{ id: 7, content: '<|channel|>', special: true }],
    namedTokens: new Map(),
  });
  const render = (content) =>
    template.render({ messages: [{ role: 'assistant', content }], generationPromptMode: 'add' }, [{ message: 0 }]);
  const { parts, offsets, text } = render('Write <|channel|>final.');
  expect([...parts]).toMatchObject([{ id: 7 }, 'Write <|channel|>final.']);
  expect(offsets).toEqual([text.length]);
  expect(() => render('Tag <|channel|>')).toThrow('rejected the conversation: A tag');
});

import * as fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { OutputParser } from '../../../../src/generation/output/output-parser.ts';
import { inferParameterTypes } from '../../../../src/generation/output/parameter-types.ts';
import { CALL_FORMATS, createCallTemplateSource } from '../../../support/tokenizer/call-templates.ts';
import {
  createOutputFormat,
  createTemplate,
  parseChunks,
  readSyntaxTemplate,
} from '../../../support/tokenizer/syntaxes.ts';

const schema = {
  properties: {
    text: { type: 'string' },
    count: { type: 'integer' },
    flag: { type: 'boolean' },
    note: { anyOf: [{ type: 'string' }, { type: 'null' }] },
    point: { $ref: '#/$defs/point' },
  },
  $defs: { point: { type: 'object' } },
};
const FORMATS = {};
for (const name of ['tagged', 'delimited', 'messages', 'channels', 'content-list', 'system-tools']) {
  FORMATS[name] = await createOutputFormat(createTemplate(readSyntaxTemplate(name)), [{ name: 'f', schema }]);
}
for (const name of ['markerPerCall', 'fenced', 'markerInPrompt', 'pythonic', 'taggedPythonic']) {
  const template = createTemplate(createCallTemplateSource(CALL_FORMATS[name]));
  FORMATS[name] = await createOutputFormat(template, [{ name: 'f', schema }]);
}

const formatMembers = (values, format) => Object.entries(values).map(format).join('');
const tagCall = (values, name = 'f') =>
  `<tool_call>\n<function=${name}>\n${formatMembers(values, ([key, value]) => `<parameter=${key}>\n${value}\n</parameter>\n`)}</function>\n</tool_call>`;
const invoke = (values) =>
  `<atem:invoke name="f">\n${formatMembers(values, ([key, value]) => `<atem:parameter name="${key}">${value}</atem:parameter>\n`)}</atem:invoke>\n`;
const wrapInvocations = (text) => `<atem:function_calls>\n${text}</atem:function_calls>`;
const joinMessages = (...messages) =>
  messages.map(([recipient, body]) => ` to=${recipient}<|message|>${body}`).join('<|eom|><|start|>assistant');
const joinChannels = (...messages) =>
  messages
    .map(([header, body]) => `${header.replaceAll('#', '<|channel|>')}<|message|>${body}`)
    .join('<|end|><|start|>assistant');
const delimitCall = (text) => `<|tool_call>call:f${text.replaceAll('`', '<|"|>')}<tool_call|>`;
const createCallEvents = (json, name = 'f') => [`call:${name}`, `arguments:${json}`];
const LIST = '[{"name": "f", "arguments": {"count": 1}}, {"name": "f", "arguments": {}}]';
const LIST_EVENTS = [...createCallEvents('{"count": 1}'), ...createCallEvents('{}')];
const UNTAGGED_CALL = '{"name": "f", "arguments": {"count": 1}}';
const MISPLACED_ARGUMENTS = '<tool_call>\n<function=f>\n{"count": 1}\n</function>\n</tool_call>';

describe('OutputParser', () => {
  it.each([
    [
      'tagged',
      `<think>\nHm\n</think>\n\nOk.\n\n${tagCall({ text: 12, count: 12, flag: 'True', note: 'None' })}\n${tagCall({})}`,
      [
        'reasoning:Hm',
        'text:Ok.',
        ...createCallEvents('{"text": "12", "count": 12, "flag": true, "note": null}'),
        ...createCallEvents('{}'),
      ],
    ],
    [
      'tagged',
      tagCall({ text: '\n "a"\\ \n', note: 'None left' }),
      createCallEvents(String.raw`{"text": "\n \"a\"\\ \n", "note": "None left"}`),
    ],
    [
      'tagged',
      tagCall({ text: '', note: '[1]', point: '{"x": [1.0]}' }),
      createCallEvents('{"text": "", "note": "[1]", "point": {"x": [1.0]}}'),
    ],
    [
      'tagged',
      tagCall({ text: 'a</parameter>b</tool_call>' }),
      createCallEvents('{"text": "a</parameter>b</tool_call>"}'),
    ],
    [
      'tagged',
      tagCall({ count: '1, "flag": true', point: '{x}' }),
      createCallEvents(String.raw`{"count": "1, \"flag\": true", "point": "{x}"}`),
    ],
    [
      'tagged',
      tagCall({ a: '007', b: '12345678901234567890' }, 'g'),
      createCallEvents('{"a": "007", "b": 12345678901234567890}', 'g'),
    ],
    ['tagged', '<tool_call><function=f><parameter=count>1</parameter></tool_call>', createCallEvents('{"count": 1}')],
    ['tagged', '<tool_call>\n<function=f>\n<parameter=text>\nCut', createCallEvents('{"text": "Cut')],
    ['tagged', MISPLACED_ARGUMENTS, [`text:${MISPLACED_ARGUMENTS}`]],
    ['tagged', '<tool_call>\n<function=f', ['text:<tool_call>\n<function=f']],
    [
      'delimited',
      `<|channel>thought\nHm\n<channel|>${delimitCall('{a:[1.5,{b:null},`x`],c:true,d:`},"\\\n`}')}${delimitCall('{}')}`,
      [
        'reasoning:Hm',
        ...createCallEvents(String.raw`{"a": [1.5, {"b": null}, "x"], "c": true, "d": "},\"\\\n"}`),
        ...createCallEvents('{}'),
      ],
    ],
    ['delimited', '<|channel>thought\n<channel|>Hello', ['text:Hello']],
    [
      'delimited',
      delimitCall('{ `a`: None, "b": "\\"}", c: http://x}'),
      createCallEvents(String.raw`{"a": null, "b": "\"}", "c": "http://x"}`),
    ],
    [
      'delimited',
      delimitCall('{dc:title:`a`b`,ids[]:1,:2}'),
      createCallEvents(String.raw`{"dc:title": "a<|\"|>b", "ids[]": 1, "": 2}`),
    ],
    ['delimited', `${delimitCall('{a:[1')}Done`, [...createCallEvents('{"a": [1'), 'text:Done']],
    ['delimited', '<|tool_call>call:f<tool_call|>', ['text:<|tool_call>call:f<tool_call|>']],
    [
      'messages',
      joinMessages(
        ['self', '\nHm\n'],
        ['f', wrapInvocations(invoke({ text: ' 1\n', count: 1 }))],
        ['f', wrapInvocations(invoke({}))],
      ),
      ['reasoning:\nHm\n', ...createCallEvents(String.raw`{"text": " 1\n", "count": 1}`), ...createCallEvents('{}')],
    ],
    [
      'messages',
      joinMessages(['user', 'Wait.'], ['f', wrapInvocations(invoke({ count: 1 }) + invoke({}))]),
      ['text:Wait.', ...LIST_EVENTS],
    ],
    [
      'messages',
      joinMessages(['self', 'A'], ['self', 'B'], ['user', wrapInvocations(invoke({}))]),
      ['reasoning:AB', `text:${wrapInvocations(invoke({}))}`],
    ],
    [
      'messages',
      ` to=self<|message|>Hm to=f<|message|>${wrapInvocations(invoke({}))}`,
      ['reasoning:Hm ', ...createCallEvents('{}')],
    ],
    ['messages', '<|message|>Hello', ['text:Hello']],
    ['messages', ' to= be', ['text: to= be']],
    [
      'channels',
      joinChannels(['#analysis', 'Hm to=f\n'], ['#final', '{"x": 1}']),
      ['reasoning:Hm to=f\n', 'text:{"x": 1}'],
    ],
    ...[
      '#commentary to=functions.f <|constrain|>json',
      '#commentary to=functions.f<|constrain|>json',
      ' to=functions.f#commentary json',
      '#commentary to=functions.f#commentary',
      '#analysis to=functions.f code',
      '#commentary to=f',
    ].map((header) => [
      'channels',
      joinChannels(['#analysis', 'Hm'], ['#commentary', 'Wait.'], [header, '{"text":"<|end|>}","point":{}}']),
      ['reasoning:Hm', 'text:Wait.', ...createCallEvents('{"text":"<|end|>}","point":{}}')],
    ]),
    [
      'channels',
      joinChannels([' to=functions.f#commentary', '{"count": 1}'], [' to=functions.f#commentary', '']),
      LIST_EVENTS,
    ],
    [
      'channels',
      joinChannels(['#analysis to=browser.open', '{"id": 1}']),
      createCallEvents('{"id": 1}', 'browser.open'),
    ],
    ['channels', joinChannels(['#analysis to=python code', 'print(1)']), ['text:print(1)']],
    [
      'channels',
      joinChannels(['#commentary to=functions.f', '{"count": 1'], ['#final', 'Done']),
      [...createCallEvents('{"count": 1'), 'text:Done'],
    ],
    ['channels', joinChannels(['#final <|constrain|>json', '{"name": "f"}']), ['text:{"name": "f"}']],
    ['channels', 'to be', ['text:to be']],
    ['content-list', `<|tool_call|>${LIST}`, LIST_EVENTS],
    ['content-list', '<tool_call>[{"arguments": {"count": 1}, "name": "f"}]', createCallEvents('{"count": 1}')],
    ['content-list', '<think>Hm</think><response>Yes</response>', ['reasoning:Hm', 'text:Yes']],
    ['content-list', '<response>Yes</response>', ['text:<response>Yes</response>']],
    ['system-tools', `<|tool_call|>${LIST}<|/tool_call|>`, LIST_EVENTS],
    ['markerPerCall', '[TOOL_CALLS]g[ARGS]{}Done [x]', [...createCallEvents('{}', 'g'), 'text:Done [x]']],
    ['markerPerCall', '[TOOL_CALLS]f[ARGS]1', ['text:[TOOL_CALLS]f[ARGS]1']],
    ['markerInPrompt', 'all\n>>> print(1)\n1', ['text:>>> print(1)\n1']],
    [
      'pythonic',
      String.raw`[f(text='a\'\n\x41\u00e9\d', point={'x': (1, None,)}, note = '''"'b''' ,), f()]`,
      [
        ...createCallEvents(String.raw`{"text": "a'\nAé\\d", "point": {"x": [1, null]}, "note": "\"'b"}`),
        ...createCallEvents('{}'),
      ],
    ],
    [
      'pythonic',
      "[f(text=it's a (b), c, count=1flag=truenote=x=1)]",
      createCallEvents(`{"text": "it's a (b), c", "count": 1, "flag": true, "note": "x=1"}`),
    ],
    ...['[1, 2]', '[g(count=1)]', '[f(1)]', 'f (a note)'].map((text) => ['pythonic', text, [`text:${text}`]]),
    ['taggedPythonic', '<calls>g()</calls>Done(x=1)', [...createCallEvents('{}', 'g'), 'text:Done(x=1)']],
    ...[UNTAGGED_CALL, `\`\`\`json\n${UNTAGGED_CALL}\n\`\`\``, `<tools>\n${UNTAGGED_CALL}\n</tools>`].map((text) => [
      'tagged',
      `<think>Hm</think>\n${text}`,
      ['reasoning:Hm', ...createCallEvents('{"count": 1}')],
    ]),
    ['system-tools', `functools${LIST}`, LIST_EVENTS],
    ...[
      '{"name": "g", "arguments": {}}',
      '```json\n{"name": "f"}\n```',
      '```json\n{"name": "f", "description": "A tool", "parameters": {"type": "object"}}\n```',
      '{"parameters": {"type": "object"}, "name": "f", "description": "A tool"}',
      `Like ${UNTAGGED_CALL}`,
      '```js\nf()\n```',
      ' fun',
    ].map((text) => ['tagged', text, [`text:${text}`]]),
  ])('parses %s output identically at every split index: %j', (name, text, events) => {
    for (let splitIndex = 0; splitIndex <= text.length; splitIndex++) {
      expect(parseChunks(FORMATS[name], [text.slice(0, splitIndex), text.slice(splitIndex)])).toEqual(events);
    }
    expect(parseChunks(FORMATS[name], [...text])).toEqual(events);
  });

  it.each([
    ['tagged', tagCall({ text: 'ab', count: 1 })],
    ['delimited', delimitCall('{count:1,text:`ab`}')],
    ['messages', joinMessages(['f', wrapInvocations(invoke({ text: 'ab', count: 1 }))])],
  ])('streams a prefix of the arguments and no markup from a truncated %s call', (name, text) => {
    const completeEvents = parseChunks(FORMATS[name], [text]).join('\n');
    const markerEnd = text.search(/(?<=_calls?>)/);
    for (let length = markerEnd; length < text.length; length++) {
      const events = parseChunks(FORMATS[name], [text.slice(0, length)], true).join('\n');
      expect(completeEvents.slice(0, events.length)).toBe(events);
      if (text.slice(0, length).endsWith('ab')) expect(events).toMatch(/"ab$/);
    }
  });

  it.each([
    '{"type": "FeatureCollection", "features": [',
    '```json\n{"type": "object", "properties": {',
    '{"name": {"first": "Ada',
    '{"name": "Ada", "age": 3',
  ])('streams the start of a JSON answer that cannot be a call: %j', (text) => {
    let streamedText = '';
    const parser = new OutputParser(
      { ...FORMATS.tagged, reasoning: 'closed' },
      { onText: (delta) => (streamedText += delta) },
    );
    for (const character of text) parser.push(character);
    expect(streamedText).toBe(text);
  });

  it('emits an untagged call as text if the content must be JSON', () => {
    const format = { ...FORMATS.tagged, hasContentGrammar: true };
    expect(parseChunks(format, [UNTAGGED_CALL])).toEqual([`text:${UNTAGGED_CALL}`]);
  });

  const SHARED_FRAGMENTS = [...'{}[],:"\\ \n\nx1日<', 'None', 'count', 'text', 'note'];
  it.each([
    [
      'tagged',
      '<think> </think> <tool_call> </tool_call> <tool_call><function=f> <parameter= <parameter=note> > </parameter> </function> </para',
    ],
    ['delimited', '<|channel>thought <channel|> <|tool_call> <|tool_call>call:f{ call: <tool_call|> <|"|> <|"|> <|"'],
    [
      'messages',
      'to=self to=user to=f <|message|> <|eom|> <|start|>assistant to=f<|message|><atem:function_calls><atem:invoke_name="f"> <atem:parameter_name="note"> </atem:parameter> </atem:invoke> </atem:function_calls>',
    ],
    [
      'channels',
      '<|channel|>analysis <|channel|>final to=functions.f <|message|> <|message|>{ <|end|> <|start|>assistant <|constrain|> to=f<|message|>',
    ],
    ['content-list', '<think> </think> <think></think> <response> </response> <|tool_call|> {"name":"f"}'],
    [
      'markerPerCall',
      '[THINK] [/THINK] [TOOL_CALLS] [TOOL_CALLS]f[ARGS]{ [ARGS] f ```json ``` {"name":"f","arguments":{',
    ],
    ['fenced', '<｜calls｜><｜call｜>function<｜sep｜>f\n```json{ <｜call｜> <｜end｜> <｜done｜> ``` f'],
    ['pythonic', "[f( [f(text= [f(point= f( ( ) = ' ''' \\x4 \\u"],
  ])('emits the same events for any chunking of arbitrary %s output', async (name, markerList) => {
    const markers = markerList.split(' ').map((marker) => marker.replace('_name', ' name'));
    const fragment = fc.oneof(fc.constantFrom(...markers), fc.constantFrom(...SHARED_FRAGMENTS));
    const fragments = fc.array(fragment, { maxLength: 20, size: 'max' });
    const property = fc.property(fragments, fc.iterator(fc.nat(12), { minLength: Infinity }), (parts, lengths) => {
      const text = parts.join('');
      const chunks = [];
      for (let start = 0; start < text.length; start += chunks.at(-1).length) {
        chunks.push(text.slice(start, start + lengths.next().value));
      }
      expect(parseChunks(FORMATS[name], chunks)).toEqual(parseChunks(FORMATS[name], [text]));
    });
    await fc.assert(property, { seed: 5, numRuns: 1000 });
  });
});

it.each([
  [{ properties: { x: { type: 'NUMBER', nullable: true } } }, 'integer null number'],
  [{ properties: { x: { enum: ['1', 'true'] } } }, 'string'],
  [{ properties: { x: { pattern: '^1$' } } }, 'string'],
  [{ properties: { x: { allOf: [{ type: ['string', 'null'] }, { type: 'string' }] } } }, 'string'],
  [{ oneOf: [{ properties: { x: { const: true } } }, { properties: { x: { type: 'array' } } }] }, 'array boolean'],
  [{ $ref: '#/$defs/a', $defs: { a: { additionalProperties: { type: 'string' } } } }, 'string'],
  [{ properties: { x: { $ref: '#/properties/x' } } }, 'array boolean integer null number object string'],
])('infers the types of x in %j', (parameters, expected) => {
  const { byName, other } = inferParameterTypes(parameters);
  expect([...(byName.get('x') ?? other)].sort().join(' ')).toBe(expected);
});

import { expect, it, onTestFinished } from 'vitest';
import { createMatcherClient } from '../../../../src/engine/structured-output/grammar-constraint.ts';
import { encodeConversation } from '../../../../src/generation/input/encode-conversation.ts';
import { ChoiceOutputProcessor } from '../../../../src/generation/output/choice-output-processor.ts';
import { OutputConstraintBuilder } from '../../../../src/generation/output/output-constraint-builder.ts';
import { StopStringMatcher } from '../../../../src/tokenizer/stop-string-matcher.ts';
import { loadTokenizer } from '../../../../src/tokenizer/tokenizer-client.ts';
import { readMasks } from '../../../support/grammar/ascii-grammar.ts';
import { createUserMessage, getFixturePath } from '../../../support/tokenizer/fixtures.ts';

const tools = [{ name: 'f', parameters: { type: 'object', properties: { x: { type: 'integer' } } } }];
const formatCall = (x, key = 'arguments', extraFields = '') => `{"name": "f", "${key}": {"x": ${x}}${extraFields}}`;
const taggedCalls = [1, 2].map((x) => `<tool_call>\n${formatCall(x)}\n</tool_call>`).join('\n');

it.each([
  ['llama3', `${formatCall(1, 'parameters')}; ${formatCall(2, 'parameters')}`],
  ['mistral', `[TOOL_CALLS] [${[1, 2].map((x) => formatCall(x, 'arguments', ', "id": "abcdefghi"')).join(', ')}]`],
  ['qwen3', `<think>\nHm.\n</think>\n\n${taggedCalls}`],
  ['gemma3', `${taggedCalls}\nThe result is`],
])("required calls in %s's own tokens match its grammar and are parsed", async (family, outputText) => {
  const tokenizer = await loadTokenizer(getFixturePath(family));
  const { eosTokenIds } = tokenizer;
  const vocabularySize = tokenizer.tokenTable.offsets.length - 1;
  const builder = new OutputConstraintBuilder(tokenizer, vocabularySize, eosTokenIds);
  onTestFinished(() => Promise.all([tokenizer.close(), builder.close()]));
  const prompt = { kind: 'chat', chat: { messages: [createUserMessage('Go')], tools, generationPromptMode: 'add' } };
  const request = { prompts: [prompt], toolChoice: 'required' };
  const { tokens: promptTokenIds } = await encodeConversation(tokenizer, prompt.chat, [], '');
  const [constraints] = (await builder.build(request, [{ prompt, promptTokenIds }])).constraintsByPrompt;

  const events = [];
  const setup = {
    tokenizer,
    request,
    stopMatcher: new StopStringMatcher([]),
    stopTokenIds: eosTokenIds,
    prompt,
    promptTokenIds,
    constraints,
  };
  const processor = new ChoiceOutputProcessor(0, setup, {
    emit: (event) => events.push(event),
    countReasoningToken() {},
  });
  const matcher = createMatcherClient(constraints.grammar.constraint, 0);
  for (const token of [...(await tokenizer.encodeText(outputText, { addSpecialTokens: false }, '')), eosTokenIds[0]]) {
    const [mask] = readMasks(matcher);
    expect((mask[token >>> 5] >>> (token & 31)) & 1, Buffer.from(tokenizer.getTokenBytes(token)).toString()).toBe(1);
    matcher.acceptToken(token);
    processor.push(token);
  }
  processor.finish('endToken', 100);
  const visibleEvents = events.filter(({ type }) => type !== 'reasoning');
  expect(visibleEvents.map((event) => event.name ?? event.json ?? event.text ?? event.finish.reason).join('')).toBe(
    'f{"x": 1}f{"x": 2}toolCalls',
  );
});

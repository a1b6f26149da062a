import { setTimeout as sleep } from 'node:timers/promises';
import { expect, it, onTestFinished } from 'vitest';
import { compileGrammar, createMaskBuilder } from '../../../../src/engine/structured-output/compile-grammar.ts';
import { createMatcherClient } from '../../../../src/engine/structured-output/grammar-constraint.ts';
import { GrammarPool } from '../../../../src/engine/structured-output/grammar-pool.ts';
import { createGrammarSource } from '../../../../src/engine/structured-output/grammar-source.ts';
import { MaskChannel } from '../../../../src/engine/structured-output/mask-channel.ts';
import { createSeededRandom } from '../../../support/engine/cache-checks.ts';
import { createHarness, createPrompt } from '../../../support/engine/harness.ts';
import { FLAT_COST_MODEL } from '../../../support/engine/random-device.ts';
import {
  ASCII_VOCABULARY,
  createObjectSchema,
  createStrictSpec,
  listMaskTokens,
  openGrammar,
  readMasks,
} from '../../../support/grammar/ascii-grammar.ts';

const [STOP_TOKEN] = ASCII_VOCABULARY.stopTokenIds;
/** `uniqueItems` makes the masks depend on earlier text, which a draft must not overwrite. */
const SPEC = createStrictSpec(
  createObjectSchema({
    tags: { type: 'array', items: { type: 'string', maxLength: 3 }, uniqueItems: true },
    count: { type: 'integer', maximum: 99 },
  }),
);
const grammar = compileGrammar(createMaskBuilder(ASCII_VOCABULARY), createGrammarSource(SPEC));
const encodeText = (text) => [...Buffer.from(text)];

/** From a new matcher for each row, which never sees a rejected token. */
function computeExpectedRows(tokens, draftTokens) {
  const rows = [];
  for (let row = 0; row <= draftTokens.length; row++) {
    const matcher = grammar.createMatcher();
    const isAccepted = [...tokens, ...draftTokens.slice(0, row)].every((token) => matcher.acceptToken(token));
    if (!isAccepted || matcher.isTerminated()) break;
    rows.push(listMaskTokens(matcher.computeMask()));
  }
  return rows;
}

function requestMasks(matcher, draftTokens) {
  matcher.requestMasks(Int32Array.from([-1, ...draftTokens]), 1, draftTokens.length);
  matcher.wakeWorker();
}

it('gives a mask for each draft token up to the first that the grammar rejects, whatever was drafted before', async () => {
  const output = [...encodeText('{"tags": ["ab", "abc", "a", "b", "abd"], "count": 42}'), STOP_TOKEN];
  const random = createSeededRandom(1);
  const rowCounts = new Set();
  for (let round = 0; round < 6; round++) {
    const { constraint, close } = await openGrammar(SPEC, 1);
    const matcher = createMatcherClient(constraint, 0);
    for (let length = 0; length < output.length;) {
      const createDraft = () =>
        output
          .slice(length, length + random.nextInt(16))
          .map((token) => (random.isOneIn(8) ? encodeText('ab",')[random.nextInt(4)] : token));
      // A request may be replaced before or after the worker has served it.
      if (random.isOneIn(3)) requestMasks(matcher, createDraft());
      if (random.isOneIn(3)) readMasks(matcher);
      const draftTokens = createDraft();
      requestMasks(matcher, draftTokens);
      const rows = readMasks(matcher).map(listMaskTokens);
      expect(rows).toEqual(computeExpectedRows(output.slice(0, length), draftTokens));
      rowCounts.add(rows.length);
      for (const token of output.slice(length, length + 1 + random.nextInt(3))) {
        matcher.acceptToken(token);
        length++;
      }
    }
    close();
  }
  expect(rowCounts.size).toBe(16);
});

it('gives equal masks one id, across requests', async () => {
  const listIds = async (maxLength) => {
    const { constraint, close } = await openGrammar(createStrictSpec({ type: 'string', maxLength }), 1);
    const matcher = createMatcherClient(constraint, 0);
    requestMasks(matcher, encodeText('"abc"'));
    const ids = readMasks(matcher).map((_, row) => matcher.maskIds[row]);
    close();
    return ids;
  };
  const ids = await listIds(1000);
  expect(ids.map((id) => ids.indexOf(id))).toEqual([0, 1, 1, 1, 1, 5]);
  expect((await listIds(3)).map((id) => ids.indexOf(id)).filter((_, row) => [0, 4, 5].includes(row))).toEqual([
    0, -1, 5,
  ]);
});

it("divides a request's rows among its choices", async () => {
  const draftTokens = encodeText('{"tags": ["ab", "abc"]');
  for (const [choiceCount, rowCount] of [
    [1, 16],
    [3, 5],
    [20, 1],
  ]) {
    const { constraint, close } = await openGrammar(SPEC, choiceCount);
    const matchers = constraint.channels.map((_, choice) => createMatcherClient(constraint, choice));
    const getDraft = (choice) => (choice % 2 === 0 ? draftTokens : [0x20, ...draftTokens]);
    for (const [choice, matcher] of matchers.entries()) requestMasks(matcher, getDraft(choice));
    const masks = matchers.map(readMasks);
    expect(masks.map((rows) => rows.map(listMaskTokens))).toEqual(
      matchers.map((_, choice) => computeExpectedRows([], getDraft(choice)).slice(0, rowCount)),
    );
    close();
  }
});

it("reuses a closed request's mask memory once, after invalidating its ids", async () => {
  const first = await openGrammar(SPEC, 1);
  const { maskIds } = createMatcherClient(first.constraint, 0);
  expect(maskIds[0]).toBeGreaterThan(0);
  first.close();
  expect(maskIds[0]).toBeNaN();
  first.close();
  const later = [await openGrammar(SPEC, 1), await openGrammar(SPEC, 1)];
  const getBuffer = ({ constraint }) => constraint.channels[0].masks.buffer;
  expect(later.map((grammar) => getBuffer(grammar) === getBuffer(first))).toEqual([true, false]);
  for (const { close } of later) close();
});

/** `migrateSessions` blocks the pool's one worker with a validation that never ends, until its sessions have left. */
async function createBlockablePool(spec) {
  const pool = new GrammarPool(ASCII_VOCABULARY, { operationTimeoutMs: 600_000 });
  onTestFinished(() => pool.close());
  const schemas = [{ json: '{"pattern": "^(a+)+$"}', field: 'format', strict: true }];
  const request = { tenant: '', source: createGrammarSource(spec), schemas, outputPrefix: '', choiceCount: 1 };
  const blocker = await pool.open(request);
  const channel = new MaskChannel((await pool.open(request)).constraint.channels[0]);
  return {
    openStream: () => pool.open(request),
    async migrateSessions() {
      const { ownerThreadId } = channel;
      blocker.validate([{ schemaIndex: 0, json: `"${'a'.repeat(60)}!"` }]).catch(() => {});
      while (channel.ownerThreadId === ownerThreadId) await sleep(5);
      blocker.close();
    },
  };
}

it('serves a draft on the worker that the choice migrates to', async () => {
  const { openStream, migrateSessions } = await createBlockablePool(SPEC);
  const stream = await openStream();
  const matcher = createMatcherClient(stream.constraint, 0);
  // Longer than a channel's window, so that the new worker needs several replays.
  const tokens = encodeText(`{"tags": [${Array.from({ length: 90 }, (_, index) => `"${index}"`).join(', ')}, "8`);
  for (const token of tokens) {
    readMasks(matcher);
    matcher.acceptToken(token);
  }
  readMasks(matcher);
  await migrateSessions();
  const draftTokens = encodeText('9x", "1"]');
  requestMasks(matcher, draftTokens);
  const rows = readMasks(matcher).map(listMaskTokens);
  expect(rows).toEqual(computeExpectedRows(tokens, draftTokens));
  expect(rows).toHaveLength(8);
});

it.each([false, true])(
  'generates the same output with drafts and through a migration, if isAsynchronous is %s',
  async (isAsynchronous) => {
    const items = createObjectSchema({
      name: { type: 'string', pattern: '^[a-z]{2,5}$' },
      size: { enum: ['small', 'large'] },
    });
    const { openStream, migrateSessions } = await createBlockablePool(
      createStrictSpec({ type: 'array', items, minItems: 5, maxItems: 5 }),
    );
    async function generateOutputs(speculation) {
      // The worker has the step's duration for its masks, unless it is blocked.
      let timeoutMs = 60_000;
      const waitForMasks = () => {
        for (const { mask } of harness.engine.core.scheduler.running) mask?.waitForAllRows(timeoutMs);
        return 1;
      };
      const runnerOptions = { vocabularySize: ASCII_VOCABULARY.size, isAsynchronous, costModel: FLAT_COST_MODEL };
      const harness = createHarness(
        { ...runnerOptions, getStepMs: isAsynchronous ? () => 10 : waitForMasks, getHostMs: waitForMasks },
        { speculation },
      );
      const streams = await Promise.all([0, 1, 2].map(openStream));
      const results = streams.map(({ constraint }, seed) =>
        harness.submit(createPrompt(seed, 10), {
          maxTokens: 500,
          stopTokenIds: [STOP_TOKEN],
          sampling: { temperature: 1, seed },
          constraint,
        }),
      );
      harness.step(60);
      if (speculation) {
        timeoutMs = 0;
        const migration = migrateSessions();
        harness.step(4);
        await migration;
        timeoutMs = 60_000;
        waitForMasks();
      }
      const { acceptedDraftTokens } = harness.engine.getStats();
      harness.drain();
      expect(results.map(({ reasons }) => reasons)).toEqual([['stop'], ['stop'], ['stop']]);
      return {
        outputs: results.map(({ tokens }) => tokens[0]),
        laterAcceptedCount: harness.engine.getStats().acceptedDraftTokens - acceptedDraftTokens,
      };
    }
    const expected = await generateOutputs(false);
    const { outputs, laterAcceptedCount } = await generateOutputs(true);
    expect(outputs).toEqual(expected.outputs);
    expect(laterAcceptedCount).toBeGreaterThan(20);
    for (const tokens of outputs) expect(JSON.parse(Buffer.from(tokens.slice(0, -1)))).toHaveLength(5);
  },
);

import * as fc from 'fast-check';
import { describe, expect, it, vi } from 'vitest';
import { FULL_BODIES } from '../../../support/server/full-bodies.ts';
import { selectSweep } from '../../../support/sweep.ts';
import { AGENT_TEMPLATE, startTestServer } from '../../../support/test-server.ts';

const RUN_COUNT = Number(process.env.FUZZ_RUNS ?? selectSweep(30, 150));
const SEED = Number(process.env.FUZZ_SEED ?? 1);
/** Bounds the output of a mutation that removes `max_tokens`. */
const limits = { maxModelLength: 2048, pageCount: 1024 };
const EDGE_CASE_VALUES = [
  ...[null, true, false, 0, 1, -1, 0.5, 1e21, 2 ** 53, [], [[]], [null], [{}], {}, { type: 'text' }],
  ...['', ' ', '\0', '\ud800', '<|im_end|>', '{{ 1 }}', '__proto__', 'constructor', '{', '#'],
];

/** Every path to a value inside a JSON document. */
function listPaths(value, path = []) {
  const children = typeof value === 'object' && value !== null ? Object.entries(value) : [];
  return children.flatMap(([key, child]) => [[...path, key], ...listPaths(child, [...path, key])]);
}

const getValueAt = (document, path) => path.reduce((value, key) => value?.[key], document);

/** A body with up to three values removed, replaced by an edge case or another of its values, or wrapped in a list. */
function createMutationArbitrary(body) {
  const path = fc.constantFrom(...listPaths(body));
  const change = fc.oneof(
    fc.constantFrom(
      () => undefined,
      (value) => [value],
    ),
    fc.constantFrom(...EDGE_CASE_VALUES).map((edgeCase) => () => edgeCase),
    path.map((other) => () => getValueAt(body, other)),
  );
  return fc.array(fc.tuple(path, change), { minLength: 1, maxLength: 3 }).map((edits) => {
    const mutated = structuredClone(body);
    for (const [editPath, edit] of edits) {
      const [parent, key] = [getValueAt(mutated, editPath.slice(0, -1)), editPath.at(-1)];
      if (typeof parent !== 'object' || parent === null) continue;
      const value = structuredClone(edit(parent[key]));
      if (value === undefined && Array.isArray(parent)) parent.splice(Number(key), 1);
      else parent[key] = value;
    }
    return JSON.stringify(mutated);
  });
}

const ERROR_FORMATS = {
  openai: { error: { message: expect.any(String), type: 'invalid_request_error', code: expect.any(String) } },
  anthropic: { type: 'error', error: { type: 'invalid_request_error', message: expect.any(String) } },
  gemini: { error: { code: expect.any(Number), message: expect.any(String), status: expect.any(String) } },
};

/** The server logs only internal errors. */
const errorSpy = vi.spyOn(console, 'error');

describe.each([
  ['with tools', AGENT_TEMPLATE],
  ['without', undefined],
])('on a template %s', async (_name, chatTemplatePath) => {
  const server = await startTestServer({ scripted: true, chatTemplatePath, limits });
  server.setScriptedOutput('Yes.');

  it.each(FULL_BODIES)(
    'a mutated body for $path succeeds, or is rejected in the error format of its dialect',
    async (route) => {
      await server.model.resetPrefixCache();
      const statuses = new Set();
      async function sendAndCheck(body) {
        const headers = { 'content-type': 'application/json' };
        const response = await fetch(server.url + route.path, { method: 'POST', headers, body });
        const text = await response.text();
        statuses.add(response.status);
        expect([200, 400, 403, 404], text).toContain(response.status);
        expect(errorSpy).not.toHaveBeenCalled();
        if (response.ok) expect(text).not.toMatch(/"(internal_error|server_error|api_error|INTERNAL)"/);
        else expect(JSON.parse(text)).toMatchObject(ERROR_FORMATS[route.dialect]);
      }
      await sendAndCheck(JSON.stringify(route.body));
      expect([...statuses]).toEqual([200]);
      await fc.assert(fc.property(createMutationArbitrary(route.body), sendAndCheck), {
        seed: SEED,
        numRuns: RUN_COUNT,
        endOnFailure: true,
      });
      expect(statuses).toContain(400);
      await server.waitUntilIdle();
    },
  );
});

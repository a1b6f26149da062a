import { subscribe } from 'node:diagnostics_channel';
import { Ajv } from 'ajv';
import { expect } from 'vitest';
import { DIALECTS } from '../../../src/server/dialects.ts';
import { afterEachFile, afterEachTest } from '../file-hooks.ts';

// Importing this module validates the responses of every Fastify app in the process against the schemas of their
// routes, with undeclared properties forbidden. Validation runs after each test, so it adds no request latency.

/** Larger responses are not captured, so that the tests of memory limits measure only the server. */
const MAX_CAPTURED_BYTES = 2 ** 18;
const MAX_REPORTED_VIOLATIONS = 5;
const NOT_FOUND_RESPONSES = { default: { anyOf: DIALECTS.map(({ schemas }) => schemas.error) } };

const ajv = new Ajv({ allowUnionTypes: true, strictTypes: false, validateSchema: false });
const validatorsBySchema = new WeakMap();
const capturedResponses = [];

/** The options of every route that the test file has added, including those that the OpenAPI document hides. */
export const registeredRoutes = [];

function forbidUndeclaredProperties(_key, schema) {
  return schema?.type === 'object' && schema.properties ? { additionalProperties: false, ...schema } : schema;
}

/** Returns a message for each way in which `value` violates `schema`. */
export function findSchemaViolations(value, schema) {
  const validate = validatorsBySchema.getOrInsertComputed(schema, () =>
    ajv.compile(JSON.parse(JSON.stringify(schema, forbidUndeclaredProperties))),
  );
  if (validate(value)) return [];
  return validate.errors.map(({ instancePath, message, params }) =>
    `${instancePath} ${message} ${params.additionalProperty ?? ''}`.trim(),
  );
}

/** Wraps the raw response, because streams and large bodies bypass Fastify's `onSend` hooks. */
function captureResponse({ method, routeOptions, is404 }, reply) {
  const { raw } = reply;
  const responses = is404 ? NOT_FOUND_RESPONSES : routeOptions.schema?.response;
  if (!responses || method === 'HEAD') return;
  const { writeHead, write, end } = raw;
  let [chunks, byteCount, contentType] = [[], 0, ''];
  function captureChunk(chunk) {
    if (typeof chunk !== 'string' && !ArrayBuffer.isView(chunk)) return;
    byteCount += chunk.length;
    if (byteCount > MAX_CAPTURED_BYTES) chunks = undefined;
    chunks?.push(chunk);
  }
  raw.writeHead = (status, headers) => {
    contentType = headers?.['content-type'] ?? raw.getHeader('content-type') ?? '';
    return writeHead.call(raw, status, headers);
  };
  raw.write = (chunk, ...rest) => {
    captureChunk(chunk);
    return write.call(raw, chunk, ...rest);
  };
  raw.end = (chunk, ...rest) => {
    captureChunk(chunk);
    const result = end.call(raw, chunk, ...rest);
    const route = `${method} ${routeOptions.url} ${raw.statusCode}`;
    const response = responses[raw.statusCode] ?? (raw.statusCode >= 400 ? responses.default : undefined);
    if (chunks && !raw.destroyed) capturedResponses.push({ route, response, contentType, chunks });
    return result;
  };
}

function parseEventData(text) {
  const dataLines = text.split('\n').filter((line) => line.startsWith('data: '));
  return dataLines.map((line) => (line === 'data: [DONE]' ? '[DONE]' : JSON.parse(line.slice('data: '.length))));
}

const PARSERS_BY_MEDIA_TYPE = {
  'application/json': (text) => [JSON.parse(text)],
  'text/event-stream': parseEventData,
  'application/x-ndjson': (text) => (text.match(/.*\n/g) ?? []).map((line) => JSON.parse(line)),
};

function findResponseViolations({ route, response, contentType, chunks }) {
  const [mediaType] = contentType.split(';');
  const schema = response?.content ? response.content[mediaType]?.schema : mediaType === 'application/json' && response;
  if (!schema) return [`${route}: no schema for the content type '${mediaType}'`];
  if (!(mediaType in PARSERS_BY_MEDIA_TYPE)) return [];
  const text = Buffer.concat(chunks.map((chunk) => Buffer.from(chunk))).toString();
  return PARSERS_BY_MEDIA_TYPE[mediaType](text).flatMap((value) => {
    const violations = [...new Set(findSchemaViolations(value, schema))];
    return violations.length > 0 ? `${route}: ${violations.join('; ')} in ${JSON.stringify(value).slice(0, 1000)}` : [];
  });
}

function assertValidResponses() {
  const violations = capturedResponses.splice(0).flatMap(findResponseViolations);
  if (violations.length === 0) return;
  expect.fail(`Responses violate their schemas:\n${violations.slice(0, MAX_REPORTED_VIOLATIONS).join('\n')}`);
}

subscribe('fastify.initialization', ({ fastify }) => {
  fastify.addHook('onRoute', (route) => void registeredRoutes.push(route));
  fastify.addHook('onRequest', (request, reply, done) => {
    captureResponse(request, reply);
    done();
  });
});
afterEachTest(assertValidResponses);
afterEachFile(() => {
  registeredRoutes.length = 0;
  assertValidResponses();
});

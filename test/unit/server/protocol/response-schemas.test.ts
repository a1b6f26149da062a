import { expect, it } from 'vitest';
import { findSchemaViolations, registeredRoutes } from '../../../support/server/response-validation.ts';
import { startTestServer } from '../../../support/test-server.ts';

/** The vendors define these routes, and sdk-response-types.test.ts checks them against the SDKs. */
const VENDOR_PATH_PATTERN = /^\/api\/|^\/v1(beta)?\/(?!loads|.*\/render)/;

const server = await startTestServer();
const { paths } = await (await server.request('GET', '/openapi.json')).json();
const operations = Object.entries(paths).flatMap(([path, methods]) =>
  Object.entries(methods).map(([method, { responses }]) => ({
    path,
    name: `${method.toUpperCase()} ${path}`,
    responses,
  })),
);

/** A JSON Schema in TypeScript's notation. */
function formatSchema(schema) {
  const { type, anyOf, items, properties, patternProperties, required = [] } = schema;
  const values = 'const' in schema ? [schema.const] : schema.enum;
  if (values) return values.map((value) => JSON.stringify(value)).join(' | ');
  if (anyOf) return anyOf.map(formatSchema).join(' | ');
  if (items) return `Array<${formatSchema(items)}>`;
  const valueSchema = patternProperties ? Object.values(patternProperties)[0] : schema.additionalProperties;
  if (valueSchema) return `Record<${formatSchema(valueSchema)}>`;
  if (!properties) return type;
  const fields = Object.entries(properties).map(
    ([name, property]) => `${name}${required.includes(name) ? '' : '?'}: ${formatSchema(property)}`,
  );
  return `{ ${fields.join(', ')} }`;
}

it('declares a success schema and an error schema for every route, hidden ones included', () => {
  expect(registeredRoutes.length).toBeGreaterThan(operations.length);
  const incomplete = registeredRoutes.filter(({ schema }) => !schema?.response?.[200] || !schema.response.default);
  expect(incomplete.map(({ method, url }) => `${method} ${url}`)).toEqual([]);
});

it('publishes both schemas of each route in the OpenAPI document, by content type', () => {
  for (const { name, responses } of operations) {
    expect(Object.keys(responses), name).toEqual(['200', 'default']);
    expect(Object.keys(responses[200].content), name).not.toEqual([]);
  }
  const { responses } = paths['/v1/messages'].post;
  expect(Object.keys(responses[200].content)).toEqual(['application/json', 'text/event-stream']);
  expect(responses.default.content['application/json'].schema.required).toEqual(['type', 'error', 'request_id']);
});

it("pins the response schemas of Reprise's own routes", async () => {
  const lines = operations
    .filter(({ path }) => !VENDOR_PATH_PATTERN.test(path))
    .flatMap(({ name, responses }) =>
      Object.entries(responses[200].content).map(([type, { schema }]) => `${name} ${type} ${formatSchema(schema)}\n`),
    );
  await expect(lines.toSorted().join('')).toMatchFileSnapshot('response-schemas.snapshot.txt');
});

it('detects a missing, mistyped or undeclared field in a response', () => {
  const { schema } = paths['/cache/warm'].post.responses[200].content['application/json'];
  const findViolations = (fields) =>
    findSchemaViolations({ prompts: [{ tenant: '', tokens: 1, cached_tokens: 0, ...fields }] }, schema);
  expect(findViolations({})).toEqual([]);
  expect(findViolations({ tokens: undefined })).toEqual(["/prompts/0 must have required property 'tokens'"]);
  expect(findViolations({ tokens: '1' })).toEqual(['/prompts/0/tokens must be integer']);
  expect(findViolations({ leaseId: 'a' })).toEqual(['/prompts/0 must NOT have additional properties leaseId']);
});

import { describe, expect, it } from 'vitest';
import { resolvePackagePath } from '../../../../src/common/package-path.ts';
import { getDeclaredProperties } from '../../../../src/server/protocol/schema.ts';
import { IGNORED_FIELDS, OTHER_SERVER_FIELDS } from '../../../support/server/field-lists.ts';
import { listVariants, readSdkSchemas } from '../../../support/server/sdk-schemas.ts';
import { buildChatRequest, startTestServer } from '../../../support/test-server.ts';

// An SDK update that adds a field fails here until the field is read, rejected, or listed as ignored with its reason.

const { $defs } = readSdkSchemas(resolvePackagePath('test/support/server/sdk-request-types.d.ts'));
const server = await startTestServer();
const { paths } = await (await fetch(`${server.url}/openapi.json`)).json();
const getBodySchema = (path) => paths[path].post.requestBody.content['application/json'].schema;
const splitNames = (names) => names.match(/\S+/g);

/** In a union of content parts, items or tools, the members that are read. The rest are omitted or rejected. */
const READ_TYPES = new Set(
  splitNames(`
    text input_text output_text reasoning_text summary_text refusal message reasoning item_reference
    function function_call function_call_output custom custom_tool_call custom_tool_call_output namespace
    document search_result thinking redacted_thinking tool_use tool_result tool_reference content
    clear_thinking_20251015 additional_tools`),
);
const listTags = ({ properties }) =>
  (properties?.type ? listVariants(properties.type, $defs) : []).flatMap((tag) => tag.const ?? []);

/** The paths of the fields that `sdkSchema` declares and `serverSchema` neither reads nor rejects. */
function listUndeclared(sdkSchema, serverSchema, path = '') {
  return listVariants(sdkSchema, $defs).flatMap((variant) => {
    if (variant.items) return listUndeclared(variant.items, serverSchema.items ?? serverSchema, `${path}[]`);
    if (!variant.properties || !serverSchema.properties) return [];
    const tags = listTags(variant);
    if (path.endsWith('[]') && tags.length > 0 && !tags.some((tag) => READ_TYPES.has(tag))) return [];
    return Object.entries(variant.properties).flatMap(([name, property]) => {
      const declared = getDeclaredProperties(serverSchema)[name];
      return declared ? listUndeclared(property, declared, `${path}.${name}`) : `${path}.${name}`;
    });
  });
}

function listUnclassified(fieldPaths, dialect) {
  const ignored = Object.values(IGNORED_FIELDS[dialect]).flatMap(splitNames);
  // A name without a dot is a top-level field.
  const isIgnored = (path) => ignored.some((name) => (name.includes('.') ? path.endsWith(name) : path === `.${name}`));
  return [...new Set(fieldPaths)].filter((path) => !isIgnored(path));
}

describe('every field is read, rejected or known to leave the output unchanged', () => {
  const gemini = getBodySchema('/v1beta/models/{*}');
  const { generationConfig, contents } = gemini.properties;
  // The SDK spreads its `config` over the body and `generationConfig`.
  const geminiConfig = { properties: { ...gemini.properties, ...generationConfig.properties } };

  it.each([
    ['Chat', 'openai', getBodySchema('/v1/chat/completions')],
    ['Completion', 'openai', getBodySchema('/v1/completions')],
    ['Embedding', 'openai', getBodySchema('/v1/embeddings')],
    ['Response', 'openai', getBodySchema('/v1/responses')],
    ['InputTokens', 'openai', getBodySchema('/v1/responses/input_tokens')],
    ['Message', 'anthropic', getBodySchema('/v1/messages')],
    ['BetaMessage', 'anthropic', getBodySchema('/v1/messages')],
    [
      'CountTokens',
      'anthropic',
      { properties: { tool_choice: {}, ...getBodySchema('/v1/messages/count_tokens').properties } },
    ],
    ['GeminiConfig', 'gemini', geminiConfig],
    ['GeminiGenerationConfig', 'gemini', generationConfig],
    ['GeminiContent', 'gemini', contents.items],
    ['GeminiCache', 'gemini', getBodySchema('/v1beta/cachedContents')],
  ])("in the SDK's %s", (name, dialect, serverSchema) => {
    expect(listUnclassified(listUndeclared($defs[name], serverSchema), dialect)).toEqual([]);
    expect(listUndeclared($defs[name], { properties: {} }).length).toBeGreaterThan(1);
  });

  it.each(['/v1/chat/completions', '/v1/completions', '/v1/responses'])('of the other servers, on %s', (path) => {
    const { properties } = getBodySchema(path);
    const undeclared = Object.values(OTHER_SERVER_FIELDS)
      .flatMap(splitNames)
      .filter((name) => !(name in properties));
    expect(
      listUnclassified(
        undeclared.map((name) => `.${name}`),
        'openai',
      ),
    ).toEqual([]);
  });
});

describe('a part, block or item of any other type', () => {
  /** These would change the prompt in a way that the server cannot reproduce. */
  const REJECTED_TYPES = splitNames(`
    compaction compaction_trigger configuration_update reasoning_deadline current_time_reminder
    tool_addition tool_removal`);

  function listVariantsAt(schema, [name, ...rest]) {
    const variants = listVariants(schema, $defs).flatMap((variant) =>
      variant.items ? listVariants(variant.items, $defs) : variant,
    );
    if (!name) return variants;
    return variants.flatMap(({ properties }) => (properties?.[name] ? listVariantsAt(properties[name], rest) : []));
  }

  /** Has every required field. A union takes its last member, which is rarely a plain string. */
  function createSample(schema) {
    const variant = listVariants(schema, $defs).findLast(({ type }) => type !== 'null');
    if ('const' in variant) return variant.const;
    if (variant.items) return [createSample(variant.items)];
    if (!variant.properties) return { string: 'x', number: 1, boolean: true }[variant.type] ?? {};
    return Object.fromEntries(variant.required.map((name) => [name, createSample(variant.properties[name])]));
  }

  const buildMessages = (block) => buildChatRequest([block], { max_tokens: 1 });
  const buildInput = (...items) => ({ input: [{ role: 'user', content: 'Hi' }, ...items], max_output_tokens: 1 });

  it.each([
    ['Chat', 'messages.content', '/v1/chat/completions', buildMessages],
    ['Response', 'input.content', '/v1/responses', (part) => buildInput({ role: 'user', content: [part] })],
    ['Response', 'input', '/v1/responses', buildInput],
    ['BetaMessage', 'messages.content', '/v1/messages', buildMessages],
    [
      'BetaMessage',
      'messages.content.content',
      '/v1/messages',
      (block) => buildMessages({ type: 'tool_result', tool_use_id: 'a', content: [block] }),
      ['image', 'browser_state'],
    ],
  ])(
    "in the SDK's %s at %s is an attachment, a hosted tool's or rejected",
    async (name, fieldPath, path, buildBody, types) => {
      const samples = listVariantsAt($defs[name], fieldPath.split('.'))
        .flatMap((variant) => listTags(variant).map((type) => ({ ...createSample(variant), type })))
        .filter(({ type }) => (types ? types.includes(type) : !READ_TYPES.has(type)));
      expect(samples.length).toBeGreaterThan(1);
      for (const sample of samples) {
        const response = await server.post(path, buildBody(sample));
        const expectedStatus = REJECTED_TYPES.includes(sample.type) ? 400 : 200;
        expect.soft(response.status, `${sample.type}: ${await response.text()}`).toBe(expectedStatus);
      }
    },
  );
});

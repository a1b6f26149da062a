import { isJsonObject } from '../../common/json/json-file.ts';
import { isUnsetKeyword, SCHEMA_MAP_KEYWORDS } from './schema/keyword-reader.ts';
import { ReferenceResolver } from './schema/references.ts';

type SchemaObject = Record<string, unknown>;

const splitWords = (list: string) => list.split(' ');
const SUBSCHEMA_KEYWORDS = splitWords(
  'items prefixItems additionalItems unevaluatedItems contains additionalProperties unevaluatedProperties ' +
    'propertyNames allOf anyOf oneOf not if then else',
);
/** The keywords that can reject `null`. */
const TYPE_INDEPENDENT_KEYWORDS = splitWords('type enum const $ref allOf anyOf oneOf not if then else');
/** As in the grammar, a dynamic reference has its static target. */
const REFERENCE_KEYWORDS = splitWords('$ref $dynamicRef $recursiveRef');
/** Ajv rejects these or interprets them differently, and references no longer need them. */
const REMOVED_KEYWORDS = splitWords('$schema $id id $anchor $dynamicAnchor $recursiveAnchor $async nullable');
const APPLIED_MAP_KEYWORDS = SCHEMA_MAP_KEYWORDS.filter((keyword) => !['$defs', 'definitions'].includes(keyword));
/** Any other object is an annotation or holds definitions, and ajv would search it for `$id`. */
const OBJECT_VALUED_KEYWORDS = new Set([...SUBSCHEMA_KEYWORDS, ...APPLIED_MAP_KEYWORDS, 'const', 'dependentRequired']);
const MAX_COUNT_KEYWORDS = splitWords('maxLength maxItems maxContains maxProperties');
/** An array, because ajv searches the objects under an unknown keyword for duplicate anchors. */
const TARGETS_KEYWORD = 'x-reference-targets';

/**
 * Rewrites a schema of draft 4, 6, 7, 2019-09 or 2020-12, or of OpenAPI, in place to one of 2020-12 that accepts the
 * same values. Keywords are read by their form, since schemas mix drafts and seldom declare one. Throws if a `$ref`
 * has no target.
 */
export function upgradeSchema(root: unknown): unknown {
  if (!isJsonObject(root)) return root;
  const references = new ReferenceResolver(root);
  const nodes = new Set([root]);
  // References are resolved first, because upgrading a node moves its subschemas.
  const targetIndices = new Map<unknown, number>();
  for (const node of nodes) {
    for (const child of getSubschemas(node).filter(isJsonObject)) nodes.add(child);
    for (const keyword of REFERENCE_KEYWORDS) {
      const reference = node[keyword];
      if (typeof reference !== 'string') continue;
      const target = references.resolve(reference, node)?.schema;
      if (target === undefined) throw new Error(`${keyword} ${JSON.stringify(reference)} has no target in this schema`);
      if (isJsonObject(target)) nodes.add(target);
      node[keyword] = `#/${TARGETS_KEYWORD}/${targetIndices.getOrInsert(target, targetIndices.size)}`;
    }
  }
  for (const node of nodes) upgradeNode(node);
  return { ...root, [TARGETS_KEYWORD]: [...targetIndices.keys()] };
}

function getSubschemas(node: SchemaObject): unknown[] {
  const maps = APPLIED_MAP_KEYWORDS.map((keyword) => node[keyword]).filter(isJsonObject);
  return [...SUBSCHEMA_KEYWORDS.flatMap((keyword) => node[keyword]), ...maps.flatMap((map) => Object.values(map))];
}

function isIgnoredKeyword(keyword: string, value: unknown): boolean {
  // These are malformed, so the grammar has rejected or ignored them. Ajv would fail every value instead.
  if (typeof value === 'number')
    return keyword === 'multipleOf' ? value <= 0 : value < 0 && MAX_COUNT_KEYWORDS.includes(keyword);
  return isJsonObject(value) && !OBJECT_VALUED_KEYWORDS.has(keyword);
}

/** Replaces the keywords that ajv rejects or misreads with equivalent ones. */
function replaceUnsupportedKeywords(node: SchemaObject): void {
  function replaceKeyword(keyword: string, subschema: unknown): void {
    delete node[keyword];
    node.allOf = [node.allOf ?? [], subschema].flat();
  }
  for (const keyword of REFERENCE_KEYWORDS.slice(1))
    if (keyword in node) replaceKeyword(keyword, { $ref: node[keyword] });
  for (const keyword of ['enum', 'anyOf', 'oneOf']) {
    if (Array.isArray(node[keyword]) && node[keyword].length === 0) replaceKeyword(keyword, false);
  }
  const { properties, patternProperties } = node as Record<string, SchemaObject | undefined>;
  const prototypeSchema = properties && Object.getOwnPropertyDescriptor(properties, '__proto__')?.value;
  if (prototypeSchema !== undefined) node.patternProperties = { ...patternProperties, '^__proto__$': prototypeSchema };
}

function upgradeNode(node: SchemaObject): void {
  for (const [keyword, value] of Object.entries(node)) {
    if (isUnsetKeyword(keyword, value) || isIgnoredKeyword(keyword, value)) delete node[keyword];
  }
  replaceUnsupportedKeywords(node);
  if (node.type !== undefined) node.type = [node.type].flat().map((type) => String(type).toLowerCase());
  if (Array.isArray(node.items)) {
    node.prefixItems = node.items;
    node.items = node.additionalItems ?? undefined;
  }
  for (const [exclusive, inclusive] of [
    ['exclusiveMinimum', 'minimum'],
    ['exclusiveMaximum', 'maximum'],
  ] as const) {
    if (typeof node[exclusive] === 'boolean') node[exclusive] = node[exclusive] ? node[inclusive] : undefined;
  }
  if (node.nullable === true) {
    const nonNull = Object.fromEntries(TYPE_INDEPENDENT_KEYWORDS.map((keyword) => [keyword, node[keyword]]));
    for (const keyword of TYPE_INDEPENDENT_KEYWORDS) delete node[keyword];
    node.anyOf = [nonNull, { type: 'null' }];
  }
  for (const keyword of REMOVED_KEYWORDS) delete node[keyword];
}

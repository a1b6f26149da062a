import { unescape as unescapePercent } from 'node:querystring';
import { isJsonObject } from '../../../common/json/json-file.ts';
import { SCHEMA_MAP_KEYWORDS } from './keyword-reader.ts';
import { appendPath } from './schema-error.ts';

export interface SchemaLocation {
  readonly schema: unknown;
  readonly path: string;
}

const ROOT_URI = 'schema://root/';
const DATA_KEYWORDS = new Set(['const', 'enum', 'default', 'examples']);

/** Resolves `$ref` within one document, by JSON Pointer, `$id` or anchor. Nothing is fetched. */
export class ReferenceResolver {
  private readonly locations = new Map<string, SchemaLocation>();
  private readonly baseUris = new Map<unknown, string>();
  private readonly idKeyword: string;

  constructor(root: unknown) {
    this.idKeyword = isJsonObject(root) && String(root.$schema).includes('draft-04') ? 'id' : '$id';
    this.locations.set(ROOT_URI, { schema: root, path: '#' });
    this.indexSchema(root, '#', ROOT_URI);
  }

  /** `source` is the schema that contains `reference`. */
  resolve(reference: string, source: unknown): SchemaLocation | undefined {
    // Generators often give a subschema an `$id` and still write its references from the root.
    return (
      this.findLocation(URL.parse(reference, this.baseUris.get(source) ?? ROOT_URI)) ??
      this.findLocation(URL.parse(reference, ROOT_URI))
    );
  }

  private findLocation(url: URL | null): SchemaLocation | undefined {
    if (!url) return undefined;
    if (url.hash !== '' && !url.hash.startsWith('#/')) return this.locations.get(url.href);
    let location = this.locations.get(removeFragment(url));
    for (const segment of url.hash.split('/').slice(1)) {
      const key = unescapePercent(segment).replaceAll('~1', '/').replaceAll('~0', '~');
      if (!(location?.schema instanceof Object && Object.hasOwn(location.schema, key))) return undefined;
      location = { schema: (location.schema as Record<string, unknown>)[key], path: appendPath(location.path, key) };
    }
    return location;
  }

  private indexSchema(schema: unknown, path: string, parentUri: string): void {
    if (Array.isArray(schema)) this.indexMembers(schema, path, parentUri);
    if (!isJsonObject(schema)) return;
    const idText = schema[this.idKeyword] ?? schema.$id;
    const id = typeof idText === 'string' ? URL.parse(idText, parentUri) : null;
    const baseUri = id ? removeFragment(id) : parentUri;
    this.baseUris.set(schema, baseUri);
    if (id) this.locations.getOrInsert(id.hash ? id.href : baseUri, { schema, path });
    for (const anchor of [schema.$anchor, schema.$dynamicAnchor]) {
      if (typeof anchor === 'string') this.locations.getOrInsert(`${baseUri}#${anchor}`, { schema, path });
    }
    for (const [keyword, value] of Object.entries(schema)) {
      if (DATA_KEYWORDS.has(keyword) || !(value instanceof Object)) continue;
      if (SCHEMA_MAP_KEYWORDS.includes(keyword)) this.indexMembers(value, appendPath(path, keyword), baseUri);
      else this.indexSchema(value, appendPath(path, keyword), baseUri);
    }
  }

  private indexMembers(container: object, path: string, baseUri: string): void {
    for (const [key, member] of Object.entries(container)) this.indexSchema(member, appendPath(path, key), baseUri);
  }
}

function removeFragment({ href }: URL): string {
  return href.split('#')[0]!;
}

import type { FastifyRequest } from 'fastify';
import { RequestError } from '../../../common/errors.ts';
import { type Coroutine, runInSlices } from '../../../common/threads/time-slices.ts';
import { DAY_MS } from '../../../common/time-units.ts';
import { LIMITS } from '../../../generation/limits.ts';
import type { RecordNode } from '../../../generation/records/record-graph.ts';
import type { TenantRecords } from '../../../generation/records/tenant-records.ts';
import { ApiError } from '../../http/api-error.ts';
import type { AppState } from '../../http/app-state.ts';
import type { ComparedResponse } from './diagnostics.ts';
import { ItemParser } from './item-parser.ts';
import { getItemType, type Item } from './items.ts';
import { getResponseId } from './output-builder.ts';
import { getInputItems, type InputItems, type ResponsesBody } from './request.ts';
import {
  createItemNode,
  createResponseNode,
  findItemByIndex,
  listItems,
  readResponse,
  type StoredItem,
} from './response-nodes.ts';
import type { ResponseObject } from './response-object.ts';

const RESPONSE_TTL_MS = 30 * DAY_MS;
const MAX_COMPARED_REASONING_BYTES = 2 ** 16;

/** References its source nodes, so a response can be stored even if they are deleted during generation. */
export interface StoredHistory extends InputItems {
  readonly previous: RecordNode | undefined;
  /** Keyed by index in `currentItems`. */
  readonly references: ReadonlyMap<number, StoredItem>;
}

export interface ListedItem {
  /** Without logprobs. */
  readonly item: Item;
  /** The item with its logprobs, if it has any. */
  readonly json: Buffer | undefined;
}

/** One request's access to its tenant's responses. They are stored as text, so KV eviction never changes an output. */
export class StoredResponses {
  private readonly records: TenantRecords;
  private readonly tenant: string;
  private readonly parser: ItemParser;

  constructor({ records, model }: Pick<AppState, 'records' | 'model'>, { tenant, memory }: FastifyRequest) {
    this.records = records;
    this.tenant = tenant;
    this.parser = new ItemParser(memory, model.taskPool.getTaskRunner(tenant));
  }

  /** For `serializeJson`. */
  getResponse(id: string): object {
    return readResponse(this.getRoot(id));
  }

  findComparedResponse(id: string): ComparedResponse | undefined {
    const root = this.records.get(this.tenant, id);
    if (!root) return undefined;
    const response = readResponse(root);
    const parseField = (name: keyof ComparedResponse) => {
      const value = response[name];
      if (!(value instanceof Buffer)) return value;
      // Only undeclared keys can make `reasoning` this large, and it affects only the reported miss reason.
      return name === 'reasoning' && value.length > MAX_COMPARED_REASONING_BYTES ? null : JSON.parse(value.toString());
    };
    return {
      prompt_cache_key: parseField('prompt_cache_key'),
      reasoning: parseField('reasoning'),
      usage: parseField('usage'),
    };
  }

  async listInput(id: string): Promise<ListedItem[]> {
    const storedItems = await runInSlices(listItems(this.getRoot(id), { includeOutput: false }));
    const items = await this.parser.parseItems(storedItems);
    return items.map((item, index) => ({ item, json: storedItems[index]!.node.children[0]?.json }));
  }

  async put(response: ResponseObject, { previous, currentItems, references }: StoredHistory): Promise<void> {
    function* createRoot(): Coroutine<RecordNode> {
      const input: RecordNode[] = [];
      for (const [index, item] of currentItems.entries()) {
        const stored = references.get(index);
        // A referenced item keeps its id, so its node can be reused only if the node contains that id.
        input.push(stored && item.id !== stored.defaultId ? stored.node : yield* createItemNode(item));
      }
      return yield* createResponseNode(response, { previous, input });
    }
    const root = await runInSlices(createRoot());
    await this.records.put(this.tenant, response.id, root, response.created_at * 1000 + RESPONSE_TTL_MS);
  }

  async delete(id: string): Promise<void> {
    if (!(await this.records.delete(this.tenant, id))) throw createNotFoundError();
  }

  /** Looks up `previous_response_id` and every `item_reference`. Their size is checked before any is parsed. */
  async loadHistory(body: ResponsesBody): Promise<StoredHistory> {
    const previous = body.previous_response_id ? this.records.get(this.tenant, body.previous_response_id) : undefined;
    if (body.previous_response_id && !previous) {
      const message = 'The previous response was not found: it was not stored, has expired or has been deleted.';
      throw new ApiError('previous_response_not_found', message, 'previous_response_id');
    }
    const currentItems = [...getInputItems(body)];
    const references = await runInSlices(this.findReferences(currentItems));
    const storedPreviousItems = previous ? await runInSlices(listItems(previous, { includeOutput: true })) : [];
    const storedItems = [...storedPreviousItems, ...references.values()];
    checkExpandedSize(storedItems);
    const previousItems = await this.parser.parseItems(storedItems);
    const referencedItems = previousItems.splice(storedPreviousItems.length).values();
    for (const index of references.keys()) {
      const item = referencedItems.next().value!;
      if (item.id !== currentItems[index]!.id) throw createItemNotFoundError(index);
      currentItems[index] = item;
    }
    return { previousItems, currentItems, previous, references };
  }

  private *findReferences(items: readonly Item[]): Coroutine<Map<number, StoredItem>> {
    const references = new Map<number, StoredItem>();
    for (const [index, item] of items.entries()) {
      if (getItemType(item) !== 'item_reference') continue;
      const id = item.id ?? '';
      const root = this.records.get(this.tenant, getResponseId(id));
      const stored = root && findItemByIndex(root, id);
      if (!stored) throw createItemNotFoundError(index);
      references.set(index, stored);
      yield;
    }
    return references;
  }

  private getRoot(id: string): RecordNode {
    const root = this.records.get(this.tenant, id);
    if (!root) throw createNotFoundError();
    return root;
  }
}

function checkExpandedSize(items: readonly StoredItem[]): void {
  const byteCount = items.reduce((sum, { node }) => sum + node.json.length, 0);
  if (byteCount <= LIMITS.expandedBytes) return;
  throw new RequestError(
    'context_length_exceeded',
    `'previous_response_id' and the item references in 'input' expand to ${byteCount} bytes, ` +
      `and the limit is ${LIMITS.expandedBytes}. Shorten the conversation.`,
    'input',
  );
}

function createNotFoundError(): ApiError {
  return new ApiError('not_found', 'No stored response has this id.');
}

function createItemNotFoundError(index: number): ApiError {
  const field = `input[${index}].id`;
  return new ApiError('not_found', `'${field}' does not match any item of a stored response.`, field);
}

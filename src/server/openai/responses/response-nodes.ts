import { estimateJsonBytes } from '../../../common/json/json-chunks.ts';
import { type Coroutine, runToCompletion } from '../../../common/threads/time-slices.ts';
import type { FlatRecord } from '../../../generation/records/record-files.ts';
import { createNode, parseNode, type RecordNode } from '../../../generation/records/record-graph.ts';
import { getItemType, type Item, omitLogprobs } from './items.ts';
import { formatItemId } from './output-builder.ts';
import type { ResponseObject } from './response-object.ts';

/*
 * The nodes of a stored response. Stored records depend on this layout.
 *
 * response  value: ResponseHeader  children: its turn, then one node for each of `sharedFields`
 * turn      value: TurnHeader      children: the last batch of its input, then its output items
 * batch     value: null            children: the batch or turn before it, then input items. The first has none
 * item      value: Item            children: the same item with its logprobs, if it has any
 *
 * An item has no generated id in it, so a client that resends its full history shares the earlier batches.
 */
const ITEMS_PER_BATCH = 16;
const MAX_INLINE_FIELD_BYTES = 512;

interface ResponseHeader {
  /** The response, with null in place of `output` and of each of `sharedFields`. */
  readonly fields: Record<string, unknown>;
  readonly sharedFields: readonly string[];
}

interface TurnHeader {
  readonly responseId: string;
  /** The number of input items that this turn's request added. */
  readonly inputCount: number;
}

export interface StoredItem {
  readonly node: RecordNode;
  /** The item's id, unless it has its own. */
  readonly defaultId: string | undefined;
}

export function* createResponseNode(
  response: ResponseObject,
  { previous, input, inputCount = input.length }: { previous?: RecordNode; input: RecordNode[]; inputCount?: number },
): Coroutine<RecordNode> {
  let batch = previous?.children[0] ?? (yield* createNode(null));
  for (let start = 0; start < input.length; start += ITEMS_PER_BATCH) {
    batch = yield* createNode(null, [batch, ...input.slice(start, start + ITEMS_PER_BATCH)]);
  }
  const turnChildren = [batch];
  for (const item of response.output) turnChildren.push(yield* createItemNode(item));
  const children = [yield* createNode({ responseId: response.id, inputCount } satisfies TurnHeader, turnChildren)];
  const fields: ResponseHeader['fields'] = { ...response, output: null };
  const sharedFields: string[] = [];
  for (const [name, value] of Object.entries(fields)) {
    if (estimateJsonBytes(value, MAX_INLINE_FIELD_BYTES) <= MAX_INLINE_FIELD_BYTES) continue;
    children.push(yield* createNode(value));
    sharedFields.push(name);
    fields[name] = null;
  }
  return yield* createNode({ fields, sharedFields } satisfies ResponseHeader, children);
}

/** Logprobs can be a thousand times the size of their text, and a continuation does not read them. */
export function* createItemNode(item: Item): Coroutine<RecordNode> {
  const typedItem = { ...item, type: getItemType(item) };
  const reducedItem = item.id ? omitLogprobs(typedItem) : typedItem;
  return yield* createNode(reducedItem, reducedItem === typedItem ? [] : [yield* createNode(typedItem)]);
}

/** A flat record is the earlier storage format: the full conversation is in `input`, and every item has an id. */
export function importFlatResponse(record: FlatRecord): RecordNode {
  const { input: items, response } = record as FlatRecord & { input: Item[]; response: ResponseObject };
  const idPrefix = formatItemId('in', response.id, 'i');
  const generatedIdIndex = items.findIndex(({ id }) => id?.startsWith(idPrefix));
  const currentStartIndex =
    generatedIdIndex < 0 ? 0 : generatedIdIndex - Number(items[generatedIdIndex]!.id!.slice(idPrefix.length));
  const input = items.map((item) => runToCompletion(createItemNode(item)));
  return runToCompletion(createResponseNode(response, { input, inputCount: items.length - currentStartIndex }));
}

/** Returns the response for `serializeJson`: its large fields are Buffers of JSON text. */
export function readResponse(root: RecordNode): Record<string, unknown> {
  const { fields, sharedFields } = parseNode<ResponseHeader>(root);
  const [turn, ...fieldNodes] = root.children;
  for (const [index, name] of sharedFields.entries()) fields[name] = fieldNodes[index]!.json;
  fields.output = turn!.children.slice(1).map((node) => (node.children[0] ?? node).json);
  return fields;
}

/** Returns the conversation up to the response, oldest item first. */
export function* listItems(root: RecordNode, { includeOutput }: { includeOutput: boolean }): Coroutine<StoredItem[]> {
  const items: StoredItem[] = [];
  let [responseId, inputIndex] = ['', 0];
  for (let chainNode = root.children[0]!; chainNode.children.length > 0; chainNode = chainNode.children[0]!) {
    const turn = parseNode<TurnHeader | null>(chainNode);
    if (turn) [responseId, inputIndex] = [turn.responseId, turn.inputCount];
    if (chainNode === root.children[0] && !includeOutput) continue;
    for (const node of chainNode.children.slice(1).reverse()) {
      items.push({ node, defaultId: turn ? undefined : formatItemId('in', responseId, `i${--inputIndex}`) });
    }
    yield;
  }
  return items.reverse();
}

/** Finds the input or output item at the index that `id` ends with. The caller must check that its id is `id`. */
export function findItemByIndex(root: RecordNode, id: string): StoredItem | undefined {
  const [, inputPrefix, digits] = /_(i?)(\d{1,9})$/.exec(id) ?? [];
  if (digits === undefined) return undefined;
  const turn = root.children[0]!;
  const index = Number(digits);
  if (!inputPrefix) return turn.children[index + 1] && { node: turn.children[index + 1]!, defaultId: undefined };
  const { responseId, inputCount } = parseNode<TurnHeader>(turn);
  if (index >= inputCount) return undefined;
  let offsetFromEnd = inputCount - index;
  for (let batch: RecordNode | undefined = turn.children[0]; batch; batch = batch.children[0]) {
    const itemCount = batch.children.length - 1;
    if (offsetFromEnd <= itemCount) {
      return { node: batch.children.at(-offsetFromEnd)!, defaultId: formatItemId('in', responseId, `i${index}`) };
    }
    offsetFromEnd -= itemCount;
  }
  return undefined;
}

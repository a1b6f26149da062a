import { deserializeBatches } from '../../../common/threads/batched-clone.ts';
import type { TaskRunner } from '../../../common/threads/task-pool.ts';
import { type Coroutine, runInSlices } from '../../../common/threads/time-slices.ts';
import { parseNode, type RecordNode } from '../../../generation/records/record-graph.ts';
import { scanJsonBody } from '../../http/json-body.ts';
import type { MemoryReservation } from '../../http/memory-reservation.ts';
import { BYTES_PER_NODE, MAX_INLINE_BYTES, MAX_INLINE_ELEMENTS } from '../../http/read-body.ts';
import type { Item } from './items.ts';
import type { ParsedItem } from './parse-item-task.ts';
import type { StoredItem } from './response-nodes.ts';

/** Parses stored items like a request body: memory is charged first, and large items go to a task thread. */
export class ItemParser {
  private readonly memory: MemoryReservation;
  private readonly runTask: TaskRunner;

  constructor(memory: MemoryReservation, runTask: TaskRunner) {
    this.memory = memory;
    this.runTask = runTask;
  }

  async parseItems(items: readonly StoredItem[]): Promise<Item[]> {
    // A repeated item is parsed once, but is copied into the prompt each time.
    this.memory.chargeInput(items.reduce((sum, { node }) => sum + node.json.length, 0));
    const parsedItems = new Map<RecordNode, Item>();
    const largeNodes = await runInSlices(this.parseSmallNodes(new Set(items.map(({ node }) => node)), parsedItems));
    for (const node of largeNodes) {
      const batches = await this.runTask(new URL('./parse-item-task.ts', import.meta.url).href, node.json);
      const { item, nodeCount } = await runInSlices(deserializeBatches<ParsedItem>(batches));
      this.memory.chargeInput(nodeCount * BYTES_PER_NODE);
      parsedItems.set(node, item);
    }
    return items.map(({ node, defaultId }) => {
      const item = parsedItems.get(node)!;
      return typeof item.id === 'string' ? item : { ...item, id: defaultId };
    });
  }

  /** Returns the nodes that are too large to be parsed on this thread. */
  private *parseSmallNodes(nodes: Iterable<RecordNode>, parsedItems: Map<RecordNode, Item>): Coroutine<RecordNode[]> {
    const largeNodes: RecordNode[] = [];
    for (const node of nodes) {
      const counts = node.json.length <= MAX_INLINE_BYTES ? scanJsonBody(node.json) : undefined;
      yield;
      if (counts && counts.elementCount <= MAX_INLINE_ELEMENTS) {
        this.memory.chargeInput(counts.nodeCount * BYTES_PER_NODE);
        parsedItems.set(node, parseNode(node));
      } else largeNodes.push(node);
    }
    return largeNodes;
  }
}

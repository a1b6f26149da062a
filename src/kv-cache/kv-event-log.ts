import type { RadixNode } from './radix-node.ts';
import type { RadixTree } from './radix-tree.ts';

/** A change to the full pages of the radix tree. One public page may appear in several scopes. */
export type KvPageEvent =
  /** The first event of a log. The following events start from an empty tree. */
  | { readonly type: 'cleared' }
  | {
      readonly type: 'stored';
      readonly scope: string;
      /** The page that precedes `pages`. Undefined if they start at position 0. */
      readonly parent: number | undefined;
      readonly pages: readonly number[];
      readonly tokens: Int32Array;
    }
  | { readonly type: 'removed'; readonly scope: string; readonly page: number }
  /** A block that stays cached has another page number, because it was packed or unpacked. */
  | { readonly type: 'moved'; readonly scope: string; readonly from: number; readonly to: number }
  | { readonly type: 'scopeDeleted'; readonly scope: string };

/** Records the events that a subscriber needs to mirror the tree, starting with its current contents. */
export class KvEventLog {
  private readonly tree: RadixTree;
  private readonly pageSize: number;
  private readonly events: KvPageEvent[] = [{ type: 'cleared' }];

  constructor(tree: RadixTree, pageSize: number) {
    this.tree = tree;
    this.pageSize = pageSize;
    const nodes = [...tree.roots.values()];
    for (const node of nodes) {
      this.recordInsertion(node, node.start);
      for (const child of node.children?.values() ?? []) nodes.push(child);
    }
  }

  takeEvents(): KvPageEvent[] {
    return this.events.splice(0);
  }

  /** The tokens of `node` from `firstNewPosition` on were inserted. */
  recordInsertion(node: RadixNode, firstNewPosition: number): void {
    const start = firstNewPosition - (firstNewPosition % this.pageSize);
    const end = node.end - (node.end % this.pageSize);
    if (end === start) return;
    const pages = this.tree.getFullPages({ node, length: end }, Math.max(0, start / this.pageSize - 1));
    const parent = start > 0 ? pages.shift() : undefined;
    const tokens = new Int32Array(end - start);
    for (let position = end - 1, current = node; position >= start; position--) {
      while (current.start > position) current = current.parent!;
      tokens[position - start] = current.tokens[position - current.start]!;
    }
    this.events.push({ type: 'stored', scope: node.scope, parent, pages, tokens });
  }

  /** Must be called before the last page of the leaf is evicted. */
  recordEviction({ scope, end, pages }: RadixNode): void {
    if (end % this.pageSize === 0) this.events.push({ type: 'removed', scope, page: pages.at(-1)! });
  }

  recordMove(scope: string, from: number, to: number): void {
    this.events.push({ type: 'moved', scope, from, to });
  }

  recordScopeDeletion(scope: string): void {
    this.events.push({ type: 'scopeDeleted', scope });
  }
}

import { readChildListDirectly } from './child-page-index.ts';
import type { Deletion } from './deletion.ts';
import {
  getChildListKey,
  getMarkerKey,
  getPageTag,
  getTenantTag,
  type PageRange,
  parseKeyTags,
  parseSlotCount,
} from './page-keys.ts';
import type { Tier } from './tier.ts';

/** Finds, with one scan, the keys in a tier that a batch of deletions covers. */
export class DeletedKeyFinder {
  private readonly tier: Tier;
  /** Cached because the first pass removes the child list that the tags came from, and a deletion may be retried. */
  private readonly retainedTags = new WeakMap<PageRange, Set<string>>();

  constructor(tier: Tier) {
    this.tier = tier;
  }

  async findKeys(deletions: readonly Deletion[]): Promise<string[]> {
    const tenants = [...new Set(deletions.map(({ tenant }) => tenant))];
    const getInfix = (tenant: string | undefined) => (tenant === undefined ? '' : `-${getTenantTag(tenant)}-`);
    const storedKeys = await this.tier.listKeys('', tenants.length === 1 ? getInfix(tenants[0]) : '');
    const deletedKeys = new Set<string>();
    for (const { tenant, prefix } of deletions) {
      const infix = getInfix(tenant);
      let otherKeys = storedKeys.filter((key) => key.includes(infix));
      for (const range of prefix?.ranges ?? []) {
        const rangeKeys = otherKeys.filter((key) => key.startsWith(range.keyPrefix));
        otherKeys = otherKeys.filter((key) => !key.startsWith(range.keyPrefix));
        if (rangeKeys.length > 0) for (const key of await this.selectRange(rangeKeys, range)) deletedKeys.add(key);
      }
      // Under a fingerprint that the deletion has no range for, any of the tenant's pages may hold the prefix.
      for (const key of otherKeys) deletedKeys.add(key);
    }
    return [...deletedKeys];
  }

  /** Returns the keys of the range's pages and of all their descendants. */
  private async selectRange(storedKeys: readonly string[], range: PageRange): Promise<string[]> {
    const children = Map.groupBy(storedKeys, (key) => parseKeyTags(key).parentTag);
    const [listKey, markerKey] = [getChildListKey(range), getMarkerKey(range)];
    const siblings = children.get(parseKeyTags(listKey).parentTag) ?? [];
    const tags = new Set(range.pageTags);
    const retainedTags = range.tailTokenCount ? await this.getRetainedTags(range) : undefined;
    for (const key of siblings) {
      const [{ pageTag }, slotCount] = [parseKeyTags(key), parseSlotCount(key)];
      if (slotCount !== undefined) {
        // A tombstone has no hash for each position, so any checkpoint past the retained tokens may be on the prefix.
        if (slotCount > (range.retainedTokenCount ?? 0)) tags.add(pageTag);
      } else if (retainedTags && !retainedTags.has(pageTag) && key !== markerKey) {
        // The prefix ends inside this page, so a sibling is retained only if the child list shows that it differs.
        tags.add(pageTag);
      }
    }
    const selected = siblings.filter((key) => key === listKey || tags.has(parseKeyTags(key).pageTag));
    if (selected.length === siblings.length - 1 && siblings.includes(markerKey)) selected.push(markerKey);
    for (const tag of tags) {
      for (const key of children.get(tag) ?? []) {
        selected.push(key);
        tags.add(parseKeyTags(key).pageTag);
      }
    }
    return selected;
  }

  private async getRetainedTags(range: PageRange): Promise<Set<string>> {
    const { parentHash, pageTags, tailTokenCount } = range;
    const retained = this.retainedTags.getOrInsert(range, new Set());
    for (const { tokens } of await readChildListDirectly(this.tier, getChildListKey(range))) {
      const startsWithTail = getPageTag(parentHash, tokens.slice(0, tailTokenCount)) === pageTags[0];
      if (!startsWithTail) retained.add(getPageTag(parentHash, tokens));
    }
    return retained;
  }
}

import assert from 'node:assert/strict';

/**
 * Recomputes from the tree's placeholders which tokens must be in packed pages, and checks that exactly those are.
 * `readSlot(page, slot)` is a slot's token. Returns the packed pages.
 */
export function checkPacking({ packer, roots, pageSize }, readSlot) {
  if (!packer) return new Set();
  const usedExtents = new Set();

  /** Returns whether `node` needs its parent's extents. */
  function checkSubtree(node) {
    let packedChildCount = 0;
    for (const child of node.children?.values() ?? []) packedChildCount += Number(checkSubtree(child));
    assert.equal(node.packedChildCount, packedChildCount);
    const isPacked = (position) => {
      const page = node.pages[Math.floor(position / pageSize) - Math.floor(node.start / pageSize)];
      return page === undefined ? packedChildCount > 0 : packer.isPacked(page);
    };
    let unstoredCount = 0;
    for (let position = node.start; position < node.end; position++) unstoredCount += Number(isPacked(position));
    let previousEnd = node.start;
    for (const extent of node.extents?.toSorted((first, second) => first.position - second.position) ?? []) {
      const { page, slot, slotCount, position, owner } = extent;
      assert(owner === node.extents && position >= previousEnd && position + slotCount <= node.end);
      for (let index = 0; index < slotCount; index++) {
        assert(isPacked(position + index), 'a packed slot leaked');
        const expected = node.tokens[position + index - node.start];
        assert.equal(readSlot(page.number, slot + index), expected, 'a packed slot contains an unexpected token');
      }
      previousEnd = position + slotCount;
      unstoredCount -= slotCount;
      usedExtents.add(extent);
    }
    assert.equal(unstoredCount, 0, 'a token of a packed block has no slot');
    return node.start % pageSize !== 0 && isPacked(node.start);
  }
  for (const root of roots.values()) checkSubtree(root);
  return checkSlotAllocator(packer.slots, usedExtents, pageSize);
}

function checkSlotAllocator({ pages, freeExtents, pageCount, usedSlotCount }, usedExtents, pageSize) {
  const packedPages = pages.buckets.flat();
  let [totalUsedCount, extentCount] = [0, 0];
  for (const page of packedPages) {
    let [slot, usedCount] = [0, 0];
    for (const [index, extent] of page.extents.entries()) {
      assert(extent.page === page && extent.slot === slot && extent.slotCount > 0);
      slot += extent.slotCount;
      if (usedExtents.has(extent)) {
        usedCount += extent.slotCount;
      } else {
        assert(
          !extent.owner && freeExtents.buckets[extent.slotCount][extent.bucketIndex] === extent,
          'an extent leaked',
        );
        assert(index === 0 || page.extents[index - 1].owner, 'two free extents are adjacent');
      }
    }
    assert(slot === pageSize && usedCount > 0 && page.usedSlotCount === usedCount);
    assert(pages.buckets[usedCount][page.bucketIndex] === page);
    totalUsedCount += usedCount;
    extentCount += page.extents.length;
  }
  assert.equal(extentCount, usedExtents.size + freeExtents.buckets.flat().length);
  const numbers = new Set(packedPages.map(({ number }) => number));
  assert(numbers.size === packedPages.length && pageCount === numbers.size && usedSlotCount === totalUsedCount);
  return numbers;
}

import assert from 'node:assert/strict';

/**
 * Makes each copy of `transfer` stay incomplete for `getPollCount()` polls of its fence. It takes effect in the pool at
 * once, as `PageTransfer` requires, but uses its host memory until it completes.
 */
export function delayCopies(transfer, getPollCount) {
  const pendingCopies = [];
  const delayRead =
    (read) =>
    (...args) => {
      read(...args);
      const to = args.at(-1);
      const bytes = to.slice();
      to.fill(0xee);
      pendingCopies.push({ pollCount: getPollCount(), complete: () => to.set(bytes) });
    };
  const delayWrite =
    (write) =>
    (...args) => {
      write(...args);
      const from = args.at(-1);
      const bytes = from.slice();
      const complete = () => assert.deepEqual(from, bytes, 'the source of a copy changed before the copy completed');
      pendingCopies.push({ pollCount: getPollCount(), complete });
    };
  for (const methods of [transfer, transfer.groups ?? {}]) {
    for (const name of Object.keys(methods)) {
      if (name.startsWith('read')) methods[name] = delayRead(methods[name]);
      if (name.startsWith('write')) methods[name] = delayWrite(methods[name]);
    }
  }
  transfer.createFence = () => {
    const lastCopy = pendingCopies.at(-1);
    return {
      isComplete() {
        while (pendingCopies.includes(lastCopy) && pendingCopies[0].pollCount-- <= 0) pendingCopies.shift().complete();
        return !pendingCopies.includes(lastCopy);
      },
    };
  };
}

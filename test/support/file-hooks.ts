// Test files share a process, which evaluates a support module only once, so Vitest's own hooks would apply only to the
// first file that imports it. setup.ts runs these hooks for every file.

export const testHooks = [];
export const fileHooks = [];

/** `afterEach` for a support module's top level. */
export const afterEachTest = (hook) => void testHooks.push(hook);

/** `afterAll` for a support module's top level. */
export const afterEachFile = (hook) => void fileHooks.push(hook);

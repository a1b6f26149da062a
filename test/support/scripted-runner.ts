import { createFakeRunner } from './fake-runner.ts';

/**
 * A Runner with a predefined output. Options are RunnerLimits and:
 * - `script`: the output tokens, or a function from the prompt's tokens to them. Every later token is `endToken`;
 * - `delayMs`: how long each step blocks its thread;
 * - `failAtStep`: the step, counted from 1, that throws.
 * `runner.script`, `runner.delayMs` and `runner.failAtStep` can be set later, and `runner.steps` counts the steps.
 * Speculative decoding must be off: the script continues only if each input token is the scripted one.
 */
export function createScriptedRunner({ script = [], endToken = 0, delayMs = 0, failAtStep, ...limits } = {}) {
  /** Maps a context that ends in a scripted token to the remaining tokens of its script. */
  const remainingByContext = new Map();
  let decodeFlags = [];

  function onStep({ sequences }) {
    runner.steps++;
    if (runner.delayMs > 0) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, runner.delayMs);
    if (runner.steps === runner.failAtStep) throw new Error('scripted failure');
    decodeFlags = sequences.flatMap(({ tokens, logitsRowCount }) => Array(logitsRowCount).fill(tokens.length === 1));
  }

  function getLogits(_, context) {
    const remaining = decodeFlags.shift() ? remainingByContext.get(context.join()) : undefined;
    const [next = endToken, ...laterTokens] =
      remaining ?? (typeof runner.script === 'function' ? runner.script([...context]) : runner.script);
    remainingByContext.set(`${context.join()},${next}`, laterTokens);
    const logits = new Float32Array(runner.limits.vocabularySize).fill(-30);
    logits[next] = 30;
    return logits;
  }

  const runner = { ...createFakeRunner({ ...limits, onStep, getLogits }), script, delayMs, failAtStep, steps: 0 };
  return runner;
}

/** For startEngine's `runnerModule`. Its `runner` option is passed to createScriptedRunner. */
export function loadRunner(options) {
  return { runner: createScriptedRunner(options), description: { device: 'cpu', notes: [] } };
}

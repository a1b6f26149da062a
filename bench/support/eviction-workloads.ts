// Seeded synthetic traces, which test an eviction policy on access patterns that public traces lack.
import { createHash } from 'node:crypto';
import { TRACE_BLOCK_TOKENS, type TraceRequest } from '../../src/observability/trace/mooncake.ts';
import { createArray } from './arrays.ts';

interface Prompt {
  readonly length: number;
  readonly blockIds: readonly number[];
}

/** A seeded random number generator, and a factory of prompts whose block ids follow Mooncake's format. */
class TraceGenerator {
  readonly #seed: number;
  #sampleCount = 0;
  #nextBlockId = 0;

  constructor(seed: number) {
    this.#seed = seed;
  }

  /** In (0, 1). */
  sampleUniform(): number {
    const hash = createHash('sha256')
      .update(`${this.#seed} ${this.#sampleCount++}`)
      .digest();
    return (hash.readUInt32BE() + 0.5) / 2 ** 32;
  }

  /** In [0, `limit`). */
  sampleInteger(limit: number): number {
    return Math.floor(limit * this.sampleUniform());
  }

  sampleLogNormal(median: number, sigma: number): number {
    const normal = Math.sqrt(-2 * Math.log(this.sampleUniform())) * Math.cos(2 * Math.PI * this.sampleUniform());
    return median * Math.exp(sigma * normal);
  }

  /** In [0, `count`), with a probability approximately proportional to 1 / rank. */
  sampleZipf(count: number): number {
    return Math.floor((count + 1) ** this.sampleUniform()) - 1;
  }

  sampleItem<Item>(items: readonly Item[]): Item {
    return items[this.sampleInteger(items.length)]!;
  }

  createPrompt(tokenCount: number): Prompt {
    return this.extendPrompt({ length: 0, blockIds: [] }, tokenCount);
  }

  extendPrompt(prompt: Prompt, tokenCount: number): Prompt {
    const length = prompt.length + Math.ceil(tokenCount);
    const blockIds = prompt.blockIds.slice(0, Math.floor(prompt.length / TRACE_BLOCK_TOKENS));
    while (blockIds.length * TRACE_BLOCK_TOKENS < length) blockIds.push(this.#nextBlockId++);
    return { length, blockIds };
  }
}

/** Merges sessions with random start times. `sampleGap` returns the time between two turns, measured in requests. */
function interleaveSessions(
  generator: TraceGenerator,
  requestCount: number,
  generateSession: () => Iterable<Prompt>,
  sampleGap: () => number,
): Prompt[] {
  const arrivals: { time: number; prompt: Prompt }[] = [];
  while (arrivals.length < requestCount) {
    let time = arrivals.length + 20 * generator.sampleUniform();
    for (const prompt of generateSession()) {
      arrivals.push({ time, prompt });
      time += sampleGap();
    }
  }
  return arrivals
    .sort((a, b) => a.time - b.time)
    .slice(0, requestCount)
    .map(({ prompt }) => prompt);
}

const WORKLOADS: Record<string, (generator: TraceGenerator, requestCount: number) => Prompt[]> = {
  /** Many sessions have one turn. The others continue after a log-normal think time. */
  chat(generator, requestCount) {
    const systemPrompts = createArray(8, () => generator.createPrompt(generator.sampleLogNormal(1200, 0.5)));
    function* generateSession() {
      let prompt = generator.extendPrompt(systemPrompts[generator.sampleZipf(8)]!, generator.sampleLogNormal(800, 1.2));
      for (let turn = 0; ; turn++) {
        yield prompt;
        if (generator.sampleUniform() > (turn === 0 ? 0.45 : 0.8)) return;
        prompt = generator.extendPrompt(prompt, generator.sampleLogNormal(700, 0.7));
      }
    }
    return interleaveSessions(generator, requestCount, generateSession, () => generator.sampleLogNormal(120, 1));
  },

  /** Every session has six evenly spaced turns, so the prefixes with the most hits are never used again. */
  'fixed turns'(generator, requestCount) {
    function* generateSession() {
      let prompt = generator.createPrompt(2048);
      for (let turn = 0; turn < 6; turn++) {
        prompt = generator.extendPrompt(prompt, 1024);
        yield prompt;
      }
    }
    return interleaveSessions(generator, requestCount, generateSession, () => generator.sampleLogNormal(60, 0.2));
  },

  /** Long tool-call loops with retries, history compaction and occasional pauses for user input. */
  agents(generator, requestCount) {
    const systemPrompts = createArray(3, () => generator.createPrompt(generator.sampleLogNormal(6000, 0.3)));
    function* generateSession() {
      const systemPrompt = generator.sampleItem(systemPrompts);
      let prompt = generator.extendPrompt(systemPrompt, 600);
      for (let remainingSteps = generator.sampleLogNormal(20, 0.8); remainingSteps > 0; remainingSteps--) {
        if (generator.sampleInteger(12) === 0) yield generator.extendPrompt(prompt, 900);
        prompt =
          prompt.length > 48_000
            ? generator.extendPrompt(systemPrompt, 3000)
            : generator.extendPrompt(prompt, generator.sampleLogNormal(900, 1));
        yield prompt;
      }
    }
    const sampleGap = () => generator.sampleLogNormal(generator.sampleInteger(15) === 0 ? 200 : 12, 0.7);
    return interleaveSessions(generator, requestCount, generateSession, sampleGap);
  },

  /** Questions about documents with a fixed Zipf popularity. */
  documents(generator, requestCount) {
    const documents = createArray(1500, () => generator.createPrompt(generator.sampleLogNormal(5000, 0.7)));
    return createArray(requestCount, () => generator.extendPrompt(documents[generator.sampleZipf(1500)]!, 300));
  },

  /** Like `documents`, but all documents are replaced every 500 requests. */
  'shifting popularity'(generator, requestCount) {
    let documents: Prompt[] = [];
    return createArray(requestCount, (index) => {
      if (index % 500 === 0) {
        documents = createArray(300, () => generator.createPrompt(generator.sampleLogNormal(5000, 0.7)));
      }
      return generator.extendPrompt(documents[generator.sampleZipf(300)]!, 300);
    });
  },

  /** The reuse probability depends only on LRU stack depth, so LRU is optimal. */
  recency(generator, requestCount) {
    const stack: Prompt[] = [];
    return createArray(requestCount, () => {
      const [reused] = generator.sampleInteger(4) === 0 ? [] : stack.splice(generator.sampleZipf(800), 1);
      const prompt = reused ?? generator.createPrompt(4096);
      stack.unshift(prompt);
      return prompt;
    });
  },

  /** A cyclic access pattern. LRU has no hits unless every prompt fits. */
  loop(generator, requestCount) {
    const prompts = createArray(200, () => generator.createPrompt(generator.sampleLogNormal(4000, 0.4)));
    return createArray(requestCount, (index) => prompts[index % prompts.length]!);
  },

  /** A small hot set, alternating with scans of single-use prompts. */
  floods(generator, requestCount) {
    const hotPrompts = createArray(12, () => generator.createPrompt(4096));
    return createArray(requestCount, (index) =>
      index % 400 < 150 ? generator.extendPrompt(generator.sampleItem(hotPrompts), 200) : generator.createPrompt(6000),
    );
  },

  /** Each prompt occurs exactly twice, so a prompt that has had a hit is never used again. */
  pairs(generator, requestCount) {
    function generateSession() {
      const prompt = generator.createPrompt(generator.sampleLogNormal(4000, 0.5));
      return [prompt, prompt];
    }
    return interleaveSessions(generator, requestCount, generateSession, () => generator.sampleLogNormal(60, 0.8));
  },

  /** Six workloads in sequence, so that the statistics of a learned policy repeatedly become stale. */
  'changing shapes': (generator, requestCount) =>
    ['chat', 'pairs', 'documents', 'agents', 'loop', 'recency'].flatMap((name) =>
      WORKLOADS[name]!(generator, Math.ceil(requestCount / 6)),
    ),
};

export const WORKLOAD_NAMES = Object.keys(WORKLOADS);

export function generateWorkload(name: string, requestCount: number, seed = 1): TraceRequest[] {
  return WORKLOADS[name]!(new TraceGenerator(seed), requestCount).map(({ length, blockIds }, index) => ({
    arrivalMs: index,
    promptTokens: length,
    outputTokens: 0,
    blockIds,
  }));
}

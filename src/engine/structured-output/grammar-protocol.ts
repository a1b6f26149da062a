import type { GrammarSource } from './grammar-source.ts';
import type { ChannelMemory } from './mask-channel.ts';

export interface Vocabulary {
  /** The model's vocabulary size, which may exceed the tokenizer's. */
  readonly size: number;
  /** Token `t` is `bytes[offsets[t]]` up to `bytes[offsets[t + 1]]`. */
  readonly bytes: Uint8Array;
  readonly offsets: Uint32Array;
  /** Tokens that no grammar allows as text. */
  readonly nonTextTokenIds: ReadonlySet<number>;
  readonly stopTokenIds: readonly number[];
}

export interface GrammarWorkerConfig {
  readonly vocabulary: Vocabulary;
  readonly maxHeapBytes: number;
  /** A module that replaces compile-grammar.ts, for tests. */
  readonly compilerUrl: string | undefined;
  /** The memory of the pool's `MaskSignals`. */
  readonly signals: SharedArrayBuffer;
  /** Keeps mask ids secret, so that no schema can be written to collide with another's. */
  readonly maskSalt: string;
  /** The memory of the worker's `OperationStatus`. */
  readonly status: SharedArrayBuffer;
}

/** A client's schema, unmodified. If it is not `strict` and Ajv cannot compile it, it accepts any JSON. */
export interface ValidationSchema {
  readonly json: string;
  readonly field: string;
  readonly strict: boolean;
}

/** JSON text to validate against the session's schema at `schemaIndex`. */
export interface OutputDocument {
  readonly schemaIndex: number;
  readonly json: string;
}

export interface Violation {
  readonly documentIndex: number;
  /** Names the keyword and the path of the value. */
  readonly description: string;
}

/** Compiles a grammar unless the worker has it, and serves masks on each channel until the session is released. */
export interface OpenMessage {
  readonly kind: 'open';
  readonly sessionId: number;
  readonly tenant: string;
  readonly key: string;
  /** A 32-bit hash of `key`, which identifies the grammar in the `OperationStatus`. */
  readonly grammarId: number;
  readonly source: GrammarSource;
  readonly schemas: readonly ValidationSchema[];
  /** The request field that an error names. */
  readonly field: string;
  /** The text of a continued assistant message, which the output must extend. */
  readonly outputPrefix: string;
  readonly channels: readonly ChannelMemory[];
}

export interface ValidateMessage {
  readonly kind: 'validate';
  readonly sessionId: number;
  readonly validationId: number;
  readonly documents: readonly OutputDocument[];
}

export type ToGrammarWorker =
  | OpenMessage
  | ValidateMessage
  | { readonly kind: 'release'; readonly sessionId: number }
  | { readonly kind: 'evict'; readonly key: string };

export type FromGrammarWorker =
  | { readonly kind: 'compiled'; readonly key: string; readonly compileMs: number; readonly heapBytes: number }
  /** The first mask is in every channel. */
  | { readonly kind: 'opened'; readonly sessionId: number }
  | { readonly kind: 'rejected'; readonly sessionId: number; readonly message: string; readonly field?: string }
  | {
      readonly kind: 'validated';
      readonly sessionId: number;
      readonly validationId: number;
      readonly violation: Violation | undefined;
    };

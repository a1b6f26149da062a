import { MAX_JSON_DEPTH } from '../common/json/ordered-json.ts';

/** The limits that apply to every dialect. docs/limits.md lists them, with those of the lower layers. */
export const LIMITS = {
  bodyBytes: 8 * 2 ** 20,
  /** Includes the binary data of attachments, which is discarded as it arrives. */
  bodyBytesWithAttachments: 256 * 2 ** 20,
  /** Objects, arrays and keys. Parsing millions of them would block every other request for a second. */
  bodyNodes: 500_000,
  bodyDepth: MAX_JSON_DEPTH,
  /** The sum of the depths of all JSON values passed to a chat template. Indentation grows with each level. */
  summedJsonDepth: 2 ** 22,
  /** The JSON size of the stored items that `previous_response_id` and item references add to one request. */
  expandedBytes: 16 * 2 ** 20,
  messages: 10_000,
  tools: 2048,
  /** A namespace's name is repeated in the name of each of its tools. */
  namespaceCharacters: 256,
  /** The total JSON length of the schemas that one request has enforced. */
  schemaCharacters: 2 ** 20,
  /** Prompts times choices. */
  choices: 128,
  stopStrings: 64,
  stopStringCharacters: 256,
  stopTokens: 256,
  topLogprobs: 20,
  /** Per response: choices × tokens × (alternatives + 1). */
  logprobs: 2 ** 20,
  logitBiasEntries: 1024,
  cacheSaltCharacters: 256,
  /** Tokens converted to text in one `/tokenize` or `/detokenize` call. */
  detokenizedTokens: 262_144,
  /** A stream is closed if its unread backlog stays above this size. */
  unreadBytes: 4 * 2 ** 20,
  /** A response is closed if its client reads nothing for this long. */
  stallTimeoutSeconds: 60,
  /** The total memory of one tenant's in-flight requests. */
  tenantMemoryBytes: 256 * 2 ** 20,
  /** Prompts of one tenant that are tokenized concurrently. The rest are queued. */
  tenantConcurrentEncodings: 4,
} as const;

import type { TaskPool } from '../../common/threads/task-pool.ts';
import { TenantLimiter } from '../../common/threads/tenant-limiter.ts';
import { yieldToEventLoop } from '../../common/threads/time-slices.ts';
import type { Engine } from '../../engine/engine.ts';
import { createScopeKey } from '../../kv-cache/scope.ts';
import type { PromptForks } from '../../tokenizer/prompt-encoder.ts';
import type { TokenizerClient } from '../../tokenizer/tokenizer-client.ts';
import type { CacheNamespace, Prompt } from '../generation.ts';
import { LIMITS } from '../limits.ts';
import { normalizePositions, type PreloadedPrefix } from '../prompt-cache/checkpoint-positions.ts';
import type { NamedCache } from '../prompt-cache/named-cache.ts';
import type { ChatLayout, Conversation, PromptLocation } from './conversation.ts';
import { computeChatLayout, encodeConversation } from './encode-conversation.ts';
import type { ForkOptions } from './fork-query.ts';
import { packTokenIds } from './token-ids.ts';

export interface EncodedInput {
  readonly tokens: Int32Array;
  /** The number of tokens before each location. */
  readonly tokenCounts: readonly number[];
  /** Present if it was requested and the model has cache groups. */
  readonly forks?: PromptForks;
}

/** Converts prompts to token ids, with a limit on each tenant's concurrent encodings. */
export class InputProcessor {
  private readonly tokenizer: TokenizerClient;
  private readonly taskPool: TaskPool;
  private readonly vocabularySize: number;
  private readonly hasCacheGroups: boolean;
  private readonly limiter = new TenantLimiter(LIMITS.tenantConcurrentEncodings);

  constructor(tokenizer: TokenizerClient, taskPool: TaskPool, limits: Engine['limits']) {
    this.tokenizer = tokenizer;
    this.taskPool = taskPool;
    this.vocabularySize = limits.vocabularySize;
    this.hasCacheGroups = limits.cacheGroups !== undefined;
  }

  async encodePrompt(
    prompt: Prompt,
    locations: readonly PromptLocation[],
    { tenant = '', cacheScope = '' }: CacheNamespace,
    requestedForks?: ForkOptions,
  ): Promise<EncodedInput> {
    const { tokenizer } = this;
    const forkOptions = this.hasCacheGroups ? requestedForks : undefined;
    // The tokenizer's cache has the prefix cache's scopes, or its timing would reveal another tenant's prompts.
    const scope = createScopeKey(tenant, cacheScope);
    if (prompt.kind === 'chat') {
      const runTask = this.taskPool.getTaskRunner(tenant);
      return this.limiter.run(tenant, () =>
        encodeConversation(tokenizer, prompt.chat, locations, scope, runTask, forkOptions),
      );
    }
    if (prompt.kind === 'infill') {
      const { tokens, forks } = await this.limiter.run(tenant, () =>
        tokenizer.encodeInfill(prompt.infill, prompt, scope),
      );
      const stableTokenCounts = Array(forkOptions?.breakpointCount ?? 0).fill(tokens.length);
      const tokenCounts = locations.map(() => tokens.length);
      return { tokens, tokenCounts, forks: forkOptions && { positions: forks!.positions, stableTokenCounts } };
    }
    // Packed ids come from a large body, so each of its prompts is validated in its own turn of the event loop.
    if (prompt.kind === 'tokens' && prompt.tokens instanceof Int32Array) await yieldToEventLoop();
    const { tokens, forks }: Omit<EncodedInput, 'tokenCounts'> =
      prompt.kind === 'text'
        ? await this.limiter.run(tenant, async () =>
            forkOptions?.breakpointCount
              ? tokenizer.encodeTextWithForks(prompt.text, prompt, scope)
              : { tokens: await tokenizer.encodeText(prompt.text, prompt, scope) },
          )
        : { tokens: packTokenIds(prompt.tokens, this.vocabularySize, 'prompt') };
    // Every location in a raw prompt is its end.
    const stableTokenCount = forks?.stableTokenCounts[0] ?? tokens.length;
    return {
      tokens,
      tokenCounts: locations.map(() => tokens.length),
      forks: forkOptions && {
        positions: [],
        stableTokenCounts: Array(forkOptions.breakpointCount).fill(stableTokenCount),
      },
    };
  }

  /** Encodes a whole prompt that later prompts repeat, extend, or follow up to another question. */
  async encodePreloadedPrompt(prompt: Prompt, namespace: CacheNamespace): Promise<PreloadedPrefix> {
    const locations = this.hasCacheGroups ? [{ at: 'end' } as const] : [];
    const { tokens, forks } = await this.encodePrompt(prompt, locations, namespace, { breakpointCount: 1 });
    if (!forks) return { promptTokenIds: tokens };
    const contentEnd = forks.stableTokenCounts[0]!;
    // Without a question, the fork at which one would start is after the content.
    const question = prompt.kind === 'chat' ? prompt.chat.messages.findLast(({ role }) => role === 'user') : undefined;
    const forkLimit = question?.content.trim() ? contentEnd : tokens.length;
    // A repeated prompt resumes before its last token.
    const leasedPositions = normalizePositions(
      [...forks.positions.filter((position) => position < forkLimit), contentEnd, tokens.length - 1],
      tokens.length - 1,
    );
    const checkpointPositions = normalizePositions([...forks.positions, ...leasedPositions], tokens.length);
    return { promptTokenIds: tokens, checkpointPositions, leasedPositions };
  }

  /**
   * Returns the tokens that precede the content of the next user message. It renders a placeholder message, because
   * some templates render tools or a system prompt only together with a user message.
   */
  async encodeChatPrefix(
    prefix: Omit<Conversation, 'generationPromptMode'>,
    namespace: CacheNamespace,
  ): Promise<PreloadedPrefix> {
    const messages = [...prefix.messages, { role: 'user', content: '?' } as const];
    const location = { at: 'message', message: prefix.messages.length, offset: 0 } as const;
    const chat = { ...prefix, messages, generationPromptMode: 'add' } as const;
    // The prefix includes the next message's header, which a request that starts with another role does not share.
    const contentEnd = { at: 'message', message: prefix.messages.length - 1 } as const;
    const locations = this.hasCacheGroups ? [contentEnd, location] : [location];
    const { tokens, tokenCounts, forks } = await this.encodePrompt({ kind: 'chat', chat }, locations, namespace, {
      breakpointCount: 1,
    });
    const promptTokenIds = tokens.slice(0, tokenCounts.at(-1));
    const leasedPositions =
      forks && normalizePositions([...forks.positions, ...forks.stableTokenCounts], promptTokenIds.length - 1);
    return { promptTokenIds, leasedPositions };
  }

  /** Returns the tokens of `prompt` that come from `cache`. */
  async encodeNamedCachePrefix(prompt: Prompt, cache: NamedCache, namespace: CacheNamespace): Promise<Int32Array> {
    const end = { at: 'message', message: cache.chat.messages.length, offset: 0 } as const;
    const { tokens, tokenCounts } = await this.encodePrompt(prompt, [end], namespace);
    return tokens.slice(0, tokenCounts[0] || cache.tokenCount);
  }

  getChatLayout(chat: Conversation, { tenant = '', cacheScope = '' }: CacheNamespace): Promise<ChatLayout> {
    const scope = createScopeKey(tenant, cacheScope);
    const runTask = this.taskPool.getTaskRunner(tenant);
    return this.limiter.run(tenant, () => computeChatLayout(this.tokenizer, chat, scope, runTask));
  }
}

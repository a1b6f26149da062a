import type { GenerationRequest, Prompt } from '../../generation/generation.ts';
import { computeChatLayout, encodeConversation } from '../../generation/input/encode-conversation.ts';
import { packTokenIds } from '../../generation/input/token-ids.ts';
import { decodeRawText } from '../../generation/output/detokenizer.ts';
import { countCacheWrites } from '../../generation/prompt-cache/cache-usage.ts';
import { createScopeKey } from '../../kv-cache/scope.ts';
import type { TokenizerClient } from '../../tokenizer/tokenizer-client.ts';
import { createWarning } from './advice.ts';
import { countSectionTokens } from './analyzed-request.ts';
import { CacheMissAnalyzer } from './cache-miss-analyzer.ts';
import { CacheMissStats, type RequestSummary } from './cache-miss-stats.ts';
import type { CauseReport, Explanation } from './explanation.ts';
import { computeCost, getVendor, type PriceTable } from './prices.ts';

const MAX_HISTORY_TOKENS = 2 ** 25;
/** A log has no timestamps, so requests are treated as sequential and no lease expires. */
const ZERO_TIMELINE = { arrivalMs: 0, submittedMs: 0, startedMs: 0, prefilledMs: 0 };

/** `id` is the request's file and position in the log. */
export type LoggedRequestResult = RequestSummary & Pick<Explanation, 'sections'>;

export interface LogReport extends CauseReport {
  /** The hit rate excluding each scope's first request, which cannot hit. Null if there are no other requests. */
  readonly warmHitRate: number | null;
  readonly requests: readonly LoggedRequestResult[];
}

/** Explains logged requests offline, from their tokens alone, assuming an unbounded cache. */
export class LogAnalyzer {
  private readonly tokenizer: TokenizerClient;
  private readonly prices: PriceTable;
  private readonly analyzer: CacheMissAnalyzer;
  private readonly stats = new CacheMissStats();
  private readonly requests: LoggedRequestResult[] = [];
  private readonly scopes = new Set<string>();
  private warmTokens = 0;

  constructor(tokenizer: TokenizerClient, prices: PriceTable) {
    this.tokenizer = tokenizer;
    this.prices = prices;
    this.analyzer = new CacheMissAnalyzer((tokens) => decodeRawText(tokenizer, tokens), MAX_HISTORY_TOKENS);
  }

  /** Rejects with a RequestError if a prompt cannot be rendered. */
  async addRequest(id: string, loggedRequest: GenerationRequest): Promise<void> {
    // A named cache's text is not in the log, so requests that use it can be compared only with each other.
    const scope =
      createScopeKey(loggedRequest.tenant ?? '', loggedRequest.cacheScope ?? '') + (loggedRequest.namedCacheId ?? '');
    const request = { ...loggedRequest, cacheScope: scope };
    for (const prompt of request.prompts) this.analyzePrompt(id, request, await this.encodePrompt(prompt, request));
  }

  getReport(): LogReport {
    const report = this.stats.getReport();
    const warmHitRate = this.warmTokens > 0 ? report.totals.tokens.reused / this.warmTokens : null;
    return { warmHitRate, ...report, requests: this.requests };
  }

  private async encodePrompt(
    prompt: Prompt,
    { cacheScope, breakpoints = [] }: GenerationRequest & { cacheScope: string },
  ) {
    const { tokenizer } = this;
    const chat = prompt.kind === 'chat' ? prompt.chat : undefined;
    const layout = chat && (await computeChatLayout(tokenizer, chat, cacheScope));
    const breakpointEncoding =
      chat && breakpoints.length > 0 && (await encodeConversation(tokenizer, chat, breakpoints, cacheScope));
    const tokens =
      prompt.kind === 'chat'
        ? layout!.tokens
        : prompt.kind === 'text'
          ? await tokenizer.encodeText(prompt.text, prompt, cacheScope)
          : prompt.kind === 'infill'
            ? (await tokenizer.encodeInfill(prompt.infill, prompt, cacheScope)).tokens
            : packTokenIds(prompt.tokens, 2 ** 31, 'prompt');
    const leases = breakpoints.map(({ ttlMs }, index) => ({
      ttlMs,
      tokenCount: breakpointEncoding ? breakpointEncoding.tokenCounts[index]! : tokens.length,
    }));
    return { tokens, chat, layout, leases };
  }

  private analyzePrompt(
    id: string,
    request: GenerationRequest & { cacheScope: string },
    encoded: Awaited<ReturnType<LogAnalyzer['encodePrompt']>>,
  ): void {
    const promptTokens = encoded.tokens.length;
    const matchLength = this.analyzer.getMatchLength(request.cacheScope, encoded.tokens);
    // A prompt's last token is always computed.
    const reused = Math.max(0, Math.min(matchLength, promptTokens - 1));
    const defaults = { feature: '', atMs: 0, timeline: ZERO_TIMELINE, canReuse: true, emulatesVendorUsage: false };
    const analyzedRequest = {
      ...defaults,
      ...encoded,
      id,
      request,
      reusedTokens: reused,
      missingCheckpointTokens: 0,
      missingLogprobsTokens: 0,
    };
    const { diagnosis, warnings } = this.analyzer.analyzeRequest(analyzedRequest);
    const writes = countCacheWrites(matchLength, encoded.leases);
    const prices = this.prices[getVendor(request.vendorRules?.name)];
    const result = {
      ...{ id, ...diagnosis, sections: countSectionTokens(analyzedRequest), warnings: warnings.map(createWarning) },
      tokens: { prompt: promptTokens, reused, written: writes.cacheWriteTokens, output: 0 },
      cost: computeCost({ promptTokens, cachedTokens: reused, outputTokens: 0, ...writes }, prices),
    };
    this.requests.push(result);
    this.stats.addRequest(result, prices, 0);
    if (this.scopes.has(request.cacheScope)) this.warmTokens += promptTokens;
    this.scopes.add(request.cacheScope);
  }
}

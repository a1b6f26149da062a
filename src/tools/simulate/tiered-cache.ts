import type { PageCopy, PageLayout } from '../../common/page-layout.ts';
import type { EvictionPolicyName } from '../../kv-cache/eviction/create-eviction-policy.ts';
import type { HostSave } from '../../kv-cache/host-tier/host-save.ts';
import type { AllocationRequest, KvAllocation, SequenceSummary } from '../../kv-cache/kv-allocation.ts';
import { KvCacheManager } from '../../kv-cache/kv-cache-manager.ts';
import { selectSavedPositions } from '../../kv-cache/offload/select-checkpoints.ts';
import { SimulatedDiskTier, SimulatedHostTier, type SimulatedTier } from './simulated-tiers.ts';

interface TieredCacheConfig {
  readonly eviction: EvictionPolicyName;
  /** Fastest first. */
  readonly tiers: readonly { readonly name: 'host' | 'disk'; readonly pageCount: number }[];
  /** In tokens, not symbols. Present with cache groups. */
  readonly layout: PageLayout | undefined;
  readonly getTimeMs: () => number;
}

/** A pool above the server's tiers, for one request at a time. Loads and saves take no time. */
export class TieredCache extends KvCacheManager {
  /** The last allocation's length after its match in the pool, and after its load from each tier. */
  hitLengths: number[] = [];
  private readonly layout: PageLayout | undefined;
  private readonly tiers: readonly SimulatedTier[];
  private saves: HostSave[] = [];
  private request: AllocationRequest | undefined;

  constructor(limits: ConstructorParameters<typeof KvCacheManager>[0], config: TieredCacheConfig) {
    const { eviction, tiers, layout, getTimeMs } = config;
    super(limits, { prefixCache: true, eviction }, getTimeMs);
    this.layout = layout;
    this.tiers = tiers.map(({ name, pageCount }) =>
      name === 'host'
        ? new SimulatedHostTier(this, pageCount, eviction, getTimeMs)
        : new SimulatedDiskTier(this, pageCount),
    );
  }

  override allocate(request: AllocationRequest): KvAllocation | undefined {
    const allocation = super.allocate(request)!;
    const prefix = { scope: request.scope!, tokens: request.tokens.subarray(0, request.maxMatchLength) };
    this.request = request;
    this.hitLengths = [allocation.length];
    this.saves = this.tiers.map((tier) => {
      const save = tier.startSequence({ ...prefix, allocation, minTokenCount: 1, onLoaded() {} });
      this.hitLengths.push(allocation.length);
      return save;
    });
    return allocation;
  }

  /** The simulated steps call this before they write, so the evicted pages are saved here. */
  override takePageCopies(): PageCopy[] {
    for (const tier of this.tiers) tier.saveEvictedPages?.();
    return super.takePageCopies();
  }

  override free(allocation: KvAllocation, tokens: Int32Array, summary?: SequenceSummary): void {
    super.free(allocation, tokens, summary);
    if (this.tiers.length === 0) return;
    const savedTokens = tokens.subarray(0, allocation.length);
    const positions = allocation.groups ? this.selectCheckpoints(allocation, savedTokens) : [allocation.length];
    for (const [index, save] of this.saves.entries()) {
      save.summary = summary;
      save.addPositions(savedTokens, positions);
      this.tiers[index]!.finishSequence(save);
    }
  }

  private selectCheckpoints({ scope, groups }: KvAllocation, tokens: Int32Array): number[] {
    const { tokenCount, checkpointPositions = [], tokensPerSymbol = 1 } = this.request!;
    const toTokens = (position: number) => position * tokensPerSymbol;
    const checkpoints = this.checkpoints!.listCheckpoints({ scope: scope!, tokens }).map((checkpoint) => ({
      ...checkpoint,
      position: toTokens(checkpoint.position),
    }));
    const range = {
      start: toTokens(groups!.resumePosition),
      end: toTokens(tokens.length),
      promptLength: toTokens(tokenCount),
      checkpointPositions: checkpointPositions.map(toTokens),
    };
    return selectSavedPositions(this.layout!, checkpoints, range).map((position) => position / tokensPerSymbol);
  }
}

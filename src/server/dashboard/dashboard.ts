import type { CauseReport, RecentRequests } from '../../observability/explain/explanation.ts';
import type { CacheOverview, TreeView } from '../routes/dashboard-schemas.ts';
import { getJson } from './api-client.ts';
import { CacheTables } from './cache-tables.ts';
import { TimeSeriesCharts } from './charts.ts';
import { getElement, updateChildren } from './dom.ts';
import { renderMissCauses } from './miss-causes.ts';
import type { Playground } from './playground.ts';
import { deleteExcerpt, expireExcerpt } from './request-detail.ts';
import { RequestHistory } from './request-history.ts';
import { RequestList } from './request-list.ts';
import { renderStatCards } from './stat-cards.ts';
import { renderStorage } from './storage-panel.ts';
import { TreeChart } from './tree-chart.ts';

/** If more requests than this arrive per second, the charts use a sample of them. */
const MAX_REQUESTS_PER_SECOND = 100;
const REQUEST_LIMITS = { min: 200, max: 1000 };

/** Polls the data that the API key is authorized to read, and renders the panels. */
export class Dashboard {
  private readonly history = new RequestHistory();
  private readonly requestList = new RequestList();
  private readonly treeChart = new TreeChart();
  private readonly cacheTables = new CacheTables();
  private readonly timeRangeSelect = getElement<HTMLSelectElement>('time-range');
  private readonly playground: Playground;
  private charts?: TimeSeriesCharts;
  /** From the last poll that was not skipped. */
  private overview?: CacheOverview;
  private tree?: { view: TreeView; refreshAtMs: number };
  private traffic?: { report: CauseReport; nowMs: number };
  /** The last sequence numbers that `history` and `requestList` have received. */
  private sequences = { history: 0, list: 0 };

  constructor(playground: Playground) {
    this.playground = playground;
    this.timeRangeSelect.addEventListener('change', () => this.renderTraffic());
  }

  /** A paused dashboard is updated only if it may show text that the server has deleted. */
  async refresh(isPaused: boolean): Promise<void> {
    const overview = await getJson<CacheOverview>('cache/overview');
    const { tenant, nowMs, instanceId, deletionCount, maxRetentionMs = Infinity } = overview;
    const previous = this.overview ?? overview;
    const hasRestarted = instanceId !== previous.instanceId;
    const hasDeleted = deletionCount > (hasRestarted ? 0 : previous.deletionCount);
    this.requestList.expire(nowMs, maxRetentionMs);
    this.playground.updateExplanations((request) => expireExcerpt(request, nowMs));
    if (isPaused && !hasDeleted && nowMs < previous.nowMs + maxRetentionMs) return;
    this.overview = overview;
    // Sequence numbers survive a deletion, but not a restart.
    if (hasRestarted) this.sequences.history = 0;
    const isTextStale = hasRestarted || hasDeleted;
    if (isTextStale) {
      this.tree = undefined;
      this.sequences.list = 0;
      this.playground.updateExplanations(deleteExcerpt);
    }
    this.renderHeader(overview);
    // Both must settle before the next poll, which would otherwise add the same requests twice.
    const results = await Promise.allSettled([
      this.refreshStorage(overview),
      tenant !== null && this.refreshTraffic(nowMs),
    ]);
    const failure = results.find((result) => result.status === 'rejected');
    if (!failure) return;
    if (isTextStale) this.clearPromptText();
    throw failure.reason;
  }

  /** The next successful poll reads all of it again. */
  private clearPromptText(): void {
    this.tree = undefined;
    this.sequences.list = 0;
    for (const panel of [this.treeChart, this.cacheTables, this.requestList]) panel.clear();
  }

  private renderHeader({ model, tenant }: CacheOverview): void {
    updateChildren(getElement('model'), model);
    updateChildren(getElement('viewer'), tenant ?? 'operator');
    getElement('viewer').hidden = tenant === '';
    this.timeRangeSelect.hidden = tenant === null;
    document.body.classList.toggle('operator', tenant === null);
    for (const id of ['dashboard', 'controls']) getElement(id).hidden = false;
  }

  private async refreshStorage(overview: CacheOverview): Promise<void> {
    if (!this.tree || performance.now() >= this.tree.refreshAtMs) {
      const view = await getJson<TreeView>('cache/tree');
      this.tree = { view, refreshAtMs: performance.now() + view.refreshMs };
      this.treeChart.render(view);
    }
    this.cacheTables.render(this.tree.view, overview.nowMs);
    renderStorage(overview, this.tree.view);
  }

  private async refreshTraffic(nowMs: number): Promise<void> {
    const { history, list } = this.sequences;
    const elapsedSeconds = list === 0 ? Infinity : (nowMs - this.traffic!.nowMs) / 1000;
    const { min, max } = REQUEST_LIMITS;
    const limit = Math.min(max, Math.max(min, Math.ceil(elapsedSeconds * MAX_REQUESTS_PER_SECOND)));
    const [{ requests, latest }, report] = await Promise.all([
      getJson<RecentRequests>(`cache/requests?after=${list}&limit=${limit}`),
      getJson<CauseReport>('cache/causes'),
    ]);
    this.sequences = { history: latest, list: latest };
    const newRequests = requests.filter(({ sequence }) => sequence > history);
    this.history.add(newRequests, newRequests.length === limit && latest - history > limit);
    if (list === 0) this.requestList.clear();
    this.requestList.add(requests);
    if (!this.traffic) this.selectInitialTimeRange(nowMs - (requests.at(-1)?.atMs ?? nowMs));
    this.traffic = { report, nowMs };
    renderMissCauses(report);
    this.renderTraffic();
  }

  /** Selects the shortest time range that covers the oldest request, which is `ageMs` old. */
  private selectInitialTimeRange(ageMs: number): void {
    const options = [...this.timeRangeSelect.options];
    (options.find(({ value }) => Number(value) >= ageMs) ?? options.at(-1)!).selected = true;
  }

  private renderTraffic(): void {
    if (!this.traffic) return;
    const { report, nowMs } = this.traffic;
    const rangeMs = Number(this.timeRangeSelect.value);
    renderStatCards(this.history.summarizeSince(nowMs - rangeMs), report, this.history.hasGapSince(nowMs - rangeMs));
    this.charts ??= new TimeSeriesCharts();
    this.charts.render(this.history, nowMs, rangeMs);
  }
}

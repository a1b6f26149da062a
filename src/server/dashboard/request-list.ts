import { formatCount, formatMs } from '../../common/format.ts';
import type { Explanation } from '../../observability/explain/explanation.ts';
import {
  createDiv,
  createElement,
  createEmptyState,
  createSpan,
  getElement,
  setChildren,
  updateChildren,
} from './dom.ts';
import {
  createExcerpt,
  createReasonBadge,
  createRequestDetail,
  createReuseBar,
  expireExcerpt,
} from './request-detail.ts';
import { getTtftMs } from './request-history.ts';
import { formatEnumValue, formatTime } from './text-format.ts';

const MAX_ROW_COUNT = 60;

/** The table of recent requests. It does not update while a row is expanded. */
export class RequestList {
  private readonly container = getElement('requests');
  private readonly missFilter = getElement<HTMLInputElement>('miss-filter');
  private readonly requestsByRow = new Map<HTMLElement, Explanation>();
  private recentRequests: Explanation[] = [];
  /** The requests that lost tokens, in a separate list so that hits do not displace them. */
  private recentMisses: Explanation[] = [];
  private pendingCount = 0;

  constructor() {
    this.missFilter.addEventListener('change', () => this.render());
    // `toggle` does not bubble.
    this.container.addEventListener('toggle', () => this.add([]), { capture: true });
    this.render();
  }

  /** `requests` is ordered newest first. */
  add(requests: readonly Explanation[]): void {
    this.recentRequests = [...requests, ...this.recentRequests].slice(0, MAX_ROW_COUNT);
    this.recentMisses = [...requests.filter(({ lostTokens }) => lostTokens > 0), ...this.recentMisses].slice(
      0,
      MAX_ROW_COUNT,
    );
    this.pendingCount += requests.length;
    if (this.pendingCount === 0) return;
    const hasExpandedRow = this.container.querySelector('details[open]') !== null;
    if (hasExpandedRow)
      updateChildren(
        getElement('pending-requests'),
        `${formatCount(this.pendingCount)} newer, paused while a row is expanded`,
      );
    else this.render();
  }

  clear(): void {
    this.recentRequests = [];
    this.recentMisses = [];
    this.render();
  }

  /** Deletes what `--max-retention` has deleted on the server, even while a row is expanded. */
  expire(nowMs: number, maxRetentionMs: number): void {
    const isExpired = ({ atMs }: Explanation) => atMs + maxRetentionMs <= nowMs;
    const expireRequests = (requests: readonly Explanation[]) =>
      requests.filter((request) => !isExpired(request)).map((request) => expireExcerpt(request, nowMs));
    this.recentRequests = expireRequests(this.recentRequests);
    this.recentMisses = expireRequests(this.recentMisses);
    for (const [row, request] of this.requestsByRow) {
      const current = expireExcerpt(request, nowMs);
      if (current === request && !isExpired(request)) continue;
      this.requestsByRow.delete(row);
      if (isExpired(request)) row.remove();
      else row.replaceWith(this.createRow(current));
    }
    if (this.requestsByRow.size === 0) this.render();
  }

  private createRow(request: Explanation): HTMLElement {
    const row = createRequestRow(request);
    this.requestsByRow.set(row, request);
    return row;
  }

  private render(): void {
    this.requestsByRow.clear();
    const { checked } = this.missFilter;
    const rows = (checked ? this.recentMisses : this.recentRequests).map((request) => this.createRow(request));
    const titles = ['Time', 'Result', 'Reused', 'First token', 'Feature', 'Where it diverged'];
    const headerRow = createDiv('request header', ...titles.map((title) => createSpan('', title)));
    const emptyText = checked ? 'No recent request lost tokens.' : 'No requests yet. Try the playground.';
    const focusedId = this.container.querySelector(':focus')?.parentElement?.id;
    this.pendingCount = 0;
    setChildren(getElement('pending-requests'));
    setChildren(this.container, ...(rows.length > 0 ? [headerRow, ...rows] : [createEmptyState(emptyText)]));
    if (focusedId) getElement(focusedId)?.querySelector('summary')?.focus({ preventScroll: true });
  }
}

function createRequestRow(request: Explanation): HTMLElement {
  const { id, atMs, tokens, feature, dialect, divergence, warnings, outcome } = request;
  const summary = createElement(
    'summary',
    'request',
    createSpan('muted', formatTime(atMs)),
    createReasonBadge(request),
    createSpan('token-reuse', createReuseBar(request), `${formatCount(tokens.reused)} / ${formatCount(tokens.prompt)}`),
    createSpan('', outcome === 'completed' ? formatMs(getTtftMs(request)) : outcome),
    createSpan('feature muted', feature || dialect),
    divergence
      ? createExcerpt(divergence, 'current')
      : createSpan('legend', ...warnings.map(({ kind }) => createSpan('legend-item warning', formatEnumValue(kind)))),
  );
  const row = createElement('details', '', summary);
  row.id = `request-${id}`;
  summary.addEventListener('click', () => row.append(createRequestDetail(request)), { once: true });
  return row;
}

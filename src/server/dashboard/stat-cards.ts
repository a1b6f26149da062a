import { formatCount, formatMs, formatPercent, formatRatio, pluralize } from '../../common/format.ts';
import type { CauseReport } from '../../observability/explain/explanation.ts';
import { createDiv, getElement, updateChildren } from './dom.ts';
import type { TrafficSummary } from './request-history.ts';
import { formatDollars } from './text-format.ts';

const NO_VALUE = '–';

const createStatCard = (name: string, value: string, note: string, colorClass = '') =>
  createDiv(
    'card stat-card',
    createDiv('muted', name),
    createDiv(`value ${colorClass}`, value),
    createDiv('muted', note),
  );

/** The first two cards cover the selected time range, and the others the time since start-up or a reset. */
export function renderStatCards(
  { hitRate, requestCount, warmTtftMs, coldTtftMs }: TrafficSummary,
  { totals, cost }: CauseReport,
  isSampled: boolean,
): void {
  const countNote = `in ${pluralize(requestCount, isSampled ? 'sampled request' : 'request')}`;
  const hitRateText = hitRate === null ? NO_VALUE : formatPercent(hitRate);
  const slowdownText =
    warmTtftMs && coldTtftMs && coldTtftMs > warmTtftMs ? `, ${formatRatio(coldTtftMs / warmTtftMs)} as long` : '';
  const coldNote = coldTtftMs === null ? 'no cold request' : `cold ${formatMs(coldTtftMs)}${slowdownText}`;
  const lostPercent = formatPercent(totals.lostTokens / (totals.tokens.prompt || 1));
  document.title = hitRate === null ? 'Reprise' : `${hitRateText} · Reprise`;
  updateChildren(
    getElement('stat-cards'),
    createStatCard('Token hit rate', hitRateText, countNote, 'reused'),
    createStatCard('Warm first token', warmTtftMs === null ? NO_VALUE : formatMs(warmTtftMs), coldNote),
    createStatCard('Prefill saved', formatMs(totals.savedMs), `${pluralize(totals.tokens.reused, 'token')} reused`),
    createStatCard(
      'Tokens lost',
      formatCount(totals.lostTokens),
      `${lostPercent} of prompts`,
      totals.lostTokens > 0 ? 'lost' : '',
    ),
    createStatCard(
      'At vendor prices',
      formatDollars(cost.withCache),
      `${formatDollars(cost.withoutCache)} with no cache`,
    ),
  );
}

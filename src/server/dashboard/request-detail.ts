import { formatCount, formatMs, pluralize } from '../../common/format.ts';
import type { Divergence, Explanation } from '../../observability/explain/explanation.ts';
import { createDiv, createElement, createLegendItem, createSpan, createStackedBar, createStatRow } from './dom.ts';
import { escapeInvisibleCharacters, formatDollars, formatEnumValue, getChangedLengths } from './text-format.ts';

const SECTION_LABELS = { tools: 'Tools', system: 'System', history: 'History', lastTurn: 'Last turn' };
const VENDOR_NAMES: Readonly<Record<string, string>> = {
  openai: 'OpenAI',
  anthropic: 'Anthropic',
  gemini: 'Gemini',
  ollama: 'OpenAI',
};

export function createReasonBadge({ reason, divergence }: Explanation): HTMLElement {
  // The full name is wider than the column.
  const label = reason === 'missing_checkpoint' ? 'no checkpoint' : formatEnumValue(divergence?.cause ?? reason);
  return createSpan(`badge ${reason}`, label);
}

export function createReuseBar({ tokens, lostTokens }: Explanation): HTMLElement {
  const segments = [
    { colorClass: 'reused', value: tokens.reused },
    { colorClass: 'lost', value: lostTokens },
  ];
  return createStackedBar(segments, tokens.prompt);
}

export function deleteExcerpt(request: Explanation): Explanation {
  const divergence = request.divergence && {
    ...request.divergence,
    excerpt: { shared: '', previous: '', current: '' },
  };
  return { ...request, divergence, excerptExpiresAtMs: undefined };
}

/** Returns `request` itself unless its excerpt has expired. */
export const expireExcerpt = (request: Explanation, nowMs: number) =>
  (request.excerptExpiresAtMs ?? Infinity) <= nowMs ? deleteExcerpt(request) : request;

/** One side of a divergence: the end of the common prefix, this side's changed text, and the common suffix. */
export function createExcerpt({ excerpt, cause }: Divergence, side: 'previous' | 'current'): HTMLElement {
  if (Object.values(excerpt).join('') === '') return createSpan('muted', 'The text is withheld.');
  const formatText = (text: string) =>
    cause === 'whitespace' ? escapeInvisibleCharacters(text).replaceAll(' ', '·') : escapeInvisibleCharacters(text);
  const changedLength = getChangedLengths(excerpt)[side];
  return createSpan(
    'excerpt prompt',
    createSpan('shared', createElement('bdi', '', formatText(excerpt.shared))),
    createElement(side === 'current' ? 'ins' : 'del', '', formatText(excerpt[side].slice(0, changedLength))),
    createSpan('suffix', formatText(excerpt[side].slice(changedLength))),
  );
}

export function createDiagnosis({ divergence, fix, lostTokens, warnings }: Explanation): HTMLElement {
  return createDiv(
    'diagnosis',
    divergence &&
      createDiv(
        'diff',
        createSpan('muted', 'Before'),
        createExcerpt(divergence, 'previous'),
        createSpan('muted', 'Now'),
        createExcerpt(divergence, 'current'),
      ),
    fix !== undefined &&
      createElement(
        'p',
        '',
        createElement('strong', '', `${pluralize(lostTokens, 'token')} lost${formatLocation(divergence)}. `),
        fix,
      ),
    ...warnings.map(({ kind, fix }) =>
      createElement('p', '', createElement('strong', '', `${formatEnumValue(kind)}: `), fix),
    ),
  );
}

function formatLocation(divergence: Divergence | undefined): string {
  if (!divergence) return '';
  const { place, token } = divergence;
  if (place?.at === 'tool') return ` from tool ${place.tool}`;
  if (place?.at !== 'message') return ` from token ${formatCount(token)}`;
  return ` from message ${place.message}${place.offset === undefined ? '' : `, offset ${formatCount(place.offset)}`}`;
}

export function createRequestDetail(request: Explanation): HTMLElement {
  const { id, dialect, outcome, tokens, sections, reusedByTier, missingCheckpointTokens, time, cost } = request;
  const phases = [
    { colorClass: 'computed', label: 'tokenize', value: time.tokenizeMs },
    { colorClass: 'warning', label: 'queue', value: time.queueMs },
    { colorClass: 'cold', label: 'prefill', value: time.prefillMs },
    { colorClass: 'decode', label: 'decode', value: time.decodeMs },
  ];
  const reuseColumn = createDiv(
    '',
    ...sections.map(({ kind, reused, tokens }) =>
      createStatRow(SECTION_LABELS[kind], `${formatCount(reused)} of ${formatCount(tokens)} reused`),
    ),
    ...Object.entries(reusedByTier).map(([tier, count]) => createStatRow(`From ${tier}`, pluralize(count, 'token'))),
    missingCheckpointTokens !== undefined &&
      createStatRow('Cached, but with no checkpoint', pluralize(missingCheckpointTokens, 'token')),
  );
  const latencyColumn = createDiv(
    '',
    createStatRow(`${pluralize(tokens.output, 'token')} out, ${outcome}`, formatMs(time.totalMs)),
    createStackedBar(phases, time.totalMs),
    createDiv(
      'legend',
      ...phases.map(({ colorClass, label, value }) => createLegendItem(colorClass, `${label} ${formatMs(value)}`)),
    ),
    createStatRow(
      `At ${VENDOR_NAMES[dialect]} prices`,
      `${formatDollars(cost.withCache)}, or ${formatDollars(cost.withoutCache)} uncached`,
    ),
  );
  return createDiv(
    'detail',
    createDiagnosis(request),
    createDiv('columns', reuseColumn, latencyColumn),
    createDiv('muted prompt', id),
  );
}

import { formatCount, formatNumber, formatPercent, pluralize, sanitizeForTerminal } from '../common/format.ts';
import { getMissCause } from '../observability/explain/cache-miss-stats.ts';
import type { Divergence } from '../observability/explain/explanation.ts';
import type { LoggedRequestResult, LogReport } from '../observability/explain/log-analyzer.ts';
import { alignColumns } from '../tools/report/align-columns.ts';

/** The totals, then the causes in order, each with the request that lost the most tokens. */
export function formatExplainReport({ warmHitRate, totals, cost, causes, warnings, requests }: LogReport): string {
  const { prompt, reused } = totals.tokens;
  const formatDollars = (amount: number) => `$${formatNumber(amount)}`;
  const causeRows = causes.map(({ cause, requests, lostTokens }) => [
    cause,
    formatCount(requests),
    formatCount(lostTokens),
  ]);
  const byLostTokens = requests.toSorted((first, second) => second.lostTokens - first.lostTokens);
  const paragraphs = [
    [
      `${pluralize(totals.requests, 'request')}: ${formatCount(reused)} of ${formatCount(prompt)} prompt tokens reused.`,
      `Hit rate: ${formatPercent(warmHitRate!)} after the first request, ${formatPercent(totals.hitRate)} with it.`,
      `Prompts at vendor prices: ${formatDollars(cost.withCache)}, against ${formatDollars(cost.withoutCache)} with no cache` +
        (causes.length > 0 ? ` and ${formatDollars(cost.withoutLosses)} with no tokens lost.` : '.'),
    ].join('\n'),
    causes.length > 0 ? alignColumns([['Cause', 'Requests', 'Tokens lost'], ...causeRows], 1) : 'No tokens were lost.',
    ...causes.map(({ cause }) => formatExample(byLostTokens.find((request) => getMissCause(request) === cause)!)),
    ...warnings.map(({ kind, requests, fix }) => `Warning, ${kind}, in ${pluralize(requests, 'request')}\n  ${fix}`),
  ];
  return paragraphs.join('\n\n');
}

function formatExample({ id, comparedWith, divergence, lostTokens, fix }: LoggedRequestResult): string {
  const { cause, excerpt } = divergence!;
  return [
    `${cause}: ${sanitizeForTerminal(id)} lost ${pluralize(lostTokens, 'token')} against ${sanitizeForTerminal(comparedWith!)}`,
    `  where    ${formatLocation(divergence!)}`,
    `  after    ${quoteExcerpt(excerpt.shared)}`,
    `  earlier  ${quoteExcerpt(excerpt.previous)}`,
    `  now      ${quoteExcerpt(excerpt.current)}`,
    `  fix      ${fix}`,
  ].join('\n');
}

function formatLocation({ place: location, section, token }: Divergence): string {
  const sectionNames = {
    system: 'the system prompt',
    history: 'the history',
    lastTurn: 'the last turn',
    tools: 'the tools',
  };
  if (!location || !section) return `token ${token}`;
  const position =
    location.at === 'tool'
      ? `tool ${location.tool}`
      : location.at === 'message'
        ? `message ${location.message}, offset ${location.offset}`
        : 'its end';
  return `${sectionNames[section]}: ${position} (token ${token})`;
}

/** Escapes whitespace and control characters, so that a prompt cannot inject terminal escape sequences. */
function quoteExcerpt(text: string): string {
  const escapeCharacter = (character: string) => `\\u{${character.codePointAt(0)!.toString(16)}}`;
  return JSON.stringify(text).replace(/(?! )[\p{C}\p{Z}]/gu, escapeCharacter);
}

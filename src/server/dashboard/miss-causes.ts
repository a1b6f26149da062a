import { pluralize } from '../../common/format.ts';
import type { CauseReport } from '../../observability/explain/explanation.ts';
import {
  createDiv,
  createElement,
  createEmptyState,
  createStackedBar,
  createStatRow,
  getElement,
  updateChildren,
} from './dom.ts';
import { formatEnumValue } from './text-format.ts';

export function renderMissCauses({ causes, warnings }: CauseReport): void {
  const maxLostTokens = causes[0]?.lostTokens ?? 0;
  const causeRows = causes.map(({ cause, lostTokens, requests, fix }) =>
    createDiv(
      'cause',
      createStatRow(
        createElement('strong', '', formatEnumValue(cause)),
        `${pluralize(lostTokens, 'token')} in ${pluralize(requests, 'request')}`,
      ),
      createStackedBar([{ colorClass: 'lost', value: lostTokens }], maxLostTokens),
      createElement('p', 'muted', fix),
    ),
  );
  const warningRows = warnings.map(({ kind, requests, fix }) =>
    createDiv(
      'cause',
      createStatRow(
        createElement('strong', 'legend-item warning', formatEnumValue(kind)),
        pluralize(requests, 'request'),
      ),
      createElement('p', 'muted', fix),
    ),
  );
  const emptyState = causeRows.length === 0 && createEmptyState('No tokens have been lost.');
  updateChildren(getElement('causes'), emptyState, ...causeRows, ...warningRows);
}
